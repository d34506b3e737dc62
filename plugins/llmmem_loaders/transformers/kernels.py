"""Stand-ins for kernels from other packages, which transformers calls by name."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from llmmem import EmptyModel

_DELTA_RULE_CHUNK = 64  # transformers 5.27.1, torch_chunk_gated_delta_rule


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    return_last_state: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """transformers' fallback for mamba_ssm's scan loops over the tokens in Python."""
    output = _Scan.apply(hidden_states, dt, A, B, C, D, z, delta_bias)
    return (output, A.new_empty(len(hidden_states), *A.shape)) if return_last_state else output


class _Scan(torch.autograd.Function):
    """Keeps what mamba_ssm's `SelectiveScanFn` keeps: its inputs, and the output before gating."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        hidden_states, _, A, _, C = inputs[:5]
        # Reading the state out through C is the scan's one matrix product.
        ungated = torch.bmm(A.to(C.dtype).expand(len(C), -1, -1), C).to(hidden_states.dtype)
        context.save_for_backward(ungated, *inputs)
        return torch.empty_like(ungated)

    @staticmethod
    def backward(context: Any, *_: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if item is None else torch.empty_like(item) for item in context.saved_tensors[1:])


@contextmanager
def _replaced(model: EmptyModel, name: str, replace: Callable[[Any], object]) -> Iterator[bool]:
    """Replace a function in each source file of the model that has it, and say whether any did."""
    files = {sys.modules.get(type(layer).__module__) for layer in model.module.modules()}
    users = [file for file in files if file and name in vars(file)]
    with ExitStack() as stack:
        for file in users:
            stack.enter_context(mock.patch.object(file, name, replace(vars(file)[name])))
        yield bool(users)


@contextmanager
def fused_scans(model: EmptyModel) -> Iterator[None]:
    with _replaced(model, "mamba_selective_scan", lambda _: _selective_scan) as used:
        if used:
            model.assume("Mamba's scan runs as mamba_ssm's fused kernel. Without that package it needs far more.")
        yield


def _chunks_at_once(rule: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
    """Run linear attention's chunks as a batch, not a Python loop. The shapes and the products are the same."""
    batch, length = args[0].shape[:2]
    chunk = kwargs.get("chunk_size", _DELTA_RULE_CHUNK)
    if torch.is_grad_enabled() or length % chunk or kwargs.get("initial_state") is not None:
        return rule(*args, **kwargs)

    def fold(item: Tensor) -> Tensor:
        return item.reshape(-1, chunk, *item.shape[2:])

    output, state = rule(
        *map(fold, args), **kwargs | {key: fold(kwargs[key]) for key in ("g", "beta") if key in kwargs}
    )
    return output.reshape(batch, length, *output.shape[2:]), None if state is None else state[:batch]


def quick_linear_attention(model: EmptyModel) -> AbstractContextManager[bool]:
    """Only for a run that is not measured: it holds other tensors than the real one."""
    return _replaced(model, "torch_chunk_gated_delta_rule", lambda rule: partial(_chunks_at_once, rule))


def _flash_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """flash-attn keeps what torch's copy of it keeps. Padded rows are packed into copies, then unpacked."""
    if query.dtype == torch.float32:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.bfloat16
        query, key, value = (item.to(dtype) for item in (query, key, value))
    width = value.shape[-1]
    if width != query.shape[-1]:
        value = torch.nn.functional.pad(value, (0, query.shape[-1] - width))
    if attention_mask is not None:
        query, key, value = (item.transpose(1, 2).clone().transpose(1, 2) for item in (query, key, value))
    # flash-attn's output has tokens before heads, and torch's operator copies the layout of its query.
    query = query if query.stride(1) < query.stride(2) else query.transpose(1, 2).contiguous().transpose(1, 2)
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout)[0].transpose(1, 2)
    output = output if attention_mask is None else output.clone()
    return (output if width == output.shape[-1] else output[..., :width]), None


def _flash_mask(*_: Any, attention_mask: Tensor | None = None, **__: Any) -> Tensor | None:
    return None if attention_mask is None or attention_mask.all() else attention_mask


@contextmanager
def flash_attention(model: EmptyModel) -> Iterator[None]:
    """The model was built without it, since transformers checks for the real package."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    configs = {id(config): config for layer in model.module.modules() if (config := getattr(layer, "config", None))}
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, flash_attention_2=_flash_attention)
        )
        stack.enter_context(
            mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, flash_attention_2=_flash_mask)
        )
        for config in configs.values():
            stack.enter_context(mock.patch.dict(vars(config), _attn_implementation_internal="flash_attention_2"))
        yield


@contextmanager
def autocast_switches(model: EmptyModel) -> Iterator[None]:
    """transformers turns autocast off around some fp32 work, but skips doing so for meta tensors."""

    def switch(device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> Any:
        return torch.autocast("cpu", dtype, enabled, cache_enabled)

    with _replaced(model, "maybe_autocast", lambda _: switch):
        yield
