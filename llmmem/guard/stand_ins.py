"""What a clone holds in place of the things that cannot, or need not, be sent."""

import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn


@dataclass(eq=False)
class Absent:
    """Harmless until the step uses it."""

    kind: str

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"the step uses a {self.kind}, which cannot be sent to the process that traces it")

    __call__ = __enter__ = __exit__ = __getitem__ = __len__ = __iter__ = __next__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or "kind" not in vars(self):
            raise AttributeError(name)
        self.refuse()


class Idle:
    """For a scheduler or a logger: anything may be asked of it, and nothing happens."""

    def __call__(self, *_: object, **__: object) -> "Idle":
        return self

    def __getattr__(self, name: str) -> "Idle":
        if name.startswith("_"):
            raise AttributeError(name)
        return self


@dataclass(eq=False)
class OptimizerTwin:
    name: str
    pickled_class: bytes
    """Loaded only if it is needed, since importing an optimizer's library may take a GPU."""
    defaults: dict[str, Any]
    param_groups: list[dict[str, Any]]
    on_step: Callable[[], None] = field(default=Idle())  # type: ignore[assignment]

    def rebuilt(self, groups: list[dict[str, Any]]) -> Any:
        """Return a new optimizer of the script's class, with no state."""
        kind = pickle.loads(self.pickled_class)
        accepted = inspect.signature(kind).parameters
        options = {key: value for key, value in self.defaults.items() if key in accepted and key != "fused"}
        return kind(groups, **options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.on_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups if set_to_none else ():
            for weight in group["params"]:
                weight.grad = None


class Skeleton(nn.Module):
    """The tensors of a model that could not be sent, by name. It is enough for the model states."""

    def __init__(self, reason: str, tensors: dict[str, torch.Tensor] | None = None) -> None:
        super().__init__()
        self.reason = reason
        for name, tensor in (tensors or {}).items():
            self._hold(name.split("."), tensor)

    def _hold(self, path: list[str], tensor: torch.Tensor) -> None:
        if path[1:]:
            if not isinstance(getattr(self, path[0], None), Skeleton):
                self.add_module(path[0], Skeleton(self.reason))
            getattr(self, path[0])._hold(path[1:], tensor)
        elif isinstance(tensor, nn.Parameter):
            self.register_parameter(path[0], tensor)
        else:
            self.register_buffer(path[0], tensor)

    def forward(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"the model could not be sent to the process that traces it: {self.reason}")
