"""Printing to a terminal, where text from a config or a checkpoint must stay text."""

import io
import shutil
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType, detect_legacy_windows
from rich.table import Table
from rich.text import Text

from llmmem.report.narrow import BAR, fitted
from llmmem.sources.secrets import without_secrets

_PIPE_WIDTH = 250  # nothing wraps, so that grep sees whole rows
_ASCII_DRAWING = {BAR: "#", "─": "-"}


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or recolour the terminal. Hide tokens."""
    text = without_secrets(text)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Make a table with columns of words, then columns of figures."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in left:
        result.add_column(plain(header), overflow="fold")
    for header in right:
        result.add_column(plain(header), justify="right", overflow="fold")
    for row in rows:
        result.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    result = Table.grid(padding=(0, 2))
    result.add_column(no_wrap=True)
    result.add_column(overflow="fold")
    for label, value in rows:
        result.add_row(plain(label), plain(value))
    return result


def assumptions(sentences: Sequence[str]) -> list[RenderableType]:
    if not sentences:
        return []
    return ["", plain("Assumptions", "bold"), facts(("-", sentence) for sentence in sentences)]


def as_text(report: Sequence[RenderableType]) -> str:
    console = Console(file=io.StringIO(), width=_PIPE_WIDTH, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(Group(*report))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def show(report: Sequence[RenderableType]) -> None:
    print(_encodable(_for_terminal(report) if sys.stdout.isatty() else as_text(report)))


def _for_terminal(report: Sequence[RenderableType]) -> str:
    # rich is kept from the locale: the ASCII tables that it would draw are wider than those that were fitted.
    width, height = shutil.get_terminal_size()
    console = Console(file=io.StringIO(), width=width, height=height, force_terminal=not detect_legacy_windows())
    with console.capture() as captured:
        console.print(Group(*(part for item in report for part in fitted(item, console.width))))
    return captured.get().removesuffix("\n")


def _encodable(text: str) -> str:
    """Draw bars and rules in ASCII where the locale has no such characters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    for drawn, simple in _ASCII_DRAWING.items():
        if not drawn.encode(encoding, errors="ignore"):
            text = text.replace(drawn, simple)
    return text
