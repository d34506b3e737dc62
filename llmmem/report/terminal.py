"""Printing to a terminal, where text from a config or a checkpoint must stay text."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 250  # nothing wraps, so that grep sees whole rows


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or recolour the terminal."""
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
    if sys.stdout.isatty():
        Console().print(Group(*report))
    else:
        print(as_text(report))
