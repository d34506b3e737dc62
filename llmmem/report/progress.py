"""What a long search is doing, for someone who is watching."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from llmmem.report.terminal import printable

_ERASE_LINE = "\r\x1b[K"


@contextmanager
def progress() -> Iterator[Callable[[str], None] | None]:
    """One line on stderr, rewritten in place. There is no spinner: its thread would run during a trace."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return

    def say(text: str) -> None:
        print(_ERASE_LINE + printable(text)[: _columns() - 1], end="", file=sys.stderr, flush=True)

    try:
        yield say
    finally:
        say("")


def _columns() -> int:
    """A line that wraps cannot be erased. shutil asks only stdout, which may be a pipe."""
    with suppress(OSError, ValueError):
        if columns := os.get_terminal_size(sys.stderr.fileno()).columns:
            return columns
    return shutil.get_terminal_size().columns
