"""A transformers model with its trained weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from llmmem import InputError, ModelSettings


def stored_names(module: Any, keys: Iterable[str]) -> dict[str, str | None]:
    """Apply the renamings that `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = get_model_conversion_mapping(module)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if rule not in converters]
    own = module.state_dict()
    names: dict[str, str | None] = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, module.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        names[name] = None if pattern else key
        for targets in (rule.target_patterns for rule in converters if pattern in rule.source_patterns):
            names |= {name.replace(targets[0], target): None for target in targets[1:]}
    return names


def load(model: Any, state: Mapping[str, torch.Tensor] | None, dtype: torch.dtype) -> nn.Module:
    if model.adapter:
        raise InputError(
            f"{model.adapter} is a peft adapter. Merge it with merge_and_unload(), save the result and name that."
        )
    if state is None and model.metadata.get("quantization_config"):
        raise InputError(f"{model.name} is quantized, and cannot be loaded whole. Name the unquantized model.")
    with _no_progress_bars():
        module, report = model.model_class.from_pretrained(
            model.checkpoint.location if state is None else None,
            config=model.config,
            state_dict=None if state is None else dict(state),
            dtype=dtype,
            revision=model.checkpoint.revision or "main",
            cache_dir=model.settings[ModelSettings].cache_dir,
            weights_only=True,
            use_kernels=False,  # they are code from the Hub
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
            output_loading_info=True,
        )
    _require_whole(model, report)
    return module  # type: ignore[no-any-return]


def _require_whole(model: Any, report: dict[str, Any]) -> None:
    kind = model.model_class.__name__
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The weights lack {len(missing)} of {kind}'s tensors, such as {', '.join(missing[:3])}, which would be "
            "random. Give the whole checkpoint, with the config that it was saved with."
        )
    for name, stored, built in sorted(report["mismatched_keys"]):
        raise InputError(
            f"{name} is {list(stored)} in the weights and {list(built)} in {kind}. "
            "Give the config that they were saved with, or correct it with --set."
        )
    if unused := sorted(report["unexpected_keys"]):
        model.assume(f"{kind} does not use {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """A bar before a refusal would bury it. The Hub's own bars, for downloads, stay."""
    shown, logging._tqdm_active = logging.is_progress_bar_enabled(), False
    try:
        yield
    finally:
        logging._tqdm_active = shown
