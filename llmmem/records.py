"""Reading a module's tensors into weight records."""

from dataclasses import replace

import torch
from torch import nn

from llmmem.weights import Role, Weight


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read_weights(module: nn.Module) -> list[Weight]:
    """Tensors are told apart by identity: on the meta device every data pointer is the same."""
    records: dict[int, Weight] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        parameters = layer.named_parameters(path, recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(path, recurse=False, remove_duplicate=False)
        for is_buffer, tensors in ((False, parameters), (True, buffers)):
            for name, tensor in tensors:
                if first := records.get(id(tensor)):
                    records[id(tensor)] = replace(first, aliases=(*first.aliases, name))
                elif not nn.parameter.is_lazy(tensor):
                    records[id(tensor)] = _record(name, tensor, layer, is_buffer)
    return list(records.values())


def _record(name: str, tensor: torch.Tensor, layer: nn.Module, is_buffer: bool) -> Weight:
    return Weight(
        name=name,
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        parts=(tensor.nbytes,),
        role="other" if is_buffer else _role(name, tensor, layer),
        trainable=tensor.requires_grad,
        is_buffer=is_buffer,
    )


def _role(name: str, tensor: torch.Tensor, layer: nn.Module) -> Role:
    if tensor.dim() == 3 and "expert" in name.lower():
        return "experts"
    if tensor.dim() != 2 or name.rpartition(".")[2] != "weight":
        return "other"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    return "linear" if isinstance(layer, nn.Linear) else "other"


def mark_head(weights: list[Weight]) -> list[Weight]:
    """With no better word from the loader, the head is the last layer, if that is linear."""
    last = next((weight.module for weight in reversed(weights) if not weight.is_buffer), None)
    if not last or any(weight.role == "head" for weight in weights):
        return weights
    return [replace(item, role="head") if item.module == last and item.role == "linear" else item for item in weights]
