"""The tensors in a batch, whatever holds them, and the same batch at another size."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from llmmem.errors import InputError


def map_tensors(batch: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    """Return a copy of the containers, with each tensor changed once. `change` is also given the tensor's key."""
    changed: dict[int, Tensor] = {}

    def visit(key: object, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in changed:
                changed[id(value)] = change(str(key), value)
            return changed[id(value)]
        return _with_items(value, visit)

    try:
        return visit("", batch)
    finally:
        changed.clear()  # `visit` refers to itself, so this would otherwise keep the tensors until a collection


def _with_items(holder: Any, visit: Callable[[object, Any], Any]) -> Any:
    if isinstance(holder, list | tuple):
        items = [visit("", item) for item in holder]
        return type(holder)(*items) if hasattr(holder, "_fields") else type(holder)(items)
    if isinstance(holder, MutableMapping):
        twin = copy.copy(holder)
        for key, item in holder.items():
            twin[key] = visit(key, item)
        return twin
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        record = copy.copy(holder)
        for field in dataclasses.fields(holder):
            object.__setattr__(record, field.name, visit(field.name, getattr(holder, field.name)))
        return record
    return holder


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(_: str, tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found


def rows_of(batch: Any) -> int | None:
    return next((len(tensor) for tensor in tensors_of(batch) if tensor.dim()), None)


def length_of(batch: Any) -> int | None:
    """The tokens in each sample, if the batch is of tokens."""
    first = next((tensor for tensor in tensors_of(batch) if tensor.dim() > 1), None)
    tokens = batch.get("input_ids", first) if isinstance(batch, MutableMapping) else first
    is_tokens = isinstance(tokens, Tensor) and tokens.dim() in (2, 3) and tokens.dtype in (torch.int64, torch.int32)
    return tokens.shape[-1] if is_tokens else None  # type: ignore[union-attr]


def with_samples(batch: Any, samples: int, wanted: int) -> Any:
    """A sample may take several rows, as a pair of answers or an image's patches do."""

    def resize(_: str, tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) % samples:
            return tensor
        repeated = tensor.repeat(-(-wanted // samples), *[1] * (tensor.dim() - 1))
        return repeated[: len(tensor) // samples * wanted].clone()

    if (rows := rows_of(batch)) is None or rows % samples:
        raise InputError(f"The batch does not hold its {samples} samples as rows, so its size cannot be changed.")
    return map_tensors(batch, resize)


def with_length(batch: Any, wanted: int) -> Any:
    """Cut each sample, or repeat its last token."""
    length = length_of(batch)
    if length is None:
        raise InputError("sequence_length was given, but the batch holds no tokens. Give the largest batch instead.")

    def resize(key: str, tensor: Tensor) -> Tensor:
        is_tokens = not tensor.is_floating_point() or "mask" in key
        for dim in range(1, tensor.dim()) if is_tokens or tensor.dim() == 2 else ():
            if tensor.shape[dim] == length:
                positions = torch.arange(wanted, device="meta")
                tensor = tensor.index_select(dim, positions.clamp(max=length - 1))
                if key == "position_ids":
                    tensor = tensor + (positions - length + 1).clamp(min=0)
        return tensor

    return map_tensors(batch, resize)


def with_padding(batch: Any) -> Any:
    """Mask one token, which decides the attention kernel."""

    def pad(key: str, tensor: Tensor) -> Tensor:
        if key.endswith("attention_mask") and tensor.dim() == 2:
            tensor = tensor.clone()
            tensor[0, -1:] = 0
        return tensor

    return map_tensors(batch, pad)
