"""Quantized safetensors: one record for each packed weight, with its scales and zero points folded in."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from llmmem import Weight
from llmmem_loaders.checkpoint.names import Assume, listed
from llmmem_loaders.checkpoint.roles import is_buffer

Tensors = Mapping[str, Weight]

# What follows a weight's own name in the names of the tensors that go with it.
_SCALES = ("_scale", "_scale_inv", "_scale_2", "_global_scale", "_zero_point", "_g_idx", "_shape", "_format")
_BITSANDBYTES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
# What follows its layer's name.
_LAYER_SCALES = ("SCB", "scale", "scale_weight", "input_scale", "input_global_scale", "input_zero_point")


class _Packed(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str
    companions: list[str]


def fold_packed(weights: list[Weight], assume: Assume) -> list[Weight]:
    tensors = {weight.name: weight for weight in weights}
    found = _find_packed(tensors)
    folded = {name for packed in found.values() for name in packed.companions}
    kept = [weight for weight in weights if weight.name not in folded]
    dtype = _compute_dtype(kept)
    result = [_fold(weight, found[weight.name], tensors, dtype) if weight.name in found else weight for weight in kept]
    _explain(result, assume)
    return result


def _find_packed(tensors: Tensors) -> dict[str, _Packed]:
    """Give no tensor or name to two weights, so that bytes stay exact however odd the checkpoint."""
    found: dict[str, _Packed] = {}
    taken: set[str] = set()
    for name, weight in tensors.items():
        packed = _recognise(weight, tensors)
        if packed and (packed.name == name or packed.name not in tensors):
            needed = {name, packed.name, *filter(tensors.__contains__, packed.companions)}
            if taken.isdisjoint(needed):
                found[name] = packed._replace(companions=[other for other in packed.companions if other in tensors])
                taken |= needed
    return found


def _recognise(weight: Weight, tensors: Tensors) -> _Packed | None:
    layouts = (_gptq_or_awq, _bitsandbytes_4bit, _mxfp4, _scaled)
    return next(filter(None, (layout(weight, tensors) for layout in layouts)), None)


def _fold(weight: Weight, packed: _Packed, tensors: Tensors, dtype: str) -> Weight:
    parts = (weight.bytes, *(tensors[name].bytes for name in packed.companions))
    return replace(weight, name=packed.name, shape=packed.shape, dtype=dtype, parts=parts, format=packed.format)


def _gptq_or_awq(weight: Weight, tensors: Tensors) -> _Packed | None:
    """Both pack zero points along the outputs, which gives the bits. GPTQ packs values along the inputs."""
    if not weight.name.endswith("qweight") or weight.dtype != "int32":
        return None
    layer = weight.name.removesuffix("qweight")
    scales, zeros = tensors.get(f"{layer}scales"), tensors.get(f"{layer}qzeros")
    if not (scales and zeros and all(len(part.shape) == 2 and part.count for part in (weight, scales, zeros))):
        return None
    (rows, columns), outputs = weight.shape, scales.shape[1]
    bits, rest = divmod(32 * zeros.shape[1], outputs)
    companions = [scales.name, zeros.name, f"{layer}g_idx"]
    if rest or bits > 8 or columns not in (outputs, zeros.shape[1]):
        return None
    if columns == outputs:
        return _Packed(f"{layer}weight", (outputs, rows * 32 // bits), "gptq", companions)
    return _Packed(f"{layer}weight", (outputs, rows), "awq", companions)


def _bitsandbytes_4bit(weight: Weight, tensors: Tensors) -> _Packed | None:
    for format in ("nf4", "fp4"):
        if (state := f"{weight.name}.quant_state.bitsandbytes__{format}") in tensors:
            # The matrix's shape is in the state tensor's data, which is not read.
            companions = [*(weight.name + ending for ending in _BITSANDBYTES), state]
            return _Packed(weight.name, (1, weight.bytes * 2), format, companions)
    return None


def _mxfp4(weight: Weight, tensors: Tensors) -> _Packed | None:
    if not weight.name.endswith(("_blocks", ".blocks")) or weight.dtype != "uint8" or len(weight.shape) < 3:
        return None
    scales = weight.name.removesuffix("blocks") + "scales"
    *outer, blocks, block_bytes = weight.shape
    shape = (*outer, blocks * block_bytes * 2)
    return _Packed(weight.name[: -len("_blocks")], shape, "mxfp4", [scales]) if scales in tensors else None


def _scaled(weight: Weight, tensors: Tensors) -> _Packed | None:
    """One value a byte with scales beside it, as in fp8 and int8, or two, as in NVFP4."""
    if len(weight.shape) < 2 or not weight.dtype.startswith(("float8", "int8", "uint8")):
        return None
    name = weight.name.removesuffix("_packed")
    companions = [name + ending for ending in _SCALES]
    if name.endswith(".weight"):
        companions += [f"{weight.module}.{ending}" for ending in _LAYER_SCALES]
    if name.endswith("_scale") or not any(companion in tensors for companion in companions):
        return None
    if weight.dtype.startswith("float8"):
        return _Packed(name, weight.shape, "fp8", companions)
    if weight.dtype == "int8" and (f"{weight.module}.SCB" in tensors or f"{name}_scale" in tensors):
        return _Packed(name, weight.shape, "int8", companions)
    if weight.dtype == "uint8" and (f"{name}_scale_2" in tensors or f"{name}_global_scale" in tensors):
        return _Packed(name, (*weight.shape[:-1], weight.shape[-1] * 2), "nvfp4", companions)
    return None


def _compute_dtype(weights: list[Weight]) -> str:
    """Guess what packed weights are unpacked to: the dtype of most of the values that were left dense."""
    counts = Counter({"float16": 0, "bfloat16": 0, "float32": 0})
    for weight in weights:
        if weight.dtype in counts:
            counts[weight.dtype] += weight.count
    return counts.most_common(1)[0][0]


def _explain(weights: list[Weight], assume: Assume) -> None:
    if formats := sorted({weight.format for weight in weights if weight.format}):
        assume(f"Weights packed as {listed(formats)} count as the values they stand for; bytes include their scales.")
    if {"nf4", "fp4"} & set(formats):
        assume("The header does not give the shapes of bitsandbytes' 4-bit weights, so each is taken as one row.")
    unread = [w.name for w in weights if w.dtype.startswith(("int", "uint")) and not is_buffer(w)]
    if unread:
        assume(
            f"Integer tensors ({listed(unread, 1)}) may pack several values into an element. Their stored elements "
            "and scales are counted, so the parameter count may be too low; stored bytes are exact."
        )
