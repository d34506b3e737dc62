"""The table that DeepSpeed's own estimators print, from deepspeed/runtime/zero/{stage_1_and_2,stage3}.py."""

from collections import Counter
from dataclasses import dataclass

from llmmem import EmptyModel, Layout

HOST_MARGIN = 1.5  # their additional_buffer_factor


@dataclass(frozen=True)
class Row:
    zero_stage: int
    offload: str | None
    zero_init: bool
    gpu_bytes: int
    host_bytes: int
    """For each node."""


def estimator_table(model: EmptyModel) -> list[Row]:
    """The estimators know only data parallelism, so they shard the whole model over every GPU."""
    layout = Layout.of(model.settings)
    gpus, per_node = layout.num_gpus, layout.gpus_per_node
    nodes = -(-gpus // per_node)
    total, largest = _counts(model)
    # Without zero.Init, each process on a node first builds the whole model in fp32.
    built = 4 * total * per_node
    rows = [
        (2, "optimizer", False, 2 * total, total * max(4 * gpus, 16)),
        (2, None, False, 2 * total + 18 * total // gpus, built),
    ]
    for offload, on_gpu, on_host in (("all", 0, 18), ("optimizer", 2, 16), (None, 18, 0)):
        gpu, host = 4 * largest + on_gpu * total // gpus, on_host * total // nodes
        rows += [(3, offload, True, gpu, host or 4 * largest * per_node), (3, offload, False, gpu, max(built, host))]
    return [Row(*row[:4], int(row[4] * HOST_MARGIN)) for row in rows]


def _counts(model: EmptyModel) -> tuple[int, int]:
    """Return the parameters in all, and the most that one module owns directly."""
    owned: Counter[str] = Counter()
    for weight in model.weights:
        owned[weight.module] += 0 if weight.is_buffer else round(weight.count * weight.split)
    return owned.total(), max(owned.values(), default=0)
