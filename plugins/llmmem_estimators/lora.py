"""LoRA, as peft builds it: peft itself puts the adapters into the empty model."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from llmmem import PRECISIONS, EmptyModel, InputError, Registry, SettingsGroup, hookimpl, one_line, suggest

ALL_LINEAR = "all-linear"


class LoraSettings(SettingsGroup):
    title = "LoRA"
    commands = ("train",)

    lora_rank: int | None = Field(None, gt=0, le=2**16, description="train adapters of this rank, and freeze the rest")
    lora_targets: list[str] = Field([ALL_LINEAR], description="the layers that get adapters, by the end of their names")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="dropout before each adapter")
    lora_dtype: Literal["fp32", "bf16", "fp16"] = Field("fp32", description="the adapters' dtype")

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        words = " ".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
        return [ALL_LINEAR if word in ("all", "all_linear") else word for word in words.replace(",", " ").split()]

    @model_validator(mode="after")
    def _needs_rank(self) -> "LoraSettings":
        if self.model_fields_set and not self.lora_rank:
            raise ValueError(f"--{min(self.model_fields_set)} needs --lora_rank, such as --lora_rank 16.")
        return self


def _targets(model: EmptyModel, asked: list[str]) -> list[str] | str:
    linear = [weight.module for weight in model.weights if weight.role == "linear"]
    if ALL_LINEAR in asked:
        model.assume("LoRA adapts every linear layer but the head; --lora_targets changes that.")
        # peft can tell the head apart only in transformers' models.
        return ALL_LINEAR if model.library == "transformers" else linear
    names = [f".{name}" for name, _ in model.module.named_modules()]
    unmatched = [target for target in asked if not any(name.endswith(f".{target}") for name in names)]
    if len(unmatched) == len(asked):
        accepted = sorted({name.rpartition(".")[2] for name in linear})
        raise InputError(
            f"--lora_targets {' '.join(asked)} matches no layer.{suggest(' '.join(asked), accepted)} "
            f"For this model it accepts {', '.join([ALL_LINEAR, *accepted[:20]])}."
        )
    if unmatched:
        model.assume(f"--lora_targets {' '.join(unmatched)} matches no layer, and peft passes over it.")
    return asked


def _add_adapters(model: EmptyModel, options: LoraSettings) -> None:
    import peft
    import torch

    targets = _targets(model, options.lora_targets)
    config = peft.LoraConfig(r=options.lora_rank, target_modules=targets, lora_dropout=options.lora_dropout)
    try:
        peft.inject_adapter_in_model(config, model.module)
    except (ValueError, TypeError) as error:
        raise InputError(f"peft cannot adapt these layers ({one_line(error)}). Change --lora_targets.") from error
    for parameter in model.module.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(getattr(torch, PRECISIONS[options.lora_dtype]))
    if "lora_dtype" not in options.model_fields_set:
        model.assume("Adapters are fp32, as in peft; --lora_dtype changes that.")


@hookimpl
def llmmem_register(registry: Registry) -> None:
    registry.settings.append(LoraSettings)


@hookimpl
def llmmem_prepare(model: EmptyModel, stage: str) -> None:
    if stage == "adapt" and model.has_module and model.settings[LoraSettings].lora_rank:
        _add_adapters(model, model.settings[LoraSettings])
