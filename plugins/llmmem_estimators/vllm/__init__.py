"""`--engine vllm`. vLLM runs its own models and kernels, so its budget is worked out rather than traced."""

from llmmem import EmptyModel, Estimate, Hardware, InferSettings, InputError, Registry, Remedy, Timeline, hookimpl
from llmmem_estimators.vllm.answers import add_answers
from llmmem_estimators.vllm.budget import Budget
from llmmem_estimators.vllm.remedies import remedies
from llmmem_estimators.vllm.settings import VERSION, VllmSettings


def _is_ours(model: EmptyModel) -> bool:
    return model.settings.job == "infer" and model.settings[InferSettings].engine == "vllm"


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.engines["vllm"] = f"vLLM {VERSION}"
    registry.settings.append(VllmSettings)


@hookimpl
def llmmem_timeline(model: EmptyModel, hardware: Hardware) -> list[Timeline] | None:
    if _is_ours(model):
        return Budget(model, hardware).timelines()
    if given := model.settings[VllmSettings].model_fields_set:
        raise InputError(f"--{min(given)} is vLLM's. Add --engine vllm, or leave it out.")
    return None


@hookimpl
def llmmem_finish(model: EmptyModel, estimate: Estimate, hardware: Hardware) -> None:
    if _is_ours(model):
        add_answers(model, estimate, hardware)


@hookimpl
def llmmem_remedies(model: EmptyModel, estimate: Estimate) -> list[Remedy]:
    return list(remedies(estimate)) if _is_ours(model) else []
