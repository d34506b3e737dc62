"""The training step: the loop, its loss and its optimizer."""

from llmmem import EmptyModel, Estimate, Registry, Remedy, Run, TrainSettings, hookimpl
from llmmem_estimators.training.optimizers import OPTIMIZERS
from llmmem_estimators.training.remedies import remedies
from llmmem_estimators.training.settings import LoopSettings


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.settings.append(LoopSettings)
    registry.optimizers.update(OPTIMIZERS)


@hookimpl(trylast=True)  # after the adapters are in, so that --freeze has the last word
def llmmem_prepare(model: EmptyModel, stage: str) -> None:
    if stage == "adapt" and model.settings[LoopSettings].freeze:
        from llmmem_estimators.training.loop import freeze

        freeze(model, model.settings[LoopSettings].freeze)
    if stage == "checkpoint" and model.has_module and model.settings[TrainSettings].gradient_checkpointing:
        model.enable_checkpointing()


@hookimpl(trylast=True)
def llmmem_step(model: EmptyModel, run: Run) -> bool | None:
    if run.job != "train":
        return None
    from llmmem_estimators.training.loop import Loop

    Loop(model, run).train()
    return True


@hookimpl
def llmmem_remedies(model: EmptyModel, estimate: Estimate) -> list[Remedy]:
    return list(remedies(model, estimate)) if estimate.job == "train" else []
