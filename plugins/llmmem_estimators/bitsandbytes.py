"""How bitsandbytes stores weights (bitsandbytes 0.50.2: `functional.py`, `nn/modules.py`). It is never imported."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from llmmem import Registry, Settings, Weight, hookimpl

if TYPE_CHECKING:
    from torch import nn

BLOCK = 64  # weights that share one scale
CODEBOOK_BYTES = 16 * 4


def _int8(weight: Weight) -> list[int]:
    return [weight.count, 4 * weight.outputs]


def _four_bit(weight: Weight, double_quant: bool = False, block: int = BLOCK) -> list[int]:
    packed, blocks = -(-weight.count // 2), -(-weight.count // block)
    if not double_quant:
        return [packed, 4 * blocks, CODEBOOK_BYTES]
    # The scales are 8-bit in turn, with their own scales, a 256-entry codebook and an offset.
    return [packed, blocks, CODEBOOK_BYTES, 4 * -(-blocks // 256), 256 * 4, 4]


def _store(
    name: str, parts: Callable[[Weight], list[int]], weights: Sequence[Weight], settings: Settings
) -> list[Weight]:
    halves = [weight.cast("bfloat16" if weight.dtype == "bfloat16" else "float16") for weight in weights]
    return [weight.quantized(name, parts(weight)) if weight.role == "linear" else weight for weight in halves]


def _read_packed_layer(layer: "nn.Module") -> "tuple[nn.Module, Weight] | None":
    import torch

    if not isinstance(layer, torch.nn.Linear) or type(layer.weight).__name__ not in ("Params4bit", "Int8Params"):
        return None
    packed: Any = layer.weight
    dtype = getattr(getattr(packed, "quant_state", None), "dtype", torch.float16)
    twin = torch.nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, "meta", dtype)
    twin.weight.requires_grad_(False)
    if layer.bias is not None:
        twin.bias = torch.nn.Parameter(torch.empty_like(layer.bias, device="meta"), layer.bias.requires_grad)
    twin.forward = partial(_unpacked_forward, twin)  # type: ignore[method-assign]
    dense = Weight(name="weight", shape=tuple(twin.weight.shape), dtype=str(dtype).removeprefix("torch."), parts=())
    if type(packed).__name__ == "Int8Params":
        return twin, dense.quantized("int8", _int8(dense))
    # Packing happens on the move to a device, so a layer that has not moved yet is sized as it will be.
    return twin, dense.quantized(packed.quant_type, _four_bit(dense, packed.compress_statistics, packed.blocksize))


def _unpacked_forward(layer: "nn.Linear", source: Any) -> Any:
    from torch.nn.functional import linear

    dtype = layer.weight.dtype
    return linear(source.to(dtype), layer.weight, None if layer.bias is None else layer.bias.to(dtype)).to(source.dtype)


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.weight_formats["int8"] = partial(_store, "int8", _int8)
    registry.weight_formats["int4"] = partial(_store, "nf4", _four_bit)
    registry.packed_layer_readers.append(_read_packed_layer)
