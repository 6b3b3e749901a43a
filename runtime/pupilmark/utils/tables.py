"""Result tables, for text output and HTML reports."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

Cell = str | int | float | None


class Table(msgspec.Struct):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """Each value is a `Cell`."""
    digits: int = 2

    def format_cells(self) -> list[list[str]]:
        return [[self._format_cell(cell) for cell in row] for row in self.rows]

    def format_lines(self) -> Iterator[str]:
        grid = [list(self.columns), *self.format_cells()]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        yield self.title
        for first_cell, *other_cells in grid:
            yield "  ".join([first_cell.ljust(widths[0]), *map(str.rjust, other_cells, widths[1:])]).rstrip()

    def _format_cell(self, cell: Cell) -> str:
        if isinstance(cell, float):
            return "-" if math.isnan(cell) else f"{cell:.{self.digits}f}"
        return "-" if cell is None else str(cell)


def format_tables(tables: Iterable[Table]) -> Iterator[str]:
    for index, table in enumerate(tables):
        if index:
            yield ""
        yield from table.format_lines()
