"""What a llama.cpp user asks of an estimate: the buffers' sizes, and the `-ngl` to give."""

from llmmem import SPARE, Estimate, Hardware, format_bytes
from llmmem_estimators.llama_cpp.cache import bytes_per_token, layer_caches
from llmmem_estimators.llama_cpp.compute import compute_bytes
from llmmem_estimators.llama_cpp.network import Network
from llmmem_estimators.llama_cpp.options import Options
from llmmem_estimators.llama_cpp.placement import allocations


def add_answers(estimate: Estimate, network: Network, options: Options, hardware: Hardware) -> None:
    estimate.method = "formula"
    estimate.details |= {
        "kv_cache_bytes": sum(layer_caches(network, options)),
        "kv_bytes_per_token": bytes_per_token(network, options),
        "compute_buffer_bytes": compute_bytes(network, options, options.gpu_layers),
        "host_weights_bytes": sum(
            item.bytes
            for item in allocations(network, options, options.gpu_layers)
            if (item.category, item.place) == ("weights", "host")
        ),
        "total_layers": network.total_layers,
        "gpu_layers": None,
    }
    if hardware.memory_bytes is None:
        estimate.findings.append(
            f"That is with {options.gpu_layers} of {network.total_layers} layers on the card; "
            "name one with --gpu to see how many fit."
        )
        return
    most = _most_layers(network, options, (1 - SPARE) * hardware.memory_bytes - hardware.overhead_bytes)
    estimate.details["gpu_layers"] = most or 0
    estimate.findings.append(_advice(network, options, most))


def _most_layers(network: Network, options: Options, room: float) -> int | None:
    """Each count is tried, since the compute buffer shrinks when the last layer leaves the host."""
    counts = range(network.total_layers, -1, -1)
    return next((count for count in counts if _held(network, options, count, "allocator") <= room), None)


def _held(network: Network, options: Options, gpu_layers: int, place: str) -> int:
    return sum(item.bytes for item in allocations(network, options, gpu_layers) if item.place == place)


def _advice(network: Network, options: Options, most: int | None) -> str:
    if most is None:
        return "Not even -ngl 0 fits: lower the context or --ubatch_size, or run llama.cpp with --device none."
    if most == network.total_layers:
        return f"All {most} layers fit on the card: -ngl {most}."
    host = format_bytes(_held(network, options, most, "host"))
    return f"{most} of {network.total_layers} layers fit on the card: -ngl {most}, which leaves {host} on the host."
