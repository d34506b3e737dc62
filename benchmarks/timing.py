"""Timing whole commands side by side."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(sys.executable).parent


@dataclass
class Cost:
    seconds: float
    peak_bytes: int


def cost_of(command: list) -> Cost | None:
    """Return a command's wall time and peak resident memory, or None if it fails."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return (
        None
        if status
        else Cost(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    )


def side_by_side(commands: list[list], rounds: int) -> list[Cost | None]:
    """Take the commands in turn, so that a busy moment falls on all alike, and return each one's median."""
    runs = zip(*([cost_of(command) for command in commands] for _ in range(rounds)), strict=True)
    return [
        Cost(statistics.median(run.seconds for run in each), max(run.peak_bytes for run in each)) if all(each) else None
        for each in runs
    ]
