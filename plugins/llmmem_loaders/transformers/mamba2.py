"""What Mamba-2's kernels allocate, after mamba_ssm 2.3.2, ops/triton/ssd_combined.py. Nothing is computed.

A local that is never read is a buffer that the real kernel holds until it returns.
"""

# ruff: noqa: F841, RUF059
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from llmmem_loaders.transformers.mamba import autocast, floats, gradients

_MULTIPROCESSORS = 132  # an H100's. Only short inputs depend on it, and by a few MiB
_ROW_BLOCK = 32  # ssd_chunk_scan.py, _chunk_scan_bwd_ddAcs_stable


@dataclass(frozen=True)
class _Sizes:
    batch: int
    length: int
    heads: int
    width: int
    groups: int
    state: int
    chunk: int

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    @property
    def splits(self) -> int:
        """Into how many partial sums a group's heads go, so as to fill the card."""
        together = -(-self.batch * self.chunks * self.heads // _MULTIPROCESSORS)
        return -(-(self.heads // self.groups) // together)

    def steps(self, like: Tensor, count: int = 1) -> Tensor:
        return floats(like, count, self.batch, self.heads, self.chunks, self.chunk)

    def states(self, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return like.new_empty(self.batch, self.chunks, self.heads, self.width, self.state, dtype=dtype)

    def pairs(self, like: Tensor, count: int = 1) -> Tensor:
        return floats(like, count, self.batch, self.chunks, self.groups, self.chunk, self.chunk)

    def output(self, like: Tensor) -> Tensor:
        return like.new_empty(self.batch, self.length, self.heads, self.width)


def _scan_forward(x: Tensor, sizes: _Sizes, *, gates: bool = False) -> tuple[Tensor, ...]:
    dt, decay = sizes.steps(x), sizes.steps(x)
    states = sizes.states(x)
    states, final = sizes.states(x, x.dtype), floats(x, sizes.batch, sizes.heads, sizes.width, sizes.state)
    pairs = sizes.pairs(x)
    return sizes.output(x), final, decay, dt, states, *([sizes.output(x)] if gates else [])


def _scan_backward(x: Tensor, sizes: _Sizes, *, makes_gradient: bool) -> Tensor | None:
    """The states are made again, in fp32."""
    steps = x.new_empty(sizes.batch, sizes.length, sizes.heads), sizes.steps(x), sizes.steps(x)
    pairs = sizes.pairs(x)
    states = sizes.states(x)
    states = sizes.states(x)
    d_states = sizes.states(x)
    d_states, states = sizes.states(x, x.dtype), states.to(x.dtype)
    d_x = sizes.output(x) if makes_gradient else None
    d_steps = sizes.steps(x, 4)
    d_B_and_C = [floats(x, sizes.splits, sizes.batch, sizes.length, sizes.groups, sizes.state).sum(0) for _ in "BC"]
    d_pairs = sizes.pairs(x, sizes.splits).sum(0)
    d_decay = sizes.steps(x, -(-sizes.chunk // _ROW_BLOCK)).sum(0)
    return d_x


class _Scan(torch.autograd.Function):
    """MambaChunkScanCombinedFn"""

    @staticmethod
    def forward(context: Any, sizes: _Sizes, x: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor]:
        output, final, decay, *_ = _scan_forward(x, sizes)
        context.sizes = sizes
        context.save_for_backward(output, decay, x, *others)
        context.set_materialize_grads(False)
        return output, final

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, *others = context.saved_tensors[2:]
        d_others = gradients(*others)
        return None, _scan_backward(x, context.sizes, makes_gradient=True), *d_others


def scan(
    fallback: Any,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    batch, length, heads, width = hidden_states.shape
    sizes = _Sizes(batch, length, heads, width, B.shape[2], B.shape[3], chunk_size)
    results = _Scan.apply(sizes, hidden_states, dt, A, B, C, D, dt_bias, initial_states)
    return results if return_final_states else results[0]


def _convolved(source: Tensor, sizes: _Sizes) -> Tensor:
    return source.new_empty(sizes.batch, sizes.length, sizes.heads * sizes.width + 2 * sizes.groups * sizes.state)


class _Mixer(torch.autograd.Function):
    """MambaSplitConv1dScanCombinedFn: it keeps its input and the scan's output, and backward redoes the rest."""

    @staticmethod
    def forward(context: Any, sizes: _Sizes, source: Tensor, out_proj: Tensor, norm: Any, *small: Any) -> Tensor:
        convolved = _convolved(source, sizes)
        scanned, *held = _scan_forward(source, sizes, gates=norm is None)
        gated = held[-1] if norm is None else torch.empty_like(scanned)
        deviations = None if norm is None else floats(source, sizes.batch, sizes.length, sizes.groups)
        out_proj = autocast(out_proj)
        context.sizes = sizes
        context.save_for_backward(scanned, deviations, source, out_proj, norm, *small)
        return linear(gated.flatten(2).to(out_proj.dtype), out_proj)

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        scanned, deviations, source, out_proj, *small = context.saved_tensors
        gated, convolved = torch.empty_like(scanned), _convolved(source, context.sizes)
        d_source, d_convolved = gradients(source, convolved)
        d_gated = given[0] @ out_proj
        d_scanned = torch.empty_like(scanned)
        gated_again = torch.empty_like(scanned) if deviations is None else None
        _scan_backward(source, context.sizes, makes_gradient=False)
        return None, d_source, *gradients(out_proj, *small)


def mixer(
    fallback: Any,
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    outproj_weight: Tensor,
    headdim: int,
    outproj_bias: Tensor | None = None,
    rmsnorm_weight: Tensor | None = None,
    ngroups: int = 1,
    **_: Any,
) -> Any:
    state = (len(conv1d_weight) - len(A) * headdim) // (2 * ngroups)
    sizes = _Sizes(len(zxbcdt), zxbcdt.shape[1], len(A), headdim, ngroups, state, chunk_size)
    small = conv1d_weight, conv1d_bias, dt_bias, A, D, outproj_bias
    return _Mixer.apply(sizes, zxbcdt, outproj_weight, rmsnorm_weight, *small)
