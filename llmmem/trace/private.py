"""Every private interface of torch that llmmem leans on. `tests/core/test_private.py` fails when one changes."""

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DispatchMode", "OpOverload"]


class DispatchMode(TorchDispatchMode):
    """Sees every operator below autograd, backward included."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise each call goes through a wrapper that imports and switches off the compiler.
        return False


def written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator writes to."""
    arguments = enumerate(op._schema.arguments)
    return [(index, item.name) for index, item in arguments if item.alias_info and item.alias_info.is_write]


def returns_nothing(op: OpOverload) -> bool:
    return not op._schema.returns


def is_composite(op: OpOverload) -> bool:
    """Whether an operator is defined by calling others."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def hook_tables(module: torch.nn.Module) -> list[dict[int, object]]:
    """Return a module's own tables of forward and backward hooks."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [vars(module)[name] for name in names if name in vars(module)]
