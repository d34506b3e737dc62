"""A progress bar on a terminal's standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.advance(task, done)
