"""ZeRO stage 3 (deepspeed/runtime/zero/stage3.py and partitioned_param_coordinator.py)."""

from collections import defaultdict
from dataclasses import replace

from llmmem import Allocation, EmptyModel, Hardware, Mark, Timeline, Weight
from llmmem_estimators.zero.partitioned import Zero
from llmmem_estimators.zero.settings import elements


class StageThree(Zero):
    """Each module's own weights are gathered as it runs, with the next ones prefetched."""

    def __init__(self, model: EmptyModel, timeline: Timeline, hardware: Hardware) -> None:
        super().__init__(model, timeline, hardware)
        self.threshold = elements(model, "param_persistence_threshold")
        self.prefetch = elements(model, "prefetch_bucket_size")
        self.by_module: dict[str, list[Weight]] = defaultdict(list)
        for weight in self.weights.values():
            for name in (weight.name, *weight.aliases) if weight.count > self.threshold else ():
                self.by_module[name.rpartition(".")[0]].append(weight)
        entered = (event.name for event in timeline.events if isinstance(event, Mark) and event.kind == "enter")
        self.order = [name for name in dict.fromkeys(entered) if name in self.by_module]
        self.index = {name: index for index, name in enumerate(self.order)}
        self.kept = self._reused_soon()
        self.gathered: dict[str, Allocation] = {}
        self.in_backward: str | None = None

    def _reused_soon(self) -> set[str]:
        """The last modules of forward are the first of backward: what runs between is twice what follows them."""
        kept, distance = set(), 0
        for module in reversed(self.order):
            if distance > self.options.max_reuse_distance:
                break
            kept.add(module)
            distance += 2 * sum(weight.count for weight in self.by_module[module])
        return kept

    def on_weight(self, allocation: Allocation, weight: Weight) -> Allocation:
        if weight.format and allocation.bytes < max(weight.parts):
            return allocation
        shard = -(-allocation.bytes // self.shards(weight))
        return replace(allocation, bytes=shard, place="host" if self.offload == "all" else "allocator")

    def on_loaded(self) -> None:
        small = sum(weight.bytes for weight in self.weights.values() if weight.count <= self.threshold)
        self.allocate(small, "communication", "persistent weights")
        self.allocate(4 * self.shard, "optimizer", "fp32 master weights", self.home)
        self.allocate(
            (self.gradient_width + 4 * bool(self.offload)) * self.shard, "gradients", "gradient shard", self.home
        )
        self.allocate(self.bucket_size * self.width, "communication", "reduce bucket")

    def on_module(self, mark: Mark) -> None:
        if mark.kind == "backward" and self.in_backward:
            self._release(self.in_backward)
            self.in_backward = None
        if mark.name not in self.index:
            return
        if mark.kind == "leave":
            if self.phase == "forward" and mark.name not in self.kept:
                self._release(mark.name)
            return
        self.in_backward = mark.name if mark.kind == "backward" else self.in_backward
        self._gather(mark.name)
        if mark.kind == "backward" or self.phase == "forward":
            self._prefetch(self.index[mark.name], 1 if self.phase == "forward" else -1)

    def _gather(self, module: str) -> None:
        for weight in self.by_module[module]:
            if weight.name not in self.gathered:
                self.gathered[weight.name] = self.allocate(
                    max(weight.parts), "communication", "gathered weights", stream=1
                )

    def _release(self, module: str) -> None:
        self.free(*(self.gathered.pop(weight.name, None) for weight in self.by_module[module]))

    def _prefetch(self, index: int, step: int) -> None:
        budget = min(self.prefetch, self.options.max_live_parameters)
        while budget > 0 and 0 <= (index := index + step) < len(self.order):
            self._gather(self.order[index])
            budget -= sum(weight.count for weight in self.by_module[self.order[index]])

    def on_gradient(self, allocation: Allocation, weight: Weight) -> None:
        self.add_to_bucket(weight)
        self.free(allocation)

    def on_phase_end(self) -> None:
        if self.phase == "backward":
            self.free(*self.gathered.values())
            self.gathered, self.in_backward = {}, None
            self.reduce_bucket()

    def on_phase_start(self) -> None:
        if self.phase != "optimizer":
            return
        # A sub-group closes with the weight that fills it.
        largest = max(-(-weight.count // self.shards(weight)) for weight in self.trainable)
        count = 0 if self.offload else min(self.shard, self.options.sub_group_size + largest)
        flat = self.allocate(self.gradient_width * count, "temporary", "flat gradients")
        widened = self.allocate(4 * count, "gradients", "fp32 gradients") if self.gradient_width < 4 else flat
        self.free(None if widened is flat else flat)
        self.update(count)
        self.free(widened)
