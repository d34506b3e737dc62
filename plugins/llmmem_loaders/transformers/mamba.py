"""What the kernels of mamba_ssm and causal_conv1d allocate, in their order. Nothing is computed.

A local that is never read is a buffer that the real kernel holds until it returns.
"""

# ruff: noqa: F841, RUF059
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_SCAN_CHUNK = 2048  # mamba_ssm 2.3.2, csrc/selective_scan/selective_scan.cpp


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def gradients(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if item is None else torch.empty_like(item) for item in tensors)


def autocast(weight: Tensor) -> Tensor:
    """These kernels cast their weights themselves, and keep the copy."""
    return weight.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else weight


def _tokens_last(item: Any) -> Any:
    return item if item is None or item.stride(-1) == 1 else item.contiguous()


class _Convolution(torch.autograd.Function):
    """causal_conv1d 1.6.1, causal_conv1d_interface.py: it keeps only its input, and redoes the activation."""

    @staticmethod
    def forward(context: Any, source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(source if 1 in source.stride()[1:] else source.contiguous(), weight, bias)
        return torch.empty_like(source)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return gradients(*context.saved_tensors)


def convolution(
    fallback: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("dilation", 1) != 1:
        return fallback(hidden_states, weight, bias, *args, **kwargs)
    return _Convolution.apply(hidden_states, weight, bias)


def convolution_step(fallback: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.empty_like(hidden_states)


def scan_step(fallback: Any, state: Tensor, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """Both generations of Mamba update the state in place."""
    return torch.empty_like(hidden_states)


def _chunk_states(source: Tensor, A: Tensor) -> Tensor:
    batch, width, length = source.shape
    return floats(source, batch, width, -(-length // _SCAN_CHUNK), 2 * A.shape[-1])


class _Scan(torch.autograd.Function):
    """mamba_ssm 2.3.2, ops/selective_scan_interface.py, SelectiveScanFn"""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        source, dt, A, B, C, D, z, bias = map(_tokens_last, inputs)
        gated = None if z is None else torch.empty_like(z)
        output, states = torch.empty_like(dt), _chunk_states(source, A)
        context.save_for_backward(source, dt, A, B, C, D, z, bias, states, None if z is None else output)
        context.set_materialize_grads(False)
        return output if gated is None else gated, states[:, :, -1, 1::2]

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors[:8]
        gradient = _tokens_last(given[0])
        sums = [floats(item, *item.shape) for item in inputs[3:5]]
        return gradients(*inputs)


def scan(
    fallback: Any,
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
) -> Any:
    results = _Scan.apply(hidden_states, dt, A, B, C, D, z, delta_bias)
    return results if return_last_state else results[0]


def _rows(item: Tensor) -> Tensor:
    """From (batch, width, tokens) to a row a token, which copies unless the batch is 1."""
    return item.transpose(1, 2).flatten(0, 1)


class _Mixer(torch.autograd.Function):
    """mamba_ssm 2.3.2, ops/selective_scan_interface.py, MambaInnerFn: backward redoes the convolution and `dt`."""

    @staticmethod
    def forward(context: Any, xz: Tensor, x_proj: Tensor, dt_proj: Tensor, out_proj: Tensor, *small: Any) -> Tensor:
        x_proj, dt_proj, out_proj = map(autocast, (x_proj, dt_proj, out_proj))
        xz, A = _tokens_last(xz), small[0]
        convolved = torch.empty_like(xz.chunk(2, 1)[0])
        projected = linear(_rows(convolved), x_proj)
        dt = torch.empty_like(convolved)
        B, C = (xz.new_empty(len(xz), A.shape[-1], xz.shape[-1]) for _ in range(2))
        gated, output, states = torch.empty_like(dt), torch.empty_like(dt), _chunk_states(dt, A)
        context.save_for_backward(output, states, B, C, projected, xz, x_proj, dt_proj, out_proj, *small)
        del convolved, dt
        return linear(gated.transpose(1, 2), out_proj)

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        output, _, B, C, projected, xz, *weights = context.saved_tensors
        convolved, dt, d_xz = gradients(output, output, xz)
        d_gated = weights[2].t() @ given[0].flatten(0, 1).t()
        gated, d_convolved, d_dt = gradients(output, output, output)
        sums = floats(B, *B.shape), floats(C, *C.shape), torch.empty_like(projected)
        d_weights = gradients(*weights)
        reordered = _rows(output)
        return d_xz, *d_weights


def mixer(
    fallback: Any,
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    **_: Any,
) -> Any:
    small = A, conv1d_weight, conv1d_bias, out_proj_bias, D, delta_bias
    return _Mixer.apply(xz, x_proj_weight, delta_proj_weight, out_proj_weight, *small)
