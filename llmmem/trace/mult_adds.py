"""Multiply-adds of the operators that multiply matrices or convolve. Elementwise work and biases are not counted."""

import math
from collections.abc import Callable
from typing import Any

from llmmem.trace import loops
from llmmem.trace.operators import Args, Operator


def _product(left: int) -> Callable[[Args, Any], int]:
    """Each element of the left operand meets one row of the right."""

    def count(args: Args, result: Any) -> int:
        right = args[left + 1]
        return int(args[left].numel() * (right.shape[-1] if right.dim() > 1 else 1))

    return count


def _convolution(args: Args, result: Any) -> int:
    source, weight, transposed = args[0], args[1], args[6]
    return int((source if transposed else result).numel() * math.prod(weight.shape[1:]))


def _convolution_backward(args: Args, result: Any) -> int:
    """The input's gradient and the weight's each cost what the forward pass did."""
    gradient, source, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
    return int(sum(wanted[:2]) * (source if transposed else gradient).numel() * math.prod(weight.shape[1:]))


def _attention(args: Args, result: Any) -> int:
    """The whole attention matrix, with no discount for a causal mask."""
    query, key, value = args[:3]
    return int(math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _bilinear(args: Args, result: Any) -> int:
    return int(args[0].shape[0] * args[1].numel())


_RULES = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_grouped_mm", "_int_mm", "_scaled_mm"], _product(0)),
    **dict.fromkeys(["addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv", "_addmm_activation"], _product(1)),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_trilinear": _bilinear,
}


def mult_adds(operator: Operator, args: Args, result: Any) -> int:
    count = _RULES.get(operator.name)
    return count(args, result) * loops.times() if count else 0
