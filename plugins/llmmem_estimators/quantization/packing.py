"""Arithmetic that the formats share."""

import math
from collections.abc import Callable, Sequence

from llmmem import Weight

Layout = Callable[[int, int], Sequence[int]]
"""Given one matrix's outputs and inputs, returns the bytes of each tensor that stores it."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def int32_bytes(count: int, bits: int) -> int:
    """Bytes of a run of values packed into 32-bit words."""
    return 4 * ceil_div(count * bits, 32)


def groups_in(inputs: int, group_size: int) -> int:
    return ceil_div(inputs, group_size) if group_size > 0 else 1


def pack(weight: Weight, format: str, layout: Layout) -> Weight:
    """Store a matrix, or each matrix of a stack of experts. Checkpoints keep an expert's gate and up apart."""
    matrices = math.prod(weight.shape[:-2])
    if weight.role == "experts" and "gate_up" in weight.name and weight.outputs % (2 * matrices) == 0:
        matrices *= 2
    return weight.quantized(format, [matrices * part for part in layout(weight.outputs // matrices, weight.inputs)])
