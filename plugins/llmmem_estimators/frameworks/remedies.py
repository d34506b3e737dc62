"""The sharded optimizer of megatron and nanotron."""

from llmmem import Estimate, Remedy


def remedies(estimate: Estimate) -> list[Remedy]:
    settings = estimate.settings
    ranks = settings["dp"] * settings["cp"]
    remedy = Remedy(
        "sharded optimizer",
        {"zero_stage": 1},
        "time",
        "The optimizer's state and the master weights are sharded over the replicas, for little more traffic.",
        lines={"megatron": "--use-distributed-optimizer", "nanotron": "optimizer:\n  zero_stage: 1"},
        leaves={"optimizer": 1 / ranks},
    )
    return [remedy] if ranks > 1 else []
