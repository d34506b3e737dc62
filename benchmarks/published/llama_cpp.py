"""llama.cpp's start-up logs."""

import json
from collections.abc import Iterator

import llmmem
from published.dimensions import decoder
from published.scoring import Data, Row, saved

MIB, GIB = 2**20, 2**30

# Llama 3.1 has Llama 3's dimensions.
_NAMES = {
    "Llama-2-7B": "meta-llama/Llama-2-7b-hf",
    "Llama-2-70B": "NousResearch/Llama-2-70b-hf",
    "Llama-3-8B": "meta-llama/Llama-3.1-8B",
}
_DIMENSIONS = {"Llama-2-13B": decoder("llama", 5120, 40, 40, 40, 13824, 32000)}


def llama_cpp(data: Data) -> Iterator[Row]:
    """These builds ran without flash attention."""
    for row in data.rows("llamacpp_buffers"):
        name = row["model"]
        estimate = llmmem.estimate_inference(
            data.model(_NAMES[name]) if name in _NAMES else saved(json.dumps(_DIMENSIONS[name])),
            engine="llama.cpp",
            quantization=row["gguf_type"],
            total_sequence_length=row["n_ctx"],
            ubatch_size=row["n_ubatch"] or None,
            kv_dtype=row["kv_dtype"],
            attention="eager",
        )
        figures = (
            ("KV cache", "value", MIB, estimate.kv_cache_bytes),
            ("weights", "model_size_gib", GIB, estimate.weights_bytes + estimate.host_weights_bytes),
            ("weights", "gpu_weights_mib", MIB, estimate.weights_bytes),
            ("weights", "cpu_weights_mib", MIB, estimate.host_weights_bytes),
            ("compute buffer", "gpu_compute_buffer_mib", MIB, estimate.compute_buffer_bytes),
        )
        for kind, column, unit, estimated in figures:
            if row[column]:
                case = f"{name} {row['gguf_type']} {column}"
                yield Row(f"llama.cpp {kind}", case, float(row[column]) * unit, estimated)
