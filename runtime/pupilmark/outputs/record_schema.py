"""The fields and CSV columns of a record, for the writers in `records` and the reader of `pupilmark trace`."""

from typing import Any, Generic, TypeVar

import msgspec

from pupilmark.geometry.pose import Box, Pose
from pupilmark.geometry.schema import SIDES, LandmarkSchema
from pupilmark.inference.settings import Settings
from pupilmark.results import EllipseOutline, Eye

FORMAT_VERSION = 1

EyeType = TypeVar("EyeType")
"""`Eye` for a writer. A reader may decode a subset of its keys."""


class FaceRecord(msgspec.Struct, Generic[EyeType], kw_only=True):
    id: int
    score: float | None = None
    box: list[float] | None = None
    """x, y, width and height."""
    pose: dict[str, float] | None = None
    landmarks: dict[str, Any] | None = None
    """By name: x, y and confidence. A reader needs only `id` and `eyes`."""
    eyes: dict[str, EyeType]


class FrameHeader(msgspec.Struct, omit_defaults=True):
    """The first fields of every record, and of every line of an eye-crop index."""

    version: int
    source: str
    frame: int
    time_s: float | None
    captured_at: float | None = None


class FrameRecord(FrameHeader, Generic[EyeType]):
    faces: list[FaceRecord[EyeType]] | None = None
    eye: EyeType | None = None
    """Set only for a close-up of one eye."""
    eyes: dict[str, EyeType] | None = None
    """Set only for a close-up of both eyes, by side."""
    frame_width: int | None = None
    frame_height: int | None = None
    settings: Settings | None = None
    """Like the frame size, absent from older records."""


FRAME_COLUMNS = FrameHeader.__struct_fields__
FACE_ID_COLUMN = "face_id"
EYE_SIDE_COLUMN = "eye_side"
SETTINGS_COLUMNS = [f"settings_{name}" for name in Settings.__struct_fields__]
PROVENANCE_COLUMNS = ["frame_width", "frame_height", *SETTINGS_COLUMNS]
STATE_KEYS = ("open", "openness")
ELLIPSE_KEYS = ("pupil", "iris")
MEASUREMENT_KEYS = [key for key in Eye.__annotations__ if key not in (*STATE_KEYS, *ELLIPSE_KEYS)]
OUTLINE_KEYS = list(EllipseOutline.__annotations__)


def get_eye_column(side: str | None, key: str) -> str:
    """Return the CSV column name for the `Eye` key `key`. `side` is None for a close-up."""
    return f"{side}_eye_{key}" if side else f"eye_{key}"


def list_eye_columns(side: str | None, has_measurements: bool) -> list[str]:
    measurements = [*MEASUREMENT_KEYS, *(f"{name}_{key}" for name in ELLIPSE_KEYS for key in OUTLINE_KEYS)]
    return [get_eye_column(side, key) for key in [*STATE_KEYS, *(measurements if has_measurements else [])]]


def list_face_columns(schema: LandmarkSchema, has_measurements: bool) -> list[str]:
    points = [f"{name}_{part}" for name in schema.names for part in ("x", "y", "confidence")]
    eyes = [column for side in SIDES for column in list_eye_columns(side, has_measurements)]
    head = [*(f"box_{name}" for name in Box._fields), *(f"pose_{name}" for name in Pose._fields)]
    return [FACE_ID_COLUMN, "score", *points, *(eyes if schema.eye_outline_indices else []), *head]
