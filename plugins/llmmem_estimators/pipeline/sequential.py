"""Inference over several GPUs, one after another: each allocation goes to the GPU whose layer made it."""

from dataclasses import replace

from llmmem import Allocation, Event, Free, Mark, Timeline
from llmmem_estimators.pipeline.placement import Placement


def inference_stages(timeline: Timeline, placement: Placement, noun: str) -> list[Timeline]:
    dealer = _Dealer(timeline, placement)
    for event in timeline.events:
        dealer.deal(event)
    weights = [
        [weight for weight in timeline.weights if stage in placement.of_weight(weight)]
        for stage in range(placement.count)
    ]
    return [Timeline(events, weights[stage], f"{noun} {stage}") for stage, events in enumerate(dealer.stages)]


class _Dealer:
    def __init__(self, timeline: Timeline, placement: Placement) -> None:
        self.stages: list[list[Event]] = [[] for _ in range(placement.count)]
        self._placement = placement
        self._weights = {weight.name: weight for weight in timeline.weights}
        self._current = 0
        self._homes: dict[Allocation, int] = {}
        self._shared_inputs: dict[Allocation, None] = {}
        self._copies: list[Allocation] = []

    def deal(self, event: Event) -> None:
        if isinstance(event, Free):
            self.stages[self._homes.pop(event.allocation)].append(event)
            self._shared_inputs.pop(event.allocation, None)
        elif isinstance(event, Mark):
            self._mark(event)
        elif event.category == "weights" and event.weight:
            for stage in self._placement.of_weight(self._weights[event.weight]):
                self.stages[stage].append(event)
        elif event.operator == "cuBLAS":
            for events in self.stages:
                events.append(event)
        else:
            self._allocate(event)

    def _allocate(self, allocation: Allocation) -> None:
        # By its module where that says, since a short cut in the trace leaves allocations with no marks around them.
        stage = self._placement.of_module(allocation.module)
        stage = self._homes[allocation] = self._current if stage is None else stage
        self.stages[stage].append(allocation)
        if (
            stage == 0
            and allocation.category == "activations"
            and not any(map(str.isdecimal, allocation.module.split(".")))
        ):
            self._shared_inputs[allocation] = None

    def _mark(self, mark: Mark) -> None:
        if mark.kind in ("step", "phase"):
            for events in self.stages:
                events.append(mark)
        elif mark == Mark("leave", ""):
            self._move_to(0)
        elif mark.kind == "enter" and (stage := self._placement.of_module(mark.name)) is not None:
            self._move_to(stage)

    def _move_to(self, stage: int) -> None:
        """A GPU gets its own copy of the hidden states, the mask and the positions while its layers run."""
        if stage != self._current:
            self.stages[self._current] += map(Free, self._copies)
            self._copies = [replace(item, operator="copy") for item in self._shared_inputs] if stage else []
            self.stages[stage] += self._copies
            self._current = stage
