"""Builds the record of an image or frame, and encodes it as JSON Lines or CSV."""

import csv
import io
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from pupilmark.geometry.pose import Pose
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.inference.settings import Settings
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.outputs.record_schema import (
    ELLIPSE_KEYS,
    EYE_SIDE_COLUMN,
    FORMAT_VERSION,
    FRAME_COLUMNS,
    MEASUREMENT_KEYS,
    OUTLINE_KEYS,
    PROVENANCE_COLUMNS,
    SETTINGS_COLUMNS,
    FaceRecord,
    FrameHeader,
    FrameRecord,
    list_eye_columns,
    list_face_columns,
)
from pupilmark.results import Eye, Face

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def create_record(result: FrameResult) -> FrameRecord[Eye]:
    """Return the complete record of `result`. Every output format encodes this record."""
    faces = [_create_face_record(face) for face in result.faces]
    return FrameRecord(*_get_header_values(result), faces, result.eye, result.eyes, *result.frame_size, result.settings)


def create_frame_header(result: FrameResult) -> FrameHeader:
    return FrameHeader(*_get_header_values(result))


def _get_header_values(result: FrameResult) -> tuple[int, str, int, float | None, float | None]:
    time_s, captured_at = result.time_s, result.captured_at
    return (
        FORMAT_VERSION,
        result.source,
        result.frame_index,
        time_s and round(time_s, 6),
        captured_at and round(captured_at, 6),
    )


def _create_face_record(face: Face) -> FaceRecord[Eye]:
    rows = np.concatenate([face.points, face.confidence[:, None]], axis=1).round(3).tolist()
    pose = face.pose
    # round(value, 2) formats a decimal string, and takes several times as long.
    return FaceRecord(
        id=face.id,
        score=round(face.score, 3),
        box=[round(value * 100) / 100 for value in face.box],
        pose=pose and {name: round(angle * 100) / 100 for name, angle in zip(Pose._fields, pose, strict=True)},
        landmarks=dict(zip(face.names, rows, strict=True)),
        eyes=face.eyes,
    )


def encode_json_line(fields: FrameHeader | dict[str, Any]) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


class CsvEncoder:
    """A row for each face or, with `eye`, for each eye. A frame without a face gives a row with empty face columns."""

    def __init__(self, schema: LandmarkSchema = DEFAULT_SCHEMA, pupils: bool = False, eye: bool = False) -> None:
        columns = [*list_eye_columns(None, True), EYE_SIDE_COLUMN] if eye else list_face_columns(schema, pupils)
        self._empty_row = [None] * len(columns)
        self.header = encode_csv_lines([[*FRAME_COLUMNS, *columns, *PROVENANCE_COLUMNS]])

    def encode(self, result: FrameResult) -> bytes:
        record = create_record(result)
        record.source = escape_formula(record.source)
        if record.eye:
            rows = [[*_get_eye_cells(record.eye), None]]
        elif record.eyes:
            rows = [[*_get_eye_cells(eye), side] for side, eye in record.eyes.items()]
        else:
            rows = [_get_face_cells(face) for face in record.faces or ()] or [self._empty_row]
        header_cells = [getattr(record, column) for column in FRAME_COLUMNS]
        provenance_cells = [record.frame_width, record.frame_height, *_get_settings_cells(record.settings)]
        return encode_csv_lines(header_cells + row + provenance_cells for row in rows)


def escape_formula(file_name: str) -> str:
    """Prefix `file_name` with "./" if a spreadsheet would evaluate it as a formula."""
    return f"./{file_name}" if file_name.lstrip(" ").startswith(_FORMULA_PREFIXES) else file_name


def _get_face_cells(face: FaceRecord[Eye]) -> list[Any]:
    assert face.landmarks and face.box
    cells: list[Any] = [face.id, face.score]
    for row in face.landmarks.values():
        cells += row
    for eye in face.eyes.values():
        cells += _get_eye_cells(eye)
    return [*cells, *face.box, *(face.pose.values() if face.pose else [None] * len(Pose._fields))]


def _get_eye_cells(eye: Any) -> list[Any]:
    state = [None if eye["open"] is None else int(eye["open"]), eye["openness"]]
    if "reason" not in eye:
        return state
    outlines = [eye[name] and eye[name][key] for name in ELLIPSE_KEYS for key in OUTLINE_KEYS]
    return [*state, *map(eye.get, MEASUREMENT_KEYS), *outlines]


@lru_cache(maxsize=16)
def _get_settings_cells(settings: Settings | None) -> list[Any]:
    if settings is None:
        return [None] * len(SETTINGS_COLUMNS)
    # The brackets keep a box with a negative x from being parsed as a formula.
    values = msgspec.structs.asdict(settings) | {
        "model": escape_formula(settings.model),
        "box": settings.box and str(list(settings.box)),
    }
    return [int(value) if isinstance(value, bool) else value for value in values.values()]


def encode_csv_lines(rows: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    # Text is always quoted, so a spreadsheet that splits at semicolons cannot parse part of a name as a formula.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode()
