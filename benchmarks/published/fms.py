"""fms-acceleration's fine-tuning runs: Trainer on A100s, with packed batches and foreach AdamW."""

from collections.abc import Iterator

import llmmem
from published.scoring import Data, Row

_SETS = {"full": "full fine-tuning", "lora": "LoRA", "qlora": "QLoRA"}


def fms(data: Data) -> Iterator[Row]:
    for row in data.rows("fms_trainer_lora_qlora_fsdp"):
        name = f"fms {_SETS[row['method']]}, {'one GPU' if row['num_gpus'] == '1' else 'two GPUs'}"
        case = f"{row['model']} {row['quantization']} batch {row['batch_per_gpu']}"
        if reason := _left_out(row):
            yield Row(name, case, left_out=reason)
            continue
        estimate = llmmem.estimate_training(data.model(row["model"]), **settings(row))
        measured = int(row["value"] or 0)
        yield Row(name, case, measured, estimate.peak_allocated_bytes, row["status"] == "ok", estimate.verdict)


def _left_out(row: dict[str, str]) -> str | None:
    if row["num_gpus"] != "1" or row["quantization"]:
        return "not modelled"
    return None


def settings(row: dict[str, str]) -> dict[str, object]:
    chosen: dict[str, object] = {
        "precision": row["weights_dtype"],
        "mixed_precision": row["autocast"].replace("none", "no"),
        "batch_size": row["batch_per_gpu"],
        "sequence_length": row["seq_len"],
        "gradient_checkpointing": True,
        "attention": "flash",
        "optimizer_impl": "foreach",
        "gpu": "a100-80gb",
    }
    if row["lora_r"]:
        chosen |= {"lora_rank": row["lora_r"], "lora_dropout": row["lora_dropout"], "lora_targets": row["lora_targets"]}
    return chosen
