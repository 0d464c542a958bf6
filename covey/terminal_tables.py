"""Builds terminal tables. Long ones are only padded, as rich takes about 1 ms per row to fit the terminal's width."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

TableCell = str | tuple[str, str]
"""A cell is plain text, or a pair of text and style."""

MAX_AUTO_FIT_ROW_COUNT = 100


def build_table(columns: Sequence[Column], rows: Sequence[Sequence[TableCell]]) -> RenderableType:
    styled_rows = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    if len(rows) > MAX_AUTO_FIT_ROW_COUNT:
        return Segments(
            list(_render_padded_rows(columns, [[(str(column.header), "bold") for column in columns], *styled_rows]))
        )
    table = Table(*columns, box=None, pad_edge=False)
    for row in styled_rows:
        table.add_row(*(Text(*cell) for cell in row))
    return table


def _render_padded_rows(columns: Sequence[Column], rows: list[list[tuple[str, str]]]) -> Iterator[Segment]:
    widths = [max(cell_len(text) for text, _ in cells) for cells in zip(*rows, strict=True)]
    for row in rows:
        for column, width, (text, style) in zip(columns, widths, row, strict=True):
            gap = " " * (width - cell_len(text))
            is_last = column is columns[-1]
            left_aligned = text if is_last else text + gap
            padded = gap + text if column.justify == "right" else left_aligned
            yield Segment(padded + ("\n" if is_last else "  "), Style.parse(style) if style else None)
