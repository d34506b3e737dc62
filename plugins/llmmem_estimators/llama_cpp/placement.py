"""What goes on the card and what on the host, for a given `-ngl` (llama.cpp 7d442ab: `src/llama-model.cpp`)."""

from collections.abc import Iterable, Iterator
from typing import Literal

from llmmem import Allocation, Weight
from llmmem_estimators.llama_cpp.cache import layer_caches
from llmmem_estimators.llama_cpp.compute import compute_bytes, host_compute_bytes, scratch_bytes
from llmmem_estimators.llama_cpp.network import Network
from llmmem_estimators.llama_cpp.options import Options

Place = Literal["allocator", "host"]


def allocations(network: Network, options: Options, gpu_layers: int) -> Iterator[Allocation]:
    """The card is filled from the end: the output first, then the last block. A layer's cache goes with it."""
    yield from _weights(network.parts.tables, "host")
    yield from _weights(network.parts.projector, "allocator")
    yield from _weights(network.parts.output, "allocator" if gpu_layers else "host")
    for index, (layer, cache) in enumerate(zip(network.layers, layer_caches(network, options), strict=True)):
        place: Place = "allocator" if index >= network.total_layers - gpu_layers else "host"
        yield from _weights(layer.weights, place)
        if cache:
            yield Allocation(cache, "kv_cache", f"blk.{index}", place=place)
    yield Allocation(compute_bytes(network, options, gpu_layers), "temporary", operator="compute buffer")
    yield Allocation(host_compute_bytes(network, options), "temporary", operator="compute buffer", place="host")
    yield Allocation(scratch_bytes(network, options), "workspace", operator="CUDA pool")


def _weights(weights: Iterable[Weight], place: Place) -> Iterator[Allocation]:
    for weight in weights:
        dtype = weight.format or weight.dtype
        yield Allocation(weight.bytes, "weights", weight=weight.name, dtype=dtype, shape=weight.shape, place=place)
