"""What the kernels of flash-linear-attention and RWKV allocate, in their order. Nothing is computed.

A local that is never read is a buffer that the real kernel holds until it returns.
"""

# ruff: noqa: F841
from typing import Any

import torch
from torch import Tensor

from llmmem_loaders.transformers.mamba import floats, gradients

_CHUNK = 64  # flash-linear-attention 0.5.2, ops/gated_delta_rule/chunk.py and ops/kda/chunk.py


def _keys(key: Tensor, value: Tensor, dtype: torch.dtype | None = None, width: int | None = None) -> Tensor:
    """A row for each token and value head, as wide as a key unless told."""
    return key.new_empty(*value.shape[:3], width or key.shape[-1], dtype=dtype)


def _chunk_states(key: Tensor, value: Tensor) -> Tensor:
    batch, length, heads, width = value.shape
    return key.new_empty(batch, -(-length // _CHUNK), heads, key.shape[-1], width)


def _final_state(key: Tensor, value: Tensor) -> Tensor:
    return floats(key, len(key), value.shape[2], key.shape[-1], value.shape[-1])


class _DeltaRule(torch.autograd.Function):
    """ChunkGatedDeltaRuleFunction, and ChunkKDAFunction where the decay has a number for each channel."""

    @staticmethod
    def forward(context: Any, normalizes: bool, wants_state: bool, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        contiguous: list[Any] = [item if item is None else item.contiguous() for item in inputs]
        query, key, value, decay, beta, initial = contiguous
        per_channel = decay.dim() == 4
        kept = [floats(key, 2, *key.shape[:3])] if normalizes else []
        if normalizes:
            query, key = torch.empty_like(query), torch.empty_like(key)
        summed = floats(decay, *decay.shape)
        kept += [_keys(key, value, width=_CHUNK) for _ in range(1 + per_channel)]
        held = [_keys(key, value) for _ in range(1 + per_channel)], torch.empty_like(value)
        states, final = _chunk_states(key, value), _final_state(key, value) if wants_state else None
        new_values = torch.empty_like(value)
        context.save_for_backward(query, key, value, summed, beta, initial, decay if per_channel else None, *kept)
        context.set_materialize_grads(False)
        context.normalizes = normalizes
        return torch.empty_like(value).to(query.dtype), final

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, decay, beta, initial = context.saved_tensors[:6]
        gradient = given[0].contiguous()
        d_value, d_decay = (_per_channel_backward if decay.dim() == 4 else _per_head_backward)(key, value, decay)
        d_query, d_key, d_beta, d_initial = gradients(query, key, beta, initial)
        return None, None, d_query, d_key, d_value, d_decay, d_beta, d_initial


def _per_head_backward(key: Tensor, value: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """chunk_gated_delta_rule_bwd"""
    w, u, states, new_values = _keys(key, value), value.clone(), _chunk_states(key, value), value.clone()
    d_value = value.clone()
    d_states, d_value = states.clone(), value.clone()
    d_query, d_key, d_w, d_decay = w.clone(), w.clone(), w.clone(), decay.clone()
    d_key_again, d_value = w.clone(), value.clone()
    return d_value, d_decay


def _per_channel_backward(key: Tensor, value: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """ops/kda/chunk_bwd.py, chunk_kda_bwd: the gradients of the queries, keys and decay are fp32, and made twice."""
    w_and_decayed = [_keys(key, value) for _ in range(3)]
    u, states, new_values = value.clone(), _chunk_states(key, value), value.clone()
    d_scores, d_value = _keys(key, value, torch.float32, _CHUNK), value.clone()
    d_states, d_value = states.clone(), value.clone()
    d_wide, d_value, d_solved = [decay.clone() for _ in range(3)], value.clone(), d_scores.clone()
    d_wide = [decay.clone() for _ in range(3)]
    return d_value, d_wide[2]


def delta_rule(
    fallback: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    return _DeltaRule.apply(use_qk_l2norm_in_kernel, output_final_state, query, key, value, g, beta, initial_state)


def delta_rule_step(
    fallback: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, output_final_state: bool = False, **__: Any
) -> tuple[Tensor, Tensor | None]:
    return value.new_empty(value.shape), _final_state(key, value) if output_final_state else None


class _WeightedKeyValue(torch.autograd.Function):
    """transformers 5.27.1, RwkvLinearAttention, which widens float16."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        dtype = inputs[2].dtype
        kept = [(item.float() if dtype == torch.float16 else item).contiguous() for item in inputs]
        output = torch.empty_like(kept[2])
        context.save_for_backward(output, *kept)
        return output.to(dtype)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return gradients(*context.saved_tensors[1:])


def weighted_key_value(
    fallback: Any,
    decay: Tensor,
    first: Tensor,
    key: Tensor,
    value: Tensor,
    state: Any = None,
    return_state: bool = False,
) -> Any:
    if key.shape[1] == 1:
        return fallback(decay, first, key, value, state, return_state)
    wants_state = return_state or state is not None
    final = list(floats(key, len(key), key.shape[2], 3).unbind(2)) if wants_state else None
    return _WeightedKeyValue.apply(decay, first, key, value), final
