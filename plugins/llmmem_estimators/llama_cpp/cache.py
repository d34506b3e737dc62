"""The KV cache and recurrent state (llama.cpp 7d442ab: `src/llama-kv-cache*.cpp`)."""

from llmmem_estimators.llama_cpp.network import Attention, Network
from llmmem_estimators.llama_cpp.options import BLOCK, CACHE_TYPES, Options

_CELL_PADDING = 256  # llama.cpp 7d442ab: `src/llama-context.cpp`


def round_up(count: int, step: int) -> int:
    return count + -count % step


def cells(attention: Attention, options: Options) -> int:
    """Tokens that a layer has room for, in each sequence. A window also holds the micro-batch being computed."""
    slides = attention.window and not options.swa_full
    needed = min(options.length, (attention.window or 0) + options.ubatch) if slides else options.length
    return round_up(needed, _CELL_PADDING)


def layer_caches(network: Network, options: Options) -> list[int]:
    """Bytes for each layer, over all the sequences."""
    # Without flash attention the values are transposed, and every layer's are as wide as the widest.
    widest = 0 if options.flash else max((attention.values for attention in network.attentions), default=0)
    sizes = []
    for layer in network.layers:
        size = layer.state_bytes
        if (attention := layer.attention) and attention.has_cache:
            size += _stored(cells(attention, options) * (attention.keys + max(attention.values, widest)), options)
        sizes.append(size * options.sequences)
    return sizes


def bytes_per_token(network: Network, options: Options) -> int:
    return _stored(sum(attention.keys + attention.values for attention in network.attentions), options)


def _stored(elements: int, options: Options) -> int:
    return elements * CACHE_TYPES[options.cache_type] // BLOCK
