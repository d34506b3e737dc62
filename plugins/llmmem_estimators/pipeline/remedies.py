"""Pipeline stages, for the frameworks that have them."""

from collections.abc import Iterator

from llmmem import EmptyModel, Estimate, Remedy

_NOTE = "The layers are dealt out to {} stages, which idle while the pipeline fills and drains."


def remedies(model: EmptyModel, estimate: Estimate) -> Iterator[Remedy]:
    settings = estimate.settings
    has_pipelines = settings.get("framework") in ("megatron", "nanotron") or settings.get("engine") == "vllm"
    if not has_pipelines:
        return
    now, replicas = settings["pp"], settings["num_gpus"] // (settings["tp"] * settings["pp"] * settings.get("cp", 1))
    for factor in (2**power for power in range(1, 7)):
        if replicas % factor == 0 and (stages := now * factor) <= len(model.main_blocks()):
            yield _remedy(stages, factor)


def _remedy(stages: int, factor: int) -> Remedy:
    share = 1 / factor
    return Remedy(
        "pipeline parallelism",
        {"pp": stages},
        "time",
        _NOTE.format(stages),
        price=8 + stages / 8,
        lines={
            "megatron": f"--pipeline-model-parallel-size {stages}",
            "nanotron": f"parallelism:\n  pp: {stages}\n  dp: $dp\n"
            "tokens:\n  batch_accumulation_per_replica: $gradient_accumulation_steps",
            "vllm": f"--pipeline-parallel-size {stages}",
        },
        leaves={"weights": share, "gradients": share, "optimizer": share, "activations": share}
        | {"temporary": 0, "communication": 0, "kv_cache": 0},
    )
