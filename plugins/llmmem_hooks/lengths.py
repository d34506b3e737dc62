"""The longest batch that a data loader can give, found without drawing from it, which would change the data order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from llmmem import Script

_UNLIMITED = 2**24  # a tokenizer with no limit states a vast one
_POSITION_LIMITS = ("max_position_embeddings", "n_positions")
_NEVER_PAD = ("default_data_collator", "torch_default_data_collator", "DefaultDataCollator", "default_collate")


@dataclass
class Data:
    dataset: Any
    collator: Any
    limit: tuple[int | None, str] = (None, "")
    """What the framework cuts samples to, and that setting's name."""


def describe_lengths(script: Script, batch: Any, data: Data) -> None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(tokens, torch.Tensor) or tokens.dim() < 2:
        return
    shortest, longest = _range_of(data.dataset, "input_ids")
    length, reason = _longest_allowed(script, data, longest)
    has_one_length = getattr(data.collator, "padding", None) == "max_length" or (
        shortest == longest if longest else _never_pads(data.collator) and len(tokens) > 1
    )
    if has_one_length or length is None:
        return
    multiple = getattr(data.collator, "pad_to_multiple_of", None) or 1
    joined = script.samples if len(tokens) == 1 else 1  # a collator that pads nothing joins the samples
    length = max(-(-length // multiple) * multiple * joined, tokens.shape[-1])
    note = (
        f"Lengths vary, so this is for the longest batch that is allowed: {length:,} tokens, by {reason}. "
        f"The first has {tokens.shape[-1]:,}; sequence_length= changes that."
    )
    script.say("the data", note, sequence_length=length, padded=len(tokens) > 1 or None)


def with_longest_labels(batch: Any, data: Data) -> Any:
    """An encoder-decoder's targets have a length of their own."""
    labels = batch.get("labels") if isinstance(batch, Mapping) and "input_ids" in batch else None
    if not isinstance(labels, torch.Tensor) or labels.dim() != 2 or labels.shape == batch["input_ids"].shape:
        return batch
    more = max(0, (_range_of(data.dataset, "labels")[1] or 0) - labels.shape[1])
    targets = [key for key in batch if key == "labels" or key.startswith("decoder_")]
    return dict(batch) | {key: torch.cat([batch[key], batch[key][:, -1:].repeat(1, more)], 1) for key in targets}


def _never_pads(collator: Any) -> bool:
    return getattr(collator, "__name__", type(collator).__name__) in _NEVER_PAD


def _longest_allowed(script: Script, data: Data, longest: int | None) -> tuple[int | None, str]:
    stated = [
        (longest, "the longest sample"),
        data.limit,
        (getattr(data.collator, "max_length", None) if longest is None else None, "the collator's max_length"),
    ]
    last_resorts = [(getattr(getattr(data.collator, "tokenizer", None), "model_max_length", None), "the tokenizer")]
    configs = (vars(layer)["config"] for layer in script.model.modules() if "config" in vars(layer))
    positions = (getattr(config, key, None) for config in configs for key in _POSITION_LIMITS)
    last_resorts.append((next(filter(None, positions), None), "the model's positions"))
    for limits in (stated, last_resorts):
        if known := [(size, reason) for size, reason in limits if isinstance(size, int) and 0 < size < _UNLIMITED]:
            return min(known, key=lambda item: item[0])
    return None, ""


def _range_of(dataset: Any, column: str) -> tuple[int | None, int | None]:
    try:
        lengths = list(_lengths(dataset, column))
    except (KeyError, TypeError, IndexError, NotImplementedError):
        return None, None
    return min(lengths, default=None), max(lengths, default=None)


def _lengths(dataset: Any, column: str) -> Iterator[int]:
    """Only stored rows are read: a dataset's own code may draw random numbers or keep state."""
    if type(dataset) in (list, tuple):
        yield from (len(row[column]) for row in dataset)
    elif type(dataset) is Subset:
        yield from _lengths(dataset.dataset, column)
    elif type(dataset) is ConcatDataset:
        yield from (length for part in dataset.datasets for length in _lengths(part, column))
    elif type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom":
        from pyarrow import compute

        for rows in (
            dataset.select_columns(column).with_format("arrow").iter(2**16) if column in dataset.features else ()
        ):
            yield from compute.min_max(compute.list_value_length(rows[column])).as_py().values()
    else:
        raise TypeError
