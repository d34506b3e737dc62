"""What the fuzz tests share: damaged copies of valid inputs, and the rule that a reader answers or refuses.

The examples are the same in every run. FUZZ_SCALE=50 tries fifty times as many.
"""

import copy
import os
import signal
from contextlib import contextmanager, suppress

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from llmmem import InputError

_HANG_SECONDS = 60  # of CPU time, so that a busy machine is no hang; a first example also imports torch
_ABSENT = object()

NUMBERS = [0, 1, 2, 3, 7, 8, 64, -1, 0.5, 2**31, 10**9, 2**64, 10**400, 1e300, float("inf"), float("nan")]
TEXTS = ["", " ", "auto", "none", "true", "8k", "1,000", "5e8", "²", "٣", "\0", "\ud800", "../..", "a" * 5000, "${a}"]
ODD_VALUES = st.sampled_from([None, True, False, *NUMBERS, *TEXTS, [], [1], ["a"], [[]], [{}], {}, {"a": 1}, _ABSENT])


def examples(count):
    return settings(
        max_examples=count * int(os.environ.get("FUZZ_SCALE", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def answers_or_refuses():
    """Any exception but `InputError` fails the test, and so does a hang."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("the reader hangs"))
    signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_SECONDS)
    try:
        with suppress(InputError):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@st.composite
def mutated(draw, document, keys=(), values=ODD_VALUES, most=3):
    """A document with a few values replaced or removed at any depth, or added under one of `keys`."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, most))):
        parent = draw(st.sampled_from(_containers(document)))
        places = list(range(len(parent))) if isinstance(parent, list) else list(parent)
        if isinstance(parent, dict) and keys and draw(st.booleans()):
            places = keys
        if not places:
            continue
        place, value = draw(st.sampled_from(places)), draw(values)
        if value is not _ABSENT:
            parent[place] = copy.deepcopy(value)
        elif isinstance(parent, list) or place in parent:
            del parent[place]
    return document


def _containers(value):
    if not isinstance(value, dict | list):
        return []
    children = value.values() if isinstance(value, dict) else value
    return [value, *(found for child in children for found in _containers(child))]


@st.composite
def spliced(draw, text, pieces):
    """Text or bytes with a few spans replaced by `pieces`."""
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(st.sampled_from(pieces)) + text[start + draw(st.sampled_from([0, 0, 1, 4, 999])) :]
    return text
