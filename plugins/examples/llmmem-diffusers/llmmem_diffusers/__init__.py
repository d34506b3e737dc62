"""Loads diffusers' UNets and diffusion transformers, from a config, a folder, a Hub id or a whole pipeline."""

from typing import TYPE_CHECKING

from llmmem import EmptyModel, Estimate, Loader, ModelSettings, Registry, Remedy, Settings, Source, hookimpl
from llmmem_diffusers.configs import find_model, is_diffusers
from llmmem_diffusers.model import Denoiser, unwrapped

if TYPE_CHECKING:
    from torch import nn

_LORA_RANK = 16


class DiffusersLoader(Loader):
    name = "diffusers"
    order = 35  # before transformers' loader, and the one that would read only the checkpoint's headers
    cacheable = True

    def claims(self, source: Source) -> bool:
        return not source.is_name and is_diffusers(source)

    def load(self, source: Source, settings: Settings) -> EmptyModel:
        found = find_model(source, settings[ModelSettings])
        model = Denoiser(source.text, settings, found.config, found.vae)
        if not found.component:
            model.checkpoint = None if source.file else source
            model.assume("This is one model alone. A VAE or a text encoder that stays on the card adds to it.")
        elif found.others:
            model.assume(
                f"This is the pipeline's {found.component} alone, without its {', '.join(found.others)}. "
                "Any of those that stays on the card adds to it."
            )
        return model

    def adopt(self, module: "nn.Module", settings: Settings) -> EmptyModel | None:
        inner = unwrapped(module)
        if not any(kind.__module__ == "diffusers.models.modeling_utils" for kind in type(inner).__mro__):
            return None
        model = Denoiser(type(inner).__name__, settings, dict(inner.config), {})
        model.read_structure(inner)
        return model


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.loaders.append(DiffusersLoader())


@hookimpl
def llmmem_remedies(model: EmptyModel, estimate: Estimate) -> list[Remedy]:
    """llmmem itself offers LoRA only for language models."""
    if not isinstance(model, Denoiser) or estimate.settings.get("lora_rank", "no such setting") is not None:
        return []
    targets = [name for name in ("to_q", "to_k", "to_v", "to_out.0") if _has_layer(model, name)]
    remedy = Remedy(
        "LoRA",
        {"lora_rank": _LORA_RANK, "lora_targets": targets},
        "result",
        f"The weights are frozen, and only adapters of rank {_LORA_RANK} on attention train.",
        price=4,
        lines={"*": f"model = get_peft_model(model, LoraConfig(r={_LORA_RANK}, target_modules={targets}))"},
        leaves={"gradients": 0, "optimizer": 0, "communication": 0, "temporary": 0},
        excludes=("tp", "pp"),
    )
    return [remedy] if targets else []


def _has_layer(model: EmptyModel, name: str) -> bool:
    return any(weight.module.endswith(f".{name}") for weight in model.weights)
