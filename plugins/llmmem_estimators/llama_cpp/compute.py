"""The compute buffer: what is alive at the fullest point of one micro-batch's graph, in which everything is f32.

The tensors are those of llama.cpp 7d442ab's `src/llama-graph.cpp`. Its allocator leaves holes, so each stage counts
its tensors as if none took another's place.
"""

from collections.abc import Iterable

from llmmem import Weight
from llmmem_estimators.llama_cpp.cache import cells, layer_caches, round_up
from llmmem_estimators.llama_cpp.network import Attention, Layer, Network
from llmmem_estimators.llama_cpp.options import Options

F32, F16 = 4, 2


def compute_bytes(network: Network, options: Options, gpu_layers: int) -> int:
    width = network.parts.embedding.inputs
    # Beside each stage: the graph's inputs, the residual stream and its norm.
    lasting = _tokens(options) * (F32 * (2 * width + _input_width(network)) + _mask_bytes(network, options))
    first_on_card = network.total_layers - gpu_layers
    stages = [
        _layer_bytes(layer, network, options) + (_copied(layer.weights) + cache if index < first_on_card else 0)
        for index, (layer, cache) in enumerate(zip(network.layers, layer_caches(network, options), strict=True))
    ]
    logits = _tokens(options) * F32 * max(weight.outputs for weight in network.parts.output if weight.role == "head")
    return lasting + max(*stages, logits + (0 if gpu_layers else _copied(network.parts.output)))


def host_compute_bytes(network: Network, options: Options) -> int:
    """The inputs, which are filled on the host: the masks, and embeddings both looked up and given."""
    return _tokens(options) * F32 * (_mask_cells(network, options) + 2 * _input_width(network))


def scratch_bytes(network: Network, options: Options) -> int:
    """CUDA's pool, which no log shows: the f16 copies that kernels make (`ggml-cuda.cu`, `fattn-common.cuh`)."""
    products = (
        _uses(weight, network) * sum(weight.shape[-2:]) for layer in network.layers for weight in _matrices(layer)
    )
    copies = (_converted_for_attention(attention, options) for attention in network.attentions)
    return F16 * (_tokens(options) * max(products, default=0) + max(copies, default=0))


def _tokens(options: Options) -> int:
    return round_up(options.ubatch, options.sequences)


def _input_width(network: Network) -> int:
    return sum(table.inputs for table in network.parts.tables)


def _mask_cells(network: Network, options: Options) -> int:
    """There is a mask for the full-length layers, and one for the sliding ones."""
    return sum({bool(attention.window): cells(attention, options) for attention in network.attentions}.values())


def _mask_bytes(network: Network, options: Options) -> int:
    """For each token. Flash attention casts its masks to f16."""
    return _mask_cells(network, options) * (F32 + F16 if options.flash else F32)


def _layer_bytes(layer: Layer, network: Network, options: Options) -> int:
    attention = _attention_bytes(layer.attention, options) if layer.attention else 0
    return max(attention + _recurrence_bytes(layer, options), _tokens(options) * F32 * _mlp_width(layer, network))


def _attention_bytes(attention: Attention, options: Options) -> int:
    """Queries, keys and values before and after their rotation, the result, and without flash attention the scores."""
    projections = 2 * (attention.heads + attention.kv_heads) * attention.key_length
    result = attention.heads * attention.value_length
    scores = 0 if options.flash else attention.heads * cells(attention, options)
    is_cast = options.flash and options.cache_type == "f32"
    return _tokens(options) * F32 * (projections + result + scores) + is_cast * F16 * _cached(attention, options)


def _recurrence_bytes(layer: Layer, options: Options) -> int:
    """The input projection, its copy joined to the state, the convolution and the scan; the state in and out."""
    if not layer.state_bytes:
        return 0
    widest = max((weight.outputs for weight in _matrices(layer) if weight.role == "linear"), default=0)
    return 4 * _tokens(options) * F32 * widest + 2 * options.sequences * layer.state_bytes


def _mlp_width(layer: Layer, network: Network) -> int:
    """The gate, the up projection and their product; for each expert in use those, and its result."""
    dense = max((weight.inputs for weight in _matrices(layer) if weight.role == "linear"), default=0)
    down = [weight for weight in _matrices(layer) if weight.role == "experts" and "down" in weight.name]
    return 3 * dense + sum(_uses(weight, network) * (3 * weight.inputs + _rows(weight)) for weight in down)


def _matrices(layer: Layer) -> list[Weight]:
    return [weight for weight in layer.weights if weight.role in ("linear", "experts")]


def _uses(weight: Weight, network: Network) -> int:
    """How many of a stack's matrices a token goes through: all of them, if the model does not say."""
    return (network.experts_used or weight.shape[0]) if weight.role == "experts" else 1


def _rows(stack: Weight) -> int:
    return stack.outputs // stack.shape[0]


def _copied(weights: Iterable[Weight]) -> int:
    """A prompt's products run on the card even for a layer on the host, whose matrices are copied over in turn."""
    return max((weight.bytes for weight in weights), default=0)


def _cached(attention: Attention, options: Options) -> int:
    return options.sequences * cells(attention, options) * (attention.keys + attention.values)


def _converted_for_attention(attention: Attention, options: Options) -> int:
    """Elements: the scores on their way into cuBLAS, or a layer's cache on its way into flash attention."""
    if not options.flash:
        return _tokens(options) * attention.heads * cells(attention, options)
    return 0 if options.cache_type in ("f16", "f32") else _cached(attention, options)
