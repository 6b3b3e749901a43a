"""Reads `label.txt`: WIDER FACE's boxes with RetinaFace's five points."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pupilmark.geometry.points import xy_to_points
from pupilmark.log import log
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.readers.delimited_text import Row, read_whitespace_rows
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference
from pupilmark_dataset.readers.point_mappings import WIDER_MAPPING

MIN_BOX_WIDTH_PX = 34
"""A narrower face counts only as a box: one pixel of label noise is a tenth of its interpupillary distance."""
# RetinaFace's last field rates the face's sharpness. Below this, most faces are unrecognizable.
_MIN_QUALITY = 0.42
# The ratio is 1 in full profile. Above that, the left and right points are exchanged.
_MAX_FORESHORTENING_RATIO = 1.1
_BOX_FIELD_COUNT, _FACE_FIELD_COUNT = 4, 20


def read_wider(path: Path, images: ImageIndex) -> list[FaceAnnotation]:
    """Read `# IMAGE` lines, each followed by its faces: `x y width height`, five times `x y flag`, and a score.

    A `label.txt` that does not start like that belongs to another tool, and gives no faces.
    """
    rows = read_whitespace_rows(path)
    if not (rows and _is_image_row(rows[0]) and rows[0].fields[-1].lower().endswith(".jpg")):
        return []
    starts = [index for index, row in enumerate(rows) if _is_image_row(row)]
    found = images.find_images(path, [ImageReference(" ".join(rows[start].fields[1:])) for start in starts])
    faces = []
    for image, start, end in zip(found, starts, [*starts[1:], len(rows)], strict=True):
        if image:
            faces += _parse_faces(image, rows[start + 1 : end])
    if missing_count := found.count(None):
        log.warning(f"{path}: skipped {missing_count} of {len(starts)} listed images, which are missing")
    return faces


def _is_image_row(row: Row) -> bool:
    return row.fields[0] == "#"


def _parse_faces(image: Path, rows: list[Row]) -> list[FaceAnnotation]:
    values = [
        row.parse_numbers(_BOX_FIELD_COUNT if len(row.fields) == _BOX_FIELD_COUNT else _FACE_FIELD_COUNT)
        for row in rows
    ]
    boxes = np.array([face_values[:_BOX_FIELD_COUNT] for face_values in values]).reshape(-1, _BOX_FIELD_COUNT)
    faces = []
    for face_values in values:
        points = face_values[_BOX_FIELD_COUNT:-1].reshape(-1, 3)  # x, y and a flag that is -1 for no point
        if len(points) and points[:, 2].min() >= 0 and face_values[2] >= MIN_BOX_WIDTH_PX:
            face = WIDER_MAPPING.create_annotation(image, xy_to_points(points[:, :2]), person=image.stem)
            is_plausible = face.pupil_distance > 0 and face.foreshortening_ratio < _MAX_FORESHORTENING_RATIO
            if is_plausible and face_values[-1] >= _MIN_QUALITY:
                attributes = ("occlusion",) if points[:2, 2].any() else ()  # the flag 1 marks a hidden eye
                faces.append(replace(face, scene_boxes=boxes, attributes=attributes))
    return faces
