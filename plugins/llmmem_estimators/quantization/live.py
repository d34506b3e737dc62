"""Reading the bitsandbytes layers of a live model."""

from functools import partial
from typing import TYPE_CHECKING, Any

from llmmem import Weight
from llmmem_estimators.quantization.bitsandbytes import four_bit_parts, int8_parts

if TYPE_CHECKING:
    from torch import nn


def read_packed_layer(layer: "nn.Module") -> "tuple[nn.Module, Weight] | None":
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
        return twin, dense.quantized("int8", int8_parts(dense))
    # Packing happens on the move to a device, so a layer that has not moved yet is sized as it will be.
    parts = four_bit_parts(dense, packed.compress_statistics, packed.blocksize)
    return twin, dense.quantized(packed.quant_type, parts)


def _unpacked_forward(layer: "nn.Linear", source: Any) -> Any:
    from torch.nn.functional import linear

    dtype = layer.weight.dtype
    return linear(source.to(dtype), layer.weight, None if layer.bias is None else layer.bias.to(dtype)).to(source.dtype)
