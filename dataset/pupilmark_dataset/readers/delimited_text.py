"""Parses users' text files into numbered rows of fields, for any supported encoding and separator."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import chardet
import numpy as np

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError, wrap_errors

MAX_LABEL_FILE_BYTES = 1_000_000_000
_MAX_LINES_ABOVE_HEADER = 1000
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_SAMPLE_BYTES = 100_000


@dataclass(frozen=True)
class Row:
    path: Path
    line_number: int
    fields: Sequence[str]
    unit: str = "line"

    @property
    def location(self) -> str:
        return f"{self.unit} {self.line_number}"

    def create_error(self, problem: str) -> PupilmarkError:
        return PupilmarkError(f"{self.path}, {self.location}: {problem}")

    def parse_numbers(self, count: int, start: int = 0, *, allow_extra_fields: bool = False) -> Array:
        """Parse `count` finite numbers from field `start` on. A comma inside a field is a decimal comma."""
        fields = self.fields[start : start + count if allow_extra_fields else None]
        if len(fields) != count:
            raise self.create_error(f"{len(fields)} values where {count} were expected; repair or remove it")
        return np.array([self.parse_number(field) for field in fields])

    def parse_number(self, field: str) -> float:
        try:
            value = float(field.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.create_error(f"{field[:40]!r} where a number was expected; repair or remove it")
        return value


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a user's UTF-8, UTF-16 or Windows-1252 file for reading line by line. Every line ends in "\\n"."""
    advice = "expected a file in UTF-8, UTF-16 or Windows-1252"
    with wrap_errors(path, "cannot be read as text", UnicodeError, advice=advice), path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())  # a pipe can be read only once
        # Only bytes outside ASCII distinguish the encodings, and the first may be anywhere in a large file.
        blocks = iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
        file.seek(0)
        with io.TextIOWrapper(
            file, chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        ) as text:
            yield text


def read_text(path: Path) -> str:
    """Read all of a user's text file, as `open_text` decodes it."""
    with open_text(path) as text:
        if path.stat().st_size > MAX_LABEL_FILE_BYTES:
            raise PupilmarkError(f"{path}: larger than {MAX_LABEL_FILE_BYTES // 10**9} GB; split the file")
        return text.read()


def read_whitespace_rows(path: Path) -> list[Row]:
    """Return the non-blank lines, split at whitespace."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [Row(path, number, line.split()) for number, line in lines if line.strip()]


def normalize_name(name: str) -> str:
    """Convert a name such as "Nose tip X" or "nose-tip.x" to "nose_tip_x"."""
    return re.sub(r"[\s._-]+", "_", name.strip(' "\n').lower())


@contextmanager
def open_table(path: Path, is_header_name: Callable[[str], bool]) -> Iterator[tuple[Row, Iterator[Row]] | None]:
    """Open a delimited table as its header, with normalized names, and a lazy iterator over its non-empty rows.

    The header is the first row with a name that `is_header_name` accepts, and it determines the separator.
    Yields None if there is no such row.
    """
    with open_text(path) as text, wrap_errors(path, "is not a valid table", csv.Error):
        for line_number, line in enumerate(islice(text, _MAX_LINES_ABOVE_HEADER), 1):
            for separator in ",;\t|":
                if separator in line and any(is_header_name(normalize_name(field)) for field in line.split(separator)):
                    rows = _parse_rows(path, chain([line], text), separator, line_number)
                    yield Row(path, line_number, [normalize_name(field) for field in next(rows).fields]), rows
                    return
        yield None


def _parse_rows(path: Path, lines: Iterable[str], separator: str, first_line_number: int) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    column_count = 0
    for fields in filter(None, map(_trim_fields, reader)):
        row = Row(path, first_line_number + reader.line_num - 1, fields)
        column_count = column_count or len(fields)
        if len(fields) > column_count:
            raise row.create_error(f"{len(fields)} values under {column_count} columns; repair or remove it")
        yield row


def read_table_with_header(path: Path, is_header_name: Callable[[str], bool]) -> tuple[Row, list[Row]] | None:
    """Read all of a table, as `open_table` parses it."""
    with open_table(path, is_header_name) as table:
        return table and (table[0], list(table[1]))


def read_table_columns(path: Path, columns: Sequence[str]) -> list[Row]:
    """Return each row's fields of `columns`, in that order. Raise PupilmarkError if one is missing or repeated."""
    table = read_table_with_header(path, lambda name: name == columns[0])
    if table is None:
        raise PupilmarkError(f"{path}: no header row with a column called {columns[0]!r}; restore the file's header")
    header, rows = table
    names = header.fields
    for column in columns:
        if names.count(column) != 1:
            raise header.create_error(f"{names.count(column)} columns called {column}; expected one")
    column_indices = [names.index(column) for column in columns]
    for row in rows:
        if len(row.fields) <= max(column_indices):
            raise row.create_error(f"{len(row.fields)} values under {len(names)} columns; repair or remove it")
    return [Row(row.path, row.line_number, [row.fields[index] for index in column_indices]) for row in rows]


def _trim_fields(fields: list[str]) -> list[str]:
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields
