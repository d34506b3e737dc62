"""Fitting a table into a narrow terminal, so that no figure is broken across lines or cut off."""

import re
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

BAR = "█"
_GAP = 2
_NARROWEST_WORDS = 18  # room for a shape such as [1, 2048, 128256]


def fitted(item: RenderableType, width: int) -> Iterator[RenderableType]:
    """A table that is too wide comes out as several, each of which repeats the columns that name a row."""
    if not isinstance(item, Table):
        yield item
    elif not item.show_header:
        yield _with_shorter_bars(item, width)
    elif _total([_full_width(column) for column in item.columns]) <= width:
        yield item
    else:
        for number, columns in enumerate(_groups(item.columns, width)):
            yield from [""] if number else []
            yield _table_of(item, columns, width)


def _texts(column: Column) -> list[str]:
    return [str(cell) for cell in column.cells]


def _total(widths: list[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _full_width(column: Column) -> int:
    return max(map(cell_len, [str(column.header), *_texts(column)]))


def _least_width(column: Column, width: int) -> int:
    """Headers and words wrap at their spaces. A name may be folded once it takes half of the line."""
    cells = max(map(cell_len, _texts(column)), default=0)
    if column.justify != "right":
        longest = max((cell_len(word) for text in _texts(column) for word in text.split()), default=0)
        cells = min(cells, max(_NARROWEST_WORDS, min(longest, width // 2)))
    return max(1, cells, *map(cell_len, str(column.header).split()))


def _groups(columns: list[Column], width: int) -> list[list[Column]]:
    keys = _keys(columns)
    groups = [list(keys)]
    for column in columns[len(keys) :]:
        needed = _total([_least_width(member, width) for member in (*groups[-1], column)])
        if len(groups[-1]) > len(keys) and needed > width:
            groups.append(list(keys))
        groups[-1].append(column)
    return groups


def _keys(columns: list[Column]) -> list[Column]:
    """Return the fewest leading columns of words that tell the rows apart, or else the first."""
    words = [column for column in columns[:-1] if column.justify != "right"]
    for count in range(1, len(words) + 1):
        rows = list(zip(*map(_texts, words[:count]), strict=True))
        if len(set(rows)) == len(rows):
            return words[:count]
    return columns[:1]


def _widths(columns: list[Column], width: int) -> list[int]:
    """Room to spare goes to the columns from the left. What is lacking comes from the widest column of words."""
    widths = [_least_width(column, width) for column in columns]
    for at, column in enumerate(columns):
        widths[at] = min(_full_width(column), widths[at] + max(0, width - _total(widths)))
    words = [at for at, column in enumerate(columns) if column.justify != "right"]
    while _total(widths) > width and any(widths[at] > 1 for at in words):
        widths[max(words, key=widths.__getitem__)] -= 1
    return widths


def _table_of(whole: Table, columns: list[Column], width: int) -> Table:
    part = Table(box=whole.box, show_edge=False, padding=(0, _GAP - 1, 0, 0), pad_edge=False)
    for column, size in zip(columns, _widths(columns, width), strict=True):
        part.add_column(column.header, justify=column.justify, overflow="fold", width=size)
    for row in zip(*(column.cells for column in columns), strict=True):
        part.add_row(*row)
    return part


def _with_shorter_bars(facts: Table, width: int) -> Table:
    """Shorten all the bars by one factor, so that each stays on its figure's line."""
    labels, values = facts.columns[0], _texts(facts.columns[-1])
    longest = max(values, key=lambda text: text.count(BAR), default="")
    length = longest.count(BAR)
    excess = _total([_full_width(labels), cell_len(longest)]) - width
    if not length or excess <= 0:
        return facts
    share = max(0, length - excess) / length
    shorter = Table.grid(labels.copy(), facts.columns[-1].copy(), padding=facts.padding)
    for label, value in zip(labels.cells, values, strict=True):
        shorter.add_row(label, Text(re.sub(f"{BAR}+", lambda bar: BAR * round(len(bar[0]) * share), value)))
    return shorter
