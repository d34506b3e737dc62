"""Filling in the dimensions that were not given, by the proportions that published decoders keep to."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from llmmem import InputError
from llmmem_loaders.shape.dimensions import Shape, check_heads, check_topk, checked_kv_heads
from llmmem_loaders.shape.settings import MAX_REPEATS, MAX_WIDTH, ShapeSettings

WIDTH_PER_LAYER = 128
VOCABULARY = 32_000
TOLERANCE = 0.1  # of --model_size, since sizes are quoted loosely


def solve(asked: ShapeSettings, context: int) -> Shape:
    if asked.model_size:
        shape = _of_size(asked, asked.model_size, context)
    elif asked.hidden_size or asked.num_layers:
        width = asked.hidden_size or WIDTH_PER_LAYER * (asked.num_layers or 1)
        shape = _typical(asked, width, asked.num_layers or _typical_depth(width), context)
    else:
        raise InputError("A shape needs a size: give --model_size, such as 7B, or --hidden_size and --num_layers.")
    _check_experts(asked, shape)
    return shape


def _check_experts(asked: ShapeSettings, shape: Shape) -> None:
    if not shape.num_experts:
        for name in sorted({"topk", "expert_interval"} & asked.model_fields_set):
            if asked.num_experts is None:
                raise InputError(f"--{name} needs --num_experts, such as --num_experts 8.")
        return
    check_topk(shape.topk, shape.num_experts)
    if shape.expert_interval > shape.num_layers:
        raise InputError(
            f"--expert_interval {shape.expert_interval} leaves none of the {shape.num_layers} layers with experts. "
            "Lower it."
        )


def _typical(asked: ShapeSettings, width: int, depth: int, context: int) -> Shape:
    heads = asked.num_heads or _typical_heads(asked, width)
    check_heads(width, heads, asked.positions != "learned")
    linears = asked.num_mlp_linears or 3
    step = _mlp_step(width)
    return Shape(
        hidden_size=width,
        num_layers=depth,
        num_heads=heads,
        num_kv_heads=checked_kv_heads(asked, heads, heads),
        # Either kind of MLP gets 8 x width² parameters.
        intermediate_size=asked.mlp_width(width) or (4 * width if linears == 2 else -(-8 * width // (3 * step)) * step),
        num_mlp_linears=linears,
        vocab_size=asked.vocab_size or VOCABULARY,
        tied_embeddings=bool(asked.tied_embeddings),
        positions=asked.positions or "rotary",
        num_experts=asked.num_experts if asked.num_experts and asked.num_experts > 1 else 0,
        expert_interval=asked.expert_interval or 1,
        topk=asked.topk or 2,
        context=context,
    )


def _typical_depth(width: int) -> int:
    return max(1, round(width / WIDTH_PER_LAYER))


def _mlp_step(width: int) -> int:
    return 256 if width >= 2048 else 32


def _typical_heads(asked: ShapeSettings, width: int) -> int:
    """Of the counts that divide the width and suit the KV heads, take the one whose heads are nearest the usual."""
    usual = 128 if width >= 2048 else 64
    pairs = ((count, width // count) for count in range(1, math.isqrt(width) + 1) if width % count == 0)
    counts = sorted({count for pair in pairs for count in pair}, key=lambda count: _distance(width / count, usual))
    for heads in counts:
        with suppress(InputError):
            check_heads(width, heads, asked.positions != "learned")
            checked_kv_heads(asked, heads, heads)
            return heads
    return counts[0]  # the caller's checks say what is wrong with it


def _of_size(asked: ShapeSettings, size: int, context: int) -> Shape:
    mlp_is_free = asked.mlp_width(1) is None
    width = asked.hidden_size or _solve_width(asked, size, context)
    shape = _typical(asked, width, asked.num_layers or 1, context)
    if not asked.num_layers:
        depths = _round_numbers(4, 1, MAX_REPEATS) if mlp_is_free else range(1, MAX_REPEATS + 1)
        shape = _nearest(size, depths, lambda depth: replace(shape, num_layers=depth))
    if mlp_is_free:
        step = _mlp_step(width)
        widths = range(-(-width // step) * step, 16 * width + step, step)
        shape = _nearest(size, widths, lambda inner: replace(shape, intermediate_size=inner))
    if abs(shape.parameters / size - 1) > TOLERANCE:
        cure = "Leave out --model_size or a dimension" if len(asked.model_fields_set) > 1 else "Give the dimensions"
        raise InputError(
            f"--model_size asks for {size:,} parameters, and the nearest such shape has {shape.parameters:,}. "
            f"{cure}{', or a smaller --vocab_size' if shape.vocab_size * width > size / 4 else ''}."
        )
    return shape


def _solve_width(asked: ShapeSettings, size: int, context: int) -> int:
    """Round widths divide well among GPUs. With the depth fixed, the width has to move in finer steps."""
    bits = 5 if asked.num_layers else 3
    widths = _round_numbers(bits, 8 * asked.num_heads if asked.num_heads else 64, MAX_WIDTH)

    def candidate(width: int) -> Shape:
        return _typical(asked, width, asked.num_layers or _typical_depth(width), context)

    return _nearest(size, widths, candidate).hidden_size


def _round_numbers(bits: int, unit: int, limit: int) -> list[int]:
    """Return the multiples of `unit` whose factor has at most this many significant binary digits."""
    factors = {factor << shift for factor in range(1, 2**bits) for shift in range(limit.bit_length())}
    return sorted(unit * factor for factor in factors if unit * factor <= limit)


def _nearest(size: int, values: Iterable[int], make: Callable[[int], Shape]) -> Shape:
    """Values rise, and the count with them. Those that give no valid shape are passed over."""
    shapes: list[Shape] = []
    refusals = []
    for value in values:
        try:
            shapes = [*shapes[-1:], make(value)]
        except InputError as refusal:
            refusals.append(refusal)
        if shapes and shapes[-1].parameters >= size:
            break
    if not shapes:
        raise refusals[0]
    return min(shapes, key=lambda shape: _distance(shape.parameters, size))


def _distance(value: float, target: float) -> float:
    return abs(math.log(value / target))
