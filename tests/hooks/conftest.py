import pickle

import pytest
from accelerate.state import AcceleratorState, GradientState

from llmmem import gpus
from llmmem.guard import worker
from scripts import answer_here


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """accelerate's state is process-wide."""
    reset_accelerate()
    yield
    reset_accelerate()


@pytest.fixture
def in_process(monkeypatch):
    """Answers in this process, to save time, and gives the size of each pickled request."""
    sizes = []

    def ask(request):
        sizes.append(len(data := pickle.dumps(request)))
        return answer_here(data)

    monkeypatch.setattr(worker, "ask", ask)
    yield sizes
    gpus.set_local_gpu(None)
