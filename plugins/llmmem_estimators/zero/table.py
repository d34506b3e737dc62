"""Model states on each GPU under DeepSpeed ZeRO (Rajbhandari et al., 2020, figure 1)."""

from collections.abc import Sequence

from llmmem import PRECISIONS, Settings, SummarySettings, Weight, hookimpl


@hookimpl
def llmmem_model_states(weights: Sequence[Weight], dtype: str, settings: Settings) -> dict[str, int] | None:
    ranks = settings[SummarySettings].num_gpus
    dtype = PRECISIONS.get(dtype, dtype)
    if "num_gpus" not in settings[SummarySettings].model_fields_set or dtype not in PRECISIONS.values():
        return None
    count = sum(weight.count for weight in weights if not weight.is_buffer)
    shard = -(-count // ranks)
    width, optimizer = (4, 8) if dtype == "float32" else (2, 12)
    return {
        "zero1_bytes": 2 * width * count + optimizer * shard,
        "zero2_bytes": width * count + (width + optimizer) * shard,
        "zero3_bytes": (2 * width + optimizer) * shard,
    }
