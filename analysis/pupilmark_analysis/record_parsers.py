"""Parse JSON Lines and CSV records into batches of samples: one row per frame and eye.

Batches bound the memory, since most of a record is landmarks, which are discarded.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.schema import SIDES
from pupilmark.log import log
from pupilmark.outputs.record_schema import (
    EYE_SIDE_COLUMN,
    FACE_ID_COLUMN,
    FORMAT_VERSION,
    FRAME_COLUMNS,
    PROVENANCE_COLUMNS,
    FrameHeader,
    get_eye_column,
)
from pupilmark_dataset.readers.delimited_text import Row, open_table, open_text

CLOSE_UP_KEY = "eye"
NOT_REQUESTED_REASON = "not_asked"
"""The `reason` of an eye that was recorded without --pupils."""
RECORDS_ADVICE = "pass the output of `pupilmark run`"
_BATCH_CHARACTERS = 6_000_000
_FACE_WIDTH_IN_PUPIL_DISTANCES = 2.2
_BOX_COLUMNS = ["box_x", "box_y", "box_width", "box_height"]
_PUPIL_COLUMNS = [f"{side}_pupil_{axis}" for side in SIDES for axis in "xy"]


class _Eye(msgspec.Struct, gc=False):
    open: bool | None
    reason: str | None = NOT_REQUESTED_REASON
    openness: float | None = None
    pupil_diameter_px: float | None = None
    pupil_diameter_mm: float | None = None
    iris_diameter_px: float | None = None
    confidence: float | None = None


class _Pupils(msgspec.Struct, gc=False):
    right_pupil: tuple[float, float, float] = (0, 0, 0)
    left_pupil: tuple[float, float, float] = (0, 0, 0)


class _Face(msgspec.Struct, gc=False):
    id: int
    eyes: dict[str, _Eye]
    box: tuple[float, float, float, float] | None = None
    landmarks: _Pupils | None = None


class _Record(FrameHeader):
    """The keys of `FrameRecord` that are analyzed. Skipping the others halves the decoding time."""

    faces: list[_Face] | None = None
    eye: _Eye | None = None
    eyes: dict[str, _Eye] | None = None


_EYE_SCHEMA: dict[str, Any] = {"open": pl.Boolean, "reason": pl.Categorical} | dict.fromkeys(
    _Eye.__struct_fields__[2:], pl.Float64
)
_FRAME_SCHEMA = {"source": pl.String, "frame": pl.Int64, "time_s": pl.Float64, "captured_at": pl.Float64}
SAMPLE_SCHEMA = (
    _FRAME_SCHEMA
    | {"face_id": pl.Int32, "face_x": pl.Float32, "face_y": pl.Float32, "face_width": pl.Float32, "eye": pl.Categorical}
    | _EYE_SCHEMA
)
"""`eye` is null in the row of a frame that has none. The face's center and width are in pixels."""


def _create_version_error(version: float, row: Row) -> PupilmarkError:
    return row.create_error(f"format version {version:g}, but this pupilmark reads {FORMAT_VERSION}; upgrade it")


def _locate_box(x: Any, y: Any, width: Any, height: Any) -> tuple[Any, Any, Any]:
    """Return a face's center and width, from numbers or from column expressions."""
    return x + width / 2, y + height / 2, width


def _locate_pupils(x1: Any, y1: Any, x2: Any, y2: Any) -> tuple[Any, Any, Any]:
    """Like `_locate_box`, for the records of pupilmark 0.1.0, which have no box."""
    return (x1 + x2) / 2, (y1 + y2) / 2, _FACE_WIDTH_IN_PUPIL_DISTANCES * ((x1 - x2) ** 2 + (y1 - y2) ** 2) ** 0.5


def parse_json_records(path: Path, provenance_by_source: dict[str, dict[str, Any]]) -> Iterator[pl.DataFrame]:
    """Yield batches of `SAMPLE_SCHEMA`, and add each source's first settings to `provenance_by_source`."""
    decoder, line_number = msgspec.json.Decoder(_Record), 0
    with open_text(path) as text:
        while lines := text.readlines(_BATCH_CHARACTERS):
            rows: list[tuple[Any, ...]] = []
            for line in lines:
                line_number += 1
                if line.isspace():
                    continue
                try:
                    record = decoder.decode(line)
                except msgspec.DecodeError as error:
                    if line_number > 1 and not line.endswith("\n"):
                        log.warning(f"{path}: skipped the last line ({line_number}), which is truncated")
                        break
                    raise Row(path, line_number, []).create_error(f"not a record ({error}); {RECORDS_ADVICE}") from None
                if record.version != FORMAT_VERSION:
                    raise _create_version_error(record.version, Row(path, line_number, []))
                if record.source not in provenance_by_source:
                    provenance_by_source[record.source] = _get_json_provenance(msgspec.json.decode(line))
                rows += _list_samples(record)
            if rows:
                yield pl.DataFrame(list(zip(*rows, strict=True)), SAMPLE_SCHEMA, orient="col")


def _get_json_provenance(record: dict[str, Any]) -> dict[str, Any]:
    frame_size = {key: record[key] for key in PROVENANCE_COLUMNS if key in record}
    settings = record.get("settings")
    return frame_size | (settings if isinstance(settings, dict) else {})


def _list_samples(record: _Record) -> list[tuple[Any, ...]]:
    header = record.source, record.frame, record.time_s, record.captured_at
    close_ups = {CLOSE_UP_KEY: record.eye} if record.eye else record.eyes or {}
    rows = [(*header, None, None, None, None, side, *msgspec.structs.astuple(eye)) for side, eye in close_ups.items()]
    for face in record.faces or ():
        pupils = face.landmarks or _Pupils()
        location = (
            _locate_box(*face.box) if face.box else _locate_pupils(*pupils.right_pupil[:2], *pupils.left_pupil[:2])
        )
        rows += [(*header, face.id, *location, side, *msgspec.structs.astuple(eye)) for side, eye in face.eyes.items()]
    return rows or [(*header, *[None] * (len(SAMPLE_SCHEMA) - len(header)))]


def parse_csv_records(path: Path, provenance_by_source: dict[str, dict[str, Any]]) -> Iterator[pl.DataFrame]:
    """Like `parse_json_records`. The file may have been saved by a spreadsheet."""
    with open_table(path, lambda name: name == "time_s") as table:
        if table is None or not {"version", "source", "frame"} <= set(table[0].fields):
            raise PupilmarkError(f"{path}: no header with version, source, frame and time_s; {RECORDS_ADVICE}")
    header = table[0]
    sides = [side for side in (None, *SIDES) if get_eye_column(side, "open") in header.fields]
    if not sides:
        raise header.create_error(f"no column eye_open or right_eye_open; {RECORDS_ADVICE}")
    eye_columns = [get_eye_column(side, key) for side in sides for key in _EYE_SCHEMA]
    location_columns = _BOX_COLUMNS if _BOX_COLUMNS[0] in header.fields else _PUPIL_COLUMNS
    columns = [*FRAME_COLUMNS, FACE_ID_COLUMN, EYE_SIDE_COLUMN, *location_columns, *eye_columns]
    text_columns = ["source", EYE_SIDE_COLUMN, *(get_eye_column(side, "reason") for side in sides)]
    for cells in _read_csv_batches(header, [*columns, *PROVENANCE_COLUMNS]):
        cells = _parse_numbers(path, cells, [name for name in columns if name not in text_columns])
        cells = cells.with_columns(pl.col(text_columns).str.strip_chars().replace("", None))
        cells = cells.with_columns(pl.col("source").fill_null(""), pl.col("frame").fill_null(0))
        other_versions = cells.filter(pl.col("version").ne_missing(FORMAT_VERSION))
        for line_number, version in other_versions.select("line", "version").head(1).rows():
            raise _create_version_error(version or 0, Row(path, line_number, []))
        for row in cells.filter(pl.col("source").is_first_distinct()).iter_rows(named=True):
            provenance_by_source.setdefault(row["source"], _get_csv_provenance(row))
        samples = [_select_samples(cells, side, location_columns, header) for side in sides]
        has_eye_or_is_first = pl.col("eye").is_not_null() | pl.col("line").is_first_distinct()
        yield pl.concat(samples).sort("line", maintain_order=True).filter(has_eye_or_is_first).drop("line")


def _read_csv_batches(header: Row, columns: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the non-empty rows below `header` as text, with their `line` numbers. A missing column is null."""
    with (
        open_text(header.path) as text,
        wrap_errors(header.path, "is not a valid table", pl.exceptions.PolarsError, advice=RECORDS_ADVICE),
    ):
        header_line = next(islice(text, header.line_number - 1, None))
        separator = max(",;\t|", key=header_line.count)
        indices = sorted(header.fields.index(name) for name in columns if name in header.fields)
        line_number = header.line_number + 1
        while lines := text.readlines(_BATCH_CHARACTERS):
            if not lines[-1].endswith("\n") and lines[-1].count(separator) < len(header.fields) - 1:
                log.warning(
                    f"{header.path}: skipped the last line ({line_number + len(lines) - 1}), which is truncated"
                )
                lines.pop()
            content = "".join([header_line, *lines]).encode()
            cells = pl.read_csv(content, columns=indices, separator=separator, infer_schema=False, null_values="")
            cells.columns = [header.fields[index] for index in indices]
            is_blank = pl.col("version", "source", "frame", "time_s").str.strip_chars().fill_null("") == ""
            missing = [pl.lit(None, pl.String).alias(name) for name in columns if name not in header.fields]
            yield cells.with_row_index("line", line_number).filter(~pl.all_horizontal(is_blank)).with_columns(missing)
            line_number += len(lines)


def _parse_numbers(path: Path, cells: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Convert `columns` to finite numbers. A comma inside a cell is a decimal comma."""
    parsed = cells.with_columns(pl.col(columns).cast(pl.Float64, strict=False))
    finite_counts, text_counts = parsed.select(pl.col(columns).is_finite().sum()).row(0), cells[columns].count().row(0)
    for name, finite_count, text_count in zip(columns, finite_counts, text_counts, strict=True):
        if finite_count == text_count:  # as `run` wrote it
            continue
        texts = cells[name].str.strip_chars().replace("", None)
        numbers = texts.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        for index in (texts.is_not_null() & ~numbers.is_finite().fill_null(False)).arg_true().head(1):
            problem = f"{texts[index][:40]!r} where a number was expected for {name}; repair or remove it"
            raise Row(path, cells["line"][index], []).create_error(problem)
        parsed = parsed.with_columns(numbers)
    return parsed


def _get_csv_provenance(row: dict[str, Any]) -> dict[str, Any]:
    provenance = {name.removeprefix("settings_"): row[name] for name in PROVENANCE_COLUMNS if row[name] is not None}
    for name, text in provenance.items():
        with suppress(msgspec.DecodeError):
            provenance[name] = msgspec.json.decode(text)
    return provenance


def _select_samples(cells: pl.DataFrame, side: str | None, location_columns: list[str], header: Row) -> pl.DataFrame:
    """Return the `line` and the `SAMPLE_SCHEMA` columns of the eye `side`, which is None for a close-up."""
    eye = {key: pl.col(get_eye_column(side, key)) for key in _EYE_SCHEMA}
    has_reason = get_eye_column(side, "reason") in header.fields
    eye["reason"] = eye["reason"].str.to_lowercase() if has_reason else pl.lit(NOT_REQUESTED_REASON)
    if side:
        eye["eye"] = pl.when(pl.col(FACE_ID_COLUMN).is_not_null()).then(pl.lit(side))
    else:
        eye["eye"] = pl.col(EYE_SIDE_COLUMN).str.to_lowercase().fill_null(CLOSE_UP_KEY)
    x, y, width = (_locate_box if location_columns == _BOX_COLUMNS else _locate_pupils)(*map(pl.col, location_columns))
    samples = cells.select("line", *_FRAME_SCHEMA, FACE_ID_COLUMN, face_x=x, face_y=y, face_width=width, **eye)
    return samples.select("line", *(pl.col(name).cast(dtype, strict=False) for name, dtype in SAMPLE_SCHEMA.items()))
