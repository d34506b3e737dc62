"""Generation with transformers, and vLLM's start-up logs."""

from collections.abc import Iterator

import llmmem
from published.scoring import Data, Row

GIB = 2**30
_QWEN_FORMATS = {
    "BF16": {},
    "FP8": {"quantization": "fp8"},
    "GPTQ-Int8": {"quantization": "gptq", "bits": 8},
    "GPTQ-Int4": {"quantization": "gptq"},
    "AWQ": {"quantization": "awq"},
    "AWQ-INT4": {"quantization": "awq"},
}
_EIGHT_BITS = {
    "quant_method": "compressed-tensors",
    "ignore": ["lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True},
            "input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
        }
    },
}
_VLLM_FORMATS = {
    "compressed-tensors": {"set": {"quantization_config": _EIGHT_BITS}},  # fp8 by channel takes the same bytes
    "gptq_marlin": {"quantization": "gptq"},
    "fp8": {"quantization": "fp8"},
}


def qwen(data: Data) -> Iterator[Row]:
    for row in data.rows("qwen_generate"):
        is_third = "Qwen3" in row["model"]
        estimate = llmmem.estimate_inference(
            data.model(row["model"]),
            sequence_length=row["input_len"],
            new_tokens=row["new_tokens"],
            attention="flash",
            num_gpus=row["num_gpus"],
            gpu="h20" if is_third else "a100-80gb",
            **_QWEN_FORMATS[row["quantization"]],
        )
        name = "Qwen generate, quantized"
        if row["quantization"] == "BF16":
            name = f"Qwen{'3' if is_third else '2.5'} generate, BF16"
        measured = float(row["value"]) * (2**20 if is_third else GIB)
        total = sum(rank.peak_allocated_bytes for rank in estimate.ranks)
        yield Row(
            name, f"{row['model']} {row['quantization']} {row['input_len']}", measured, total, True, estimate.verdict
        )


def vllm(data: Data) -> Iterator[Row]:
    for row in data.rows("vllm_h100_startup"):
        case = f"{row['model']} {row['dtype']} {row['quantization']} tp {row['tp']} pp {row['pp']}"
        model = data.model(row["model"])
        if model is None:
            yield from (
                Row(name, case, left_out="dimensions not at hand") for name in ("vLLM weights", "vLLM KV tokens")
            )
            continue
        estimate = llmmem.estimate_inference(
            model,
            engine="vllm",
            precision=row["dtype"],
            kv_dtype=row["kv_cache_dtype"],
            tp=row["tp"],
            pp=row["pp"],
            total_sequence_length=row["max_model_len"],
            max_num_batched_tokens=row["max_num_batched_tokens"],
            gpu_memory_utilization=row["gpu_memory_utilization"] or None,
            gpu="h100-80gb",
            **_VLLM_FORMATS.get(row["quantization"], {}),
        )
        weights = max(map(float, row["weights_gib_ranks"].split())) * GIB
        yield Row("vLLM weights", case, weights, max(rank.weights_bytes for rank in estimate.ranks))
        yield Row("vLLM KV tokens", case, int(row["kv_tokens"]), estimate.kv_capacity_tokens, True, estimate.verdict)
