"""DeepSpeed 0.20."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from llmmem import Script


def _is_engine(layer: nn.Module) -> bool:
    return type(layer).__name__ == "DeepSpeedEngine"


def engines(script: Script) -> list[Any]:
    return list(filter(_is_engine, script.model.modules()))


def read_config(script: Script, config: Mapping[str, Any]) -> None:
    """The batch in hand says more than the config does."""
    kept = {key: value for key, value in config.items() if key != "train_batch_size"}
    script.config.append(kept | {"train_micro_batch_size_per_gpu": script.samples})


def read(script: Script) -> None:
    script.foreign.add("deepspeed")
    for engine in engines(script):
        read_config(script, engine._config._param_dict)
    for engine in filter(_is_engine, script.layers()):
        script.unwrap(engine, engine.module)
    for weight in (weight for layer in script.layers() for weight in layer.parameters(recurse=False)):
        if hasattr(weight, "ds_shape"):  # stage 3 has emptied it
            whole = torch.empty(weight.ds_shape, dtype=weight.dtype, device="meta")
            script.stand_ins[id(weight)] = nn.Parameter(whole, weight.requires_grad)
    for layer in script.layers():
        if type(layer._parameters).__module__.startswith("deepspeed."):  # a table that gathers what is asked of it
            script.change(layer, _parameters=dict(layer._parameters.items()))
