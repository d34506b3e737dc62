"""The float rows of the dtype table, and what Adam adds to them."""

from collections.abc import Sequence
from functools import partial

from llmmem import PRECISIONS, Registry, Settings, Weight, hookimpl

# fp32: weights 4, gradients 4, two moments 8. Mixed: weights 2, gradients 2, fp32 master 4, two moments 8.
ADAM_BYTES_PER_PARAMETER = 16


def _as_float(dtype: str, weights: Sequence[Weight], settings: Settings) -> list[Weight]:
    return [weight.cast(dtype) for weight in weights]


@hookimpl
def llmmem_register(registry: Registry) -> None:
    for short, dtype in PRECISIONS.items():
        registry.weight_formats[dtype] = registry.weight_formats[short] = partial(_as_float, dtype)


@hookimpl
def llmmem_model_states(weights: Sequence[Weight], dtype: str) -> dict[str, int] | None:
    if PRECISIONS.get(dtype, dtype) not in PRECISIONS.values():
        return None
    return {"training_bytes": ADAM_BYTES_PER_PARAMETER * sum(item.count for item in weights if not item.is_buffer)}
