"""Weights, gradients and Adam's state on one GPU (Rajbhandari et al., 2020, figure 1)."""

import math

from llmmem import Allocation, EmptyModel, Layout, ShardingSettings
from llmmem_estimators.formula.deepspeed import estimator_table


def model_states(model: EmptyModel, width: int) -> list[Allocation]:
    layout, sharding = Layout.of(model.settings), model.settings[ShardingSettings]
    if sharding.offload:
        return _offloaded(model, sharding)
    parameters = [weight for weight in model.weights if not weight.is_buffer]
    held = sum(round(weight.split * (weight.bytes if weight.format else width * weight.count)) for weight in parameters)
    trained = sum(round(weight.split * weight.count) for weight in parameters if weight.trainable)
    if layout.tp * layout.pp > 1:
        model.assume("Parameters divide evenly among tensor-parallel ranks and pipeline stages.")

    def share(size: int, sharded_from: int) -> int:
        ranks = layout.tp * layout.pp * (layout.dp if (sharding.zero_stage or 0) >= sharded_from else 1)
        return math.ceil(size / ranks)

    # Two fp32 moments, and in mixed precision an fp32 master copy.
    optimizer = (8 if width == 4 else 12) * trained
    return [
        Allocation(share(held, 3), "weights", operator="ZeRO paper"),
        Allocation(share(width * trained, 2), "gradients", operator="ZeRO paper"),
        Allocation(share(optimizer, 1), "optimizer", operator="ZeRO paper"),
    ]


def _offloaded(model: EmptyModel, sharding: ShardingSettings) -> list[Allocation]:
    """The paper has no offload, so these are DeepSpeed's figures."""
    model.assume("With --offload, model states are DeepSpeed's estimator's: every parameter trains, in 16 bits.")
    asked = (sharding.zero_stage, sharding.offload)
    row = next(row for row in estimator_table(model) if (row.zero_stage, row.offload) == asked)
    if row.zero_init:
        model.assume("The host's figure is for a model that is built under zero.Init.")
    return [
        Allocation(row.gpu_bytes, "weights", operator="DeepSpeed's estimator"),
        Allocation(row.host_bytes, "optimizer", place="host"),
    ]
