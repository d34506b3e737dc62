"""Putting trained weights into a model, with none left random."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout

import torch
from torch import nn

from llmmem.collect.names import listed
from llmmem.collect.settings import CollectSettings, Request
from llmmem.collect.stored import Checkpoint, open_file, open_safetensors
from llmmem.errors import InputError, one_line
from llmmem.loading import load
from llmmem.model import EmptyModel
from llmmem.plugins import plugins
from llmmem.settings import ModelSettings

_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")
_PREFIXES = ("module.", "_orig_mod.", "model.")  # added by DDP, torch.compile and Lightning


def empty_model(request: Request) -> EmptyModel:
    return load(request.model, plugins().settings("summary", request.settings[ModelSettings].model_dump()))


def own_weights(request: Request, model: EmptyModel) -> Checkpoint | None:
    """Open `--weights`, without any prefix that a wrapper put on every key."""
    path = request.settings[CollectSettings].weights
    if path is None:
        return None
    if not model.has_module:
        raise InputError(f"{model.name} is itself a checkpoint. Leave out --weights, or name an architecture.")
    checkpoint, names = open_file(path), {weight.name for weight in model.weights}
    while names.isdisjoint(checkpoint):
        prefix = next((item for item in _PREFIXES if all(key.startswith(item) for key in checkpoint)), None)
        if prefix is None:
            break
        checkpoint = {key.removeprefix(prefix): value for key, value in checkpoint.items()}
    return checkpoint


def trained_module(model: EmptyModel, own: Checkpoint | None) -> nn.Module:
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            return model.trained(None if own is None else _state(own)).eval()
    except InputError:
        raise
    except Exception as error:
        cure = "Check the network and the model's files, or give --weights FILE" if own is None else "Check --weights"
        raise InputError(f"Trained weights for {model.name} could not be had ({one_line(error)}). {cure}.") from error


def filled(model: EmptyModel, state: Mapping[str, torch.Tensor] | None) -> nn.Module:
    state = dict(_state(_published(model)) if state is None else state)
    for weight in model.weights:  # safetensors keeps one name for a shared tensor
        names = (weight.name, *weight.aliases)
        if weight.aliases and (found := next((name for name in names if name in state), None)):
            state = dict.fromkeys(names, state[found]) | state
    module = model.cast(model.build())
    for name, tensor in module.state_dict().items():
        if name in state and not nn.parameter.is_lazy(tensor) and state[name].shape != tensor.shape:
            raise InputError(
                f"{name} is {list(state[name].shape)} in the weights and {list(tensor.shape)} in {model.name}. "
                "Name the architecture that they are for, with any --set that it needs, such as num_classes=10."
            )
    missing, unused = module.load_state_dict(state, strict=False)
    if missing:
        raise lacking(model, missing)
    if unused := [name for name in unused if not name.endswith("num_batches_tracked")]:
        raise InputError(
            f"The weights hold {listed(unused, 3)}, which {model.name} lacks. Name the architecture that they are for."
        )
    return module


def lacking(model: EmptyModel, names: list[str]) -> InputError:
    return InputError(
        f"The weights lack {listed(names, 3)}, which would be random. Give a whole checkpoint of {model.name}."
    )


def _published(model: EmptyModel) -> Checkpoint:
    source = model.checkpoint
    name = next((name for name in _WHOLE_FILES if name in source.files()), None) if source else None
    if source and name and source.is_local:
        return open_file(os.path.join(source.location, name))
    if source and name:
        from huggingface_hub import hf_hub_download  # all of it is needed, so it is worth caching

        cache = model.settings[ModelSettings].cache_dir
        return open_file(hf_hub_download(source.location, name, revision=source.revision, cache_dir=cache))
    if source and (checkpoint := open_safetensors(source)):
        return checkpoint
    raise InputError(f"{model.name} comes with no trained weights. Give a state dict with --weights FILE.")


def _state(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    return {key: find().whole() for key, find in checkpoint.items()}
