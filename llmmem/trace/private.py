"""Every private interface of torch that llmmem leans on. `tests/core/test_private.py` fails when one changes."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DispatchMode", "OpOverload"]

# No stock build of torch registers anything on it.
_SPARE_KEY = torch._C.DispatchKey.AutocastHPU  # type: ignore[attr-defined]
_BEGIN = "llmmem: the step begins"


class DispatchMode(TorchDispatchMode):
    """Sees every operator below autograd, backward included."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise each call goes through a wrapper that imports and switches off the compiler.
        return False


without_function_modes = torch._C.DisableTorchFunction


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


@contextmanager
def kernels_replaced(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Give `aten` operators, named as `softmax.int`, other kernels for one dispatch key. This is process-wide."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, key)
        yield


@contextmanager
def spare_autocast_key(kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Run `kernels` above autograd, on this thread alone, where a device's autocast would run."""
    include = torch._C._IncludeDispatchKeyGuard(_SPARE_KEY)
    admit = torch._C._SetExcludeDispatchKeyGuard(_SPARE_KEY, False)
    with torch.library._scoped_library("_", "IMPL") as library, kernels_replaced(_SPARE_KEY.name, kernels):
        library.fallback(torch.library.fallthrough_kernel, _SPARE_KEY.name)
        with include, admit:
            yield


def below_spare_autocast_key() -> AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_SPARE_KEY))


def run_backward(loss: torch.Tensor) -> None:
    """`loss.backward()` switches function modes off, and recomputed blocks need them on."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def next_node_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(torch.autograd._get_sequence_nr())


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def cpu_peak(work: Callable[[Callable[[], None]], None]) -> int:
    """Return the most bytes of CPU tensors that `work` holds, once it has called the function that it is given."""

    def begin() -> None:
        with torch.profiler.record_function(_BEGIN):
            pass

    gc.collect()  # what an earlier profile saw allocated would count against this one when freed
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work(begin)
    live = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = live if event.name() == _BEGIN else max(peak, live)
    return peak
