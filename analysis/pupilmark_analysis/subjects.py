"""Join the face tracks of a recording into subjects. The tracker gives a new id to a face that returns."""

import math
from typing import NamedTuple

import polars as pl

# How far a face may be from where it was last seen, in face widths: at once, and per second of absence.
_MAX_JUMP, _MAX_SPEED = 1.0, 2.0


class _Track(NamedTuple):
    face_id: int
    first_s: float
    first_x: float | None
    first_y: float | None
    last_s: float
    last_x: float | None
    last_y: float | None
    width: float | None


def assign_subjects(eyes: pl.DataFrame, times: pl.Series) -> dict[int, int]:
    """Map each `face_id` of `Recording.eyes` to the first id of its subject. `times` are the frames' times.

    A track continues the nearest subject who is absent for all of it, and who could have moved there in the time.
    """
    columns = [pl.col(name) for name in ("time_s", "face_x", "face_y")]
    tracks = (
        eyes.select("face_id", "face_x", "face_y", "face_width", time_s=times.gather(eyes["frame_index"]))
        .drop_nulls("face_id")
        .group_by("face_id", maintain_order=True)
        .agg(
            *(column.first().name.prefix("first_") for column in columns),
            *(column.last().name.prefix("last_") for column in columns),
            pl.col("face_width").median(),
        )
    )
    latest_tracks: dict[int, _Track] = {}
    subject_by_face_id = {}
    for track in map(_Track._make, tracks.rows()):
        distances = {subject: _compute_distance(latest, track) for subject, latest in latest_tracks.items()}
        candidates = [subject for subject, distance in distances.items() if distance < math.inf]
        subject = min(candidates, key=distances.__getitem__, default=track.face_id)
        latest_tracks[subject], subject_by_face_id[track.face_id] = track, subject
    return subject_by_face_id


def _compute_distance(earlier: _Track, later: _Track) -> float:
    """Return the distance between the tracks in face widths; infinite if `later` cannot continue `earlier`."""
    absence_s = later.first_s - earlier.last_s
    offset_px = math.hypot((later.first_x or 0) - (earlier.last_x or 0), (later.first_y or 0) - (earlier.last_y or 0))
    distance = offset_px / (earlier.width or math.inf)
    return distance if absence_s > 0 and distance <= _MAX_JUMP + _MAX_SPEED * absence_s else math.inf
