"""Stand-ins for kernels from other packages, which transformers calls by name."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from llmmem import EmptyModel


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
def fused_scans(model: EmptyModel) -> Iterator[None]:
    files = {sys.modules.get(type(layer).__module__) for layer in model.module.modules()}
    with ExitStack() as stack:
        for file in files:
            if file and "mamba_selective_scan" in vars(file):
                stack.enter_context(mock.patch.object(file, "mamba_selective_scan", _selective_scan))
                model.assume("Mamba's scan runs as mamba_ssm's fused kernel. Without that package it needs far more.")
        yield
