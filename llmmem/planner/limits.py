"""The last value of a setting that fits. Extrapolation only chooses what to estimate next; estimates decide."""

from dataclasses import dataclass, field

from llmmem.errors import InputError
from llmmem.estimate import Estimate
from llmmem.planner.trials import Trials
from llmmem.verdict import SPARE

MOST_GPUS = 4096
_LARGEST = 2**24
_FASTEST_GROWTH = 4096
_PATIENCE = 4  # estimates that may pass before the bracket must have halved
# An engine that sizes its own pool says what that holds.
_STATED = {"micro_batch_size": "max_concurrency", "sequence_length": "max_context_tokens"}


@dataclass
class Limit:
    name: str
    step: int
    best: int | None = None
    beyond: int | None = None
    found: dict[int, Estimate] = field(default_factory=dict)
    wall: str | None = None
    """Why the search stopped, when it was not for memory."""


def largest(trials: Trials, name: str) -> Limit:
    first = trials.estimate({})
    step = first.settings.get("cp", 1) if name == "sequence_length" else 1
    start, most = (first.settings[name], _LARGEST) if name == "micro_batch_size" else _lengths(trials, first)
    limit = Limit(name, step, found={start: first})
    _Climb(trials, limit, most // step).run()
    if limit.best == most // step * step:
        limit.wall = f"The model is configured for no more than {most:,}." if most < _LARGEST else None
    return limit


def _lengths(trials: Trials, first: Estimate) -> tuple[int, int]:
    """Return the prompt's length in `first`, and the longest that the model takes."""
    if "total_sequence_length" in trials.fixed:
        raise InputError("--total_sequence_length fixes what is to be maximized. Give --new_tokens in its place.")
    settings = first.settings
    new = settings.get("new_tokens") or 0
    start = settings["sequence_length"] or (settings.get("total_sequence_length") or new) - new
    if not start or settings["input_size"]:
        raise InputError(f"{first.model} takes no --sequence_length here. Give --maximize micro_batch_size.")
    positions = trials.prepared({}).dimensions.get("max_positions")
    return start, max(start, positions - new) if positions else _LARGEST


class _Climb:
    """Narrows `low`, which fits, and `high`, which does not, until they meet. Both count steps."""

    def __init__(self, trials: Trials, limit: Limit, most: int) -> None:
        self._trials, self._limit = trials, limit
        self._low, self._high = 0, most + 1
        self._stride = 1
        self._widths: list[int] = []

    def run(self) -> None:
        limit = self._limit
        for value, estimate in limit.found.items():
            if estimate.failure:
                return
            self._note(value // limit.step, estimate)
        while self._high - self._low > 1:
            self._try(self._next())
        limit.best = self._low * limit.step or None
        limit.beyond = self._high * limit.step if self._high * limit.step in limit.found else None

    def _try(self, count: int) -> None:
        limit = self._limit
        try:
            estimate = limit.found[count * limit.step] = self._trials.estimate({limit.name: count * limit.step})
        except InputError as error:
            self._high, limit.wall = count, str(error)
            return
        self._note(count, estimate)

    def _note(self, count: int, estimate: Estimate) -> None:
        if estimate.verdict == "fits":
            self._low = count
        else:
            self._high, self._limit.wall = count, None

    def _next(self) -> int:
        low, high = self._low, self._high
        middle = min((low + high) // 2, max(8 * low, 1) if high > _LARGEST else high)
        self._widths.append(high - low)
        guess = _extrapolate(self._limit)
        is_slow = len(self._widths) > _PATIENCE and 2 * self._widths[-1] > self._widths[-1 - _PATIENCE]
        if guess is None or (is_slow and high * self._limit.step in self._limit.found):
            return middle
        count = min(int(guess // self._limit.step), _FASTEST_GROWTH * max(low, 1))
        if low < count < high:
            return count
        # The allocator's slack is no straight line, so walk on from the end that the guess fell behind.
        stride, self._stride = self._stride, self._stride * (2 if high - low < 64 else 4)
        return min(low + stride, middle) if count <= low else max(high - stride, middle)


def _extrapolate(limit: Limit) -> float | None:
    """Each phase's peak grows about linearly, and the first to fill the card sets the limit."""
    value, last = next(reversed(limit.found.items()))
    if (stated := last.details.get(_STATED[limit.name])) is not None:
        return float(stated - (last.settings["new_tokens"] or 0) * (limit.name == "sequence_length"))
    # Only a run that had room shows how much the allocator would take beyond its tensors.
    roomy = [item for item in limit.found.values() if item.verdict == "fits"]
    sample = roomy[-1] if roomy else last
    slack = sample.device_bytes - (sample.peak_allocated_bytes if roomy else sample.peak_reserved_bytes)
    room = (1 - SPARE) * (last.gpu_memory_bytes or 0) - slack
    peaks = last.phase_peaks or {"": last.peak_allocated_bytes}
    slopes = _slopes(limit, value, peaks)
    return min((value + (room - peaks[phase]) / slope for phase, slope in slopes.items() if slope > 0), default=None)


def _slopes(limit: Limit, value: int, peaks: dict[str, int]) -> dict[str, float]:
    others = [other for other in limit.found if other != value]
    if not others:
        last = limit.found[value]
        grows = max(sum(last.layers.values()), last.breakdown["activations"] + last.breakdown["kv_cache"])
        return dict.fromkeys(peaks, grows / value)
    # Rounding swamps the slope between close neighbours.
    other = min(others, key=lambda other: (abs(other - value) < value / 50, abs(other - value)))
    before = limit.found[other]
    return {
        phase: (peak - before.phase_peaks.get(phase, before.peak_allocated_bytes)) / (value - other)
        for phase, peak in peaks.items()
    }


def fewest_gpus(trials: Trials) -> Limit:
    if "dp" in trials.fixed:
        raise InputError("--dp fixes the number of GPUs, which is to be minimized. Leave it out.")
    settings = trials.estimate({}).settings
    cp = settings.get("cp", 1)
    replica = settings["tp"] * settings["pp"] * cp
    limit = Limit("num_gpus", replica * -(-settings.get("ep", 1) // cp))

    def fits(count: int) -> bool:
        estimate = trials.attempt({"num_gpus": count * limit.step})
        limit.found |= {count * limit.step: estimate} if estimate else {}
        return estimate is not None and estimate.verdict == "fits"

    low, high = 0, 1
    while not fits(high):
        if high * limit.step >= MOST_GPUS or _has_stalled(limit, high):
            return limit
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    limit.best, limit.beyond = high * limit.step, low * limit.step if low * limit.step in limit.found else None
    return limit


def _has_stalled(limit: Limit, count: int) -> bool:
    """The second GPU brings buffers of its own, so the first doubling says nothing."""
    now, before = (limit.found.get(number * limit.step) for number in (count, count // 2))
    if now is None or now.failure:
        return True
    return count > 2 and before is not None and now.peak_allocated_bytes >= before.peak_allocated_bytes
