"""GaLore: AdamW that keeps its moments for a low-rank projection of each linear layer's gradient."""

from typing import Any

from pydantic import Field

import llmmem


class GaloreSettings(llmmem.SettingsGroup):
    title = "GaLore"
    commands = ("train",)

    galore_rank: int = Field(128, gt=0, description="the rank that --optimizer galore_adamw projects gradients to")


class GaloreAdamW:
    """Allocates as galore-torch 1.0 does, in a step that renews the projections. It updates nothing."""

    def __init__(self, groups: list[dict[str, Any]], model: llmmem.EmptyModel, run: llmmem.Run) -> None:
        self.rank = model.settings[GaloreSettings].galore_rank
        names = [item.name for item in model.weights if item.role == "linear" and not item.transposed]  # nn.Linear
        self.linear = set(map(model.module.get_parameter, names))
        weights = [weight for weight in model.module.parameters() if weight.requires_grad]
        # Trainer makes groups of its own for GaLore, with the projected weights last.
        self.state: dict[Any, dict[str, Any]] = {weight: {} for weight in sorted(weights, key=self.linear.__contains__)}
        model.assume(f"GaLore projects {len(names)} linear layers to rank {self.rank}. The SVD's scratch is left out.")

    def step(self) -> None:
        held = {}  # the real loop holds each temporary until the next weight's replaces it
        for weight, state in (item for item in self.state.items() if item[0].grad is not None):
            held["gradient"] = weight.grad
            if weight in self.linear:
                state["projection"] = self.projection(weight)
                held["gradient"] = weight.new_empty(max(weight.shape), len(state["projection"]))
            for name in {"mean", "variance"} - state.keys():
                state[name] = held["gradient"].clone()
            held["denominator"] = state["variance"].sqrt()
            held["update"] = state["mean"] / held["denominator"]
            if weight in self.linear:
                held["update"] = weight.new_empty(weight.shape) * 1.0  # projected back, then scaled

    def projection(self, weight: Any) -> Any:
        """An SVD in fp32. A slice of its result, which in fp32 is a view, keeps the whole square factor alive."""
        matrix, side = weight.grad.float(), min(weight.shape)
        _copy, _factor, square = matrix.clone(), matrix.clone(), matrix.new_empty(side, side)
        return square[: self.rank].to(weight.dtype)


@llmmem.hookimpl
def llmmem_register(registry: llmmem.Registry) -> None:
    registry.settings.append(GaloreSettings)
    registry.optimizers["galore_adamw"] = GaloreAdamW


@llmmem.hookimpl
def llmmem_prepare(model: llmmem.EmptyModel) -> None:
    settings = model.settings.to_dict()
    if settings.get("optimizer", "").lower() != "galore_adamw":
        if model.settings[GaloreSettings].model_fields_set:
            raise llmmem.InputError("--galore_rank needs --optimizer galore_adamw.")
    elif settings["fsdp"] or settings["zero_stage"] or settings["tp"] > 1:
        raise llmmem.InputError("GaLore needs whole gradients. Leave out --fsdp, --zero_stage and --tp.")


@llmmem.hookimpl
def llmmem_remedies(model: llmmem.EmptyModel, estimate: llmmem.Estimate) -> list[llmmem.Remedy]:
    settings = estimate.settings
    is_sharded = settings.get("fsdp") or settings.get("zero_stage") or settings["tp"] > 1
    if settings.get("optimizer") != "adamw" or settings["framework"] != "trainer" or is_sharded:
        return []
    note = "Every weight trains, within a low-rank subspace. It needs galore-torch."
    all_but_head = f"(?!{model.language_head}$).*" if model.language_head else "all-linear"
    lines = {"trainer": f'TrainingArguments(optim="galore_adamw", optim_target_modules="{all_but_head}")'}
    excludes = ("fsdp", "zero_stage", "tp", "optimizer_impl", "lora_rank", "qlora")
    changes, leaves = {"optimizer": "galore_adamw"}, {"optimizer": 0, "temporary": 0}
    return [llmmem.Remedy("GaLore", changes, "result", note, price=2, lines=lines, leaves=leaves, excludes=excludes)]
