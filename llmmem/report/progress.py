"""What a long search is doing, for someone who is watching."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmmem.report.terminal import printable

_ERASE_LINE = "\r\x1b[K"


@contextmanager
def progress() -> Iterator[Callable[[str], None] | None]:
    """One line on stderr, rewritten in place. There is no spinner: its thread would run during a trace."""
    if not sys.stderr.isatty():
        yield None
        return

    def say(text: str) -> None:
        width = shutil.get_terminal_size().columns - 1
        print(_ERASE_LINE + printable(text)[:width], end="", file=sys.stderr, flush=True)

    try:
        yield say
    finally:
        say("")
