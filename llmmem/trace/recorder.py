"""Turning the operators of a step into a timeline."""

import bisect
import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmmem.hardware import Hardware
from llmmem.model import EmptyModel
from llmmem.records import dtype_name, tensors_by_name
from llmmem.run import Run
from llmmem.settings import TrainSettings
from llmmem.timeline import Allocation, Category, Event, Free, Mark, Place
from llmmem.trace import private
from llmmem.trace.empty import empty_tensors
from llmmem.trace.kernels import kernels_of
from llmmem.trace.operators import Args, Kwargs, Operator, tensors_in
from llmmem.trace.scratch import PRODUCTS, scratch
from llmmem.walk import watching

# Autograd runs these in place when it holds the only reference, but never under a dispatch mode or on meta.
_IN_PLACE_WHEN_REAL = {"add", "scatter", "scatter_add", "index_add", "index_put", "masked_scatter"}


class Recorder(Run):
    """A traced run. Each storage is counted once, when an operator returns it, and freed when it dies."""

    def __init__(self, job: str, model: EmptyModel, hardware: Hardware) -> None:
        super().__init__(job, "meta", hardware)
        self.events: list[Event] = []
        self.running: list[str] = []
        self._model = model
        self._phase = "load"
        self._live: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}
        self._threads_with_workspace: set[bool] = set()
        self._node_numbers: list[int] = []
        self._node_modules: list[str] = []
        self._backward_module = ""
        self._donation: tuple[Allocation, int, int] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        model = self._model
        with_autocast = model.settings[TrainSettings].mixed_precision != "no"
        with ExitStack() as stack:
            stack.enter_context(empty_tensors(self._assume, self._observe))
            stack.enter_context(kernels_of(self.hardware, with_autocast=with_autocast))
            stack.enter_context(model.running(self.hardware))
            stack.enter_context(watching(model.module, self))
            if gc.isenabled():  # a collection at some chance moment would free cycles, and make answers vary
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(self._live.clear)
            self._add_weights(stack)
            yield

    def step(self) -> None:
        self.events.append(Mark("step"))

    def phase(self, name: str) -> None:
        self._phase = name
        self.events.append(Mark("phase", name))

    def label(
        self, tensors: Iterable[Tensor], category: Category, weight: str | None = None, place: Place | None = None
    ) -> None:
        for tensor in tensors:
            if (found := self._live.get(id(tensor.untyped_storage()))) and found[0].category != "weights":
                found[0].category, found[0].weight, found[0].place = category, weight, place or found[0].place

    def backward(self, loss: Tensor) -> None:
        private.run_backward(loss)
        self._backward_module = ""

    @property
    def module(self) -> str:
        return self.running[-1] if self.running else self._backward_module

    def enter(self, name: str, *_: object) -> None:
        self.running.append(name)
        self._mark_boundary(Mark("enter", name))

    def leave(self, name: str, *_: object) -> None:
        while self.running.pop() != name:  # the model caught an inner module's exception
            pass
        self._mark_boundary(Mark("leave", name))

    def _mark_boundary(self, mark: Mark) -> None:
        # Autograd numbers its nodes in order, so these ranges say which module each one came from.
        self._node_numbers.append(private.next_node_number())
        self._node_modules.append(self.running[-1] if self.running else "")
        self.events.append(mark)

    def _assume(self, sentence: str) -> None:
        if self._phase != "optimizer":  # optimizers read norms, but only to scale by them
            self._model.assume(sentence)

    def _add_weights(self, stack: ExitStack) -> None:
        tensors = tensors_by_name(self._model.module)
        for weight in self._model.weights:
            tensor = tensors[weight.name]
            parts = [
                Allocation(size, "weights", weight.module, weight.name, weight.format or weight.dtype, weight.shape)
                for size in weight.parts
            ]
            self.events += parts
            self._track(tensor, parts[0])
            if tensor.requires_grad and tensor.is_leaf:
                stack.callback(
                    tensor.register_post_accumulate_grad_hook(partial(self._on_gradient, weight.name)).remove
                )

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        self.label(tensors_in(parameter.grad), "gradients", name)
        self.events.append(Mark("gradient", name))

    def _track(self, tensor: Tensor, allocation: Allocation) -> None:
        storage = tensor.untyped_storage()
        self._live[id(storage)] = allocation, weakref.ref(storage, partial(self._on_free, id(storage)))

    def _on_free(self, key: int, _: object) -> None:
        found = self._live.pop(key, None)
        if found and not self._donate(found[0]):
            self.events.append(Free(found[0]))

    def _donate(self, dying: Allocation) -> bool:
        """If an operand dies just after its result was made, a real run would have reused it: undo the allocation."""
        if self._donation is None or self._donation[0] is not dying:
            return False
        (_, key, position), self._donation = self._donation, None
        if key not in self._live or any(not isinstance(event, Free) for event in self.events[position + 1 :]):
            return False
        del self.events[position]
        self._live[key] = dying, self._live[key][1]
        return True

    def _observe(self, operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> None:
        in_backward = self._phase == "backward" and not torch.is_grad_enabled()
        if in_backward:
            self._follow_backward()
        category: Category = "temporary" if in_backward or self._phase == "optimizer" else "activations"
        position = len(self.events)
        for tensor in tensors_in(result):
            if tensor.is_meta and id(storage := tensor.untyped_storage()) not in self._live:
                allocation = Allocation(
                    storage.nbytes(),
                    category,
                    self.module,
                    None,
                    dtype_name(tensor.dtype),
                    tuple(tensor.shape),
                    operator.name,
                )
                self.events.append(allocation)
                self._track(tensor, allocation)
        self._donation = None
        if in_backward and operator.name in _IN_PLACE_WHEN_REAL and _is_reusable(args[0], result):
            found = self._live.get(id(args[0].untyped_storage()))
            self._donation = found and (found[0], id(result.untyped_storage()), position)
        self._add_scratch(operator, args, result)

    def _follow_backward(self) -> None:
        self.running.clear()  # recomputation stops early, by an exception that skips the modules' exits
        number = private.running_node_number()
        if number is not None and number < private.next_node_number():
            index = bisect.bisect_right(self._node_numbers, number) - 1
            module = self._node_modules[index] if index >= 0 else ""
            if module != self._backward_module:
                self._backward_module = module
                self.events.append(Mark("backward", module))

    def _add_scratch(self, operator: Operator, args: Args, result: Any) -> None:
        # cuBLAS keeps a workspace for each thread, and backward runs on a thread of its own.
        thread = self._phase == "backward"
        if operator.name in PRODUCTS and not self.hardware.is_cpu and thread not in self._threads_with_workspace:
            self._threads_with_workspace.add(thread)
            self.events.append(Allocation(self.hardware.blas_workspace_bytes, "workspace", operator="cuBLAS"))
        if sizes := scratch(operator, args, result, self.hardware.is_cpu):
            is_cudnn = operator.name.startswith("convolution") and not self.hardware.is_cpu
            category: Category = "workspace" if is_cudnn else "temporary"
            buffers = [
                Allocation(size, category, self.module, operator=operator.name, optional=is_cudnn) for size in sizes
            ]
            self.events += [*buffers, *map(Free, buffers)]


def _is_reusable(operand: Tensor, result: Tensor) -> bool:
    same = operand.shape == result.shape and operand.dtype == result.dtype
    return (
        same
        and not private.is_view(operand)
        and operand.untyped_storage().nbytes() == result.untyped_storage().nbytes()
    )
