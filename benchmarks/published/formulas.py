"""`--method formula` against the figures that DeepSpeed's documentation and the ZeRO paper print."""

from collections.abc import Iterator

import torch

import llmmem
from published.scoring import Data, Row

GIB = 2**30
STALE = "15.93"  # from 4P + 16P/N, which DeepSpeed replaced in 2024 without updating the page
ANY_LAYER = 10**8


def formulas(data: Data) -> Iterator[Row]:
    for row in data.rows("formula_references"):
        offload = "all" if row["offload_param"] == "cpu" else "optimizer" if row["offload_optimizer"] == "cpu" else None
        case = f"ZeRO-{row['zero_stage']} on {row['num_gpus']} GPUs"
        model = _module(int(row["params"]), int(row["largest_layer_params"] or ANY_LAYER))
        estimate = llmmem.estimate_training(
            model, method="formula", num_gpus=row["num_gpus"], zero_stage=row["zero_stage"]
        )
        if row["unit"] != "GiB":
            yield _as_printed("ZeRO paper", case, row["value"], estimate.model_states_bytes, 10**9)
            continue
        key = {"zero_stage": int(row["zero_stage"]), "offload": offload, "zero_init": row["zero_init"] == "1"}
        found = next(item for item in estimate.deepspeed_estimator if key.items() <= item.items())
        case += f", offload {offload or 'none'}{', zero.Init' if key['zero_init'] else ''}"
        if row["value"] == STALE:
            yield Row("formula: DeepSpeed's estimator", f"{case}, GPU", left_out="its page predates its code")
        else:
            yield _as_printed("DeepSpeed's estimator", f"{case}, GPU", row["value"], found["gpu_bytes"], GIB)
        yield _as_printed("DeepSpeed's estimator", f"{case}, host", row["cpu_gib"], found["host_bytes"], GIB)


def _module(parameters: int, largest_layer: int) -> torch.nn.Module:
    """The references give only these two counts."""
    whole, rest = divmod(parameters, largest_layer)
    sizes = [largest_layer] * whole + [rest] * bool(rest)
    return torch.nn.Sequential(*(torch.nn.Linear(size, 1, bias=False, device="meta") for size in sizes))


def _as_printed(source: str, case: str, printed: str, size: int, unit: int) -> Row:
    """Round to the digits that the source prints, so that agreement shows as no error."""
    digits = len(printed.partition(".")[2])
    return Row(f"formula: {source}", case, float(printed) * unit, round(size / unit, digits) * unit)
