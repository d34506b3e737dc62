"""Recurrences that run as a Python loop over tokens or chunks, traced in five turns however long they are.

While a model runs, `range` is replaced in those of its files that hold such a function. If two turns of a loop do the
same work on the same tensors, the trace jumps to the last two. Whatever one turn leaves alive is then allocated again
for each turn that was skipped, and counts that many times in the `cat` or `stack` that collects the results.
"""

import re
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from llmmem.trace import private, values
from llmmem.trace.operators import Args, Operator, tensors_in

_RECURRENCE = re.compile(r"scan|recurren|lightning|delta_?(rule|attention)|linear_?attention", re.IGNORECASE)
_SHORTEST = 8
_SKIPPED = "llmmem_skipped_turns"


@dataclass
class _Turn:
    born: set[int]
    """The storages made since the loop began."""
    work: list[object] = field(default_factory=list)
    results: dict[int, tuple[weakref.ref[Any], torch.dtype]] = field(default_factory=dict)
    uses_weights: bool = False
    uses_values: bool = False
    times: int = 1

    def note(self, operator: Operator, args: Args, result: Any) -> None:
        operands = [(item.shape, id(item.untyped_storage())) for item in tensors_in(args)]
        self.work.append((operator.name, [(shape, key in self.born or key) for shape, key in operands]))
        outputs = tensors_in(result)
        self.uses_values |= not outputs or (operator.in_place and values.is_known(args[0]))
        for item in outputs:
            self.uses_weights |= not values.is_known(item)
            self.uses_values |= not item.is_meta
            if (key := id(item.untyped_storage())) not in (other for _, other in operands):
                self.born.add(key)
                self.results[key] = weakref.ref(item.untyped_storage()), item.dtype

    def repeats(self, other: "_Turn") -> bool:
        return self.work == other.work and self.uses_weights and not self.uses_values

    def keep_again(self, times: int) -> None:
        """Each copy hangs on the storage that it copies, and so dies with it."""
        for reference, dtype in self.results.values():
            if (storage := reference()) is not None:
                whole = torch.empty(0, dtype=dtype, device="meta").set_(storage)
                setattr(storage, _SKIPPED, whole.new_empty(times, len(whole)))


running: list[_Turn] = []
"""The turn being traced, if any. The dispatch mode tells it of each operator."""
_weighted_nodes: list[tuple[range, int]] = []


class _Steps(Sequence[int]):
    def __init__(self, steps: range) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def __iter__(self) -> Iterator[int]:
        steps = self._steps
        born: set[int] = set()
        turns = [_Turn(born) for _ in range(3)]
        for step, turn in zip(steps, turns, strict=False):
            yield from _take(step, turn)
        if not turns[2].repeats(turns[1]):
            yield from steps[3:]
            return
        skipped, first_node = len(steps) - 5, private.next_node_number()
        yield from _take(steps[-2], _Turn(born, times=1 + skipped))
        _weighted_nodes.append((range(first_node, private.next_node_number()), 1 + skipped))
        turns[2].keep_again(skipped)  # only now has the loop let go of that turn's temporaries
        yield from _take(steps[-1], _Turn(born))


def _take(step: int, turn: _Turn) -> Iterator[int]:
    running.append(turn)
    try:
        yield step
    finally:
        running.clear()


def times() -> int:
    """How many real operators the running one stands for, forward or backward."""
    if running:
        return running[0].times
    number = private.running_node_number() if _weighted_nodes else None
    return 1 if number is None else next((count for nodes, count in _weighted_nodes if number in nodes), 1)


def copies(tensor: Tensor) -> int:
    """How many turns' results a tensor stands for."""
    skipped = getattr(tensor.untyped_storage(), _SKIPPED, None) if tensor.is_meta else None
    return 1 if skipped is None else 1 + len(skipped)


def _holds_recurrence(file: ModuleType) -> bool:
    own = [item for item in vars(file).values() if isinstance(item, type) and item.__module__ == file.__name__]
    names = [*vars(file), *(name for kind in own for name in vars(kind))]
    return "range" not in names and bool(_RECURRENCE.search(" ".join(names)))


@contextmanager
def shortened(module: nn.Module) -> Iterator[None]:
    thread = threading.get_ident()

    def steps(*bounds: int) -> Sequence[int]:
        whole = range(*bounds)
        is_ours = len(whole) >= _SHORTEST and not running and threading.get_ident() == thread
        return _Steps(whole) if is_ours and _RECURRENCE.search(sys._getframe(1).f_code.co_qualname) else whole

    names = {kind.__module__ for kind in set(map(type, module.modules()))}
    files = [sys.modules[name] for name in names if name in sys.modules and not name.startswith("torch.")]
    with ExitStack() as stack:
        stack.callback(_weighted_nodes.clear)
        stack.callback(running.clear)
        for file in filter(_holds_recurrence, files):
            stack.enter_context(mock.patch.object(file, "range", steps, create=True))
        yield
