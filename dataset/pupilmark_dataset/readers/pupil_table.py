"""Reads `pupils.csv`: pupil labels for the faces of a dataset that has none, such as 300W."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import SIDES
from pupilmark.log import log
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.readers.base import PLACEHOLDER_POINTS, pair_with_images
from pupilmark_dataset.readers.delimited_text import open_table, read_table_columns
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference

FILE_NAME = "pupils.csv"
COLUMNS = ["image", *(f"{side}_pupil_{axis}" for side in SIDES for axis in "xy")]
_MAX_PUPIL_OFFSET = 0.3  # in interpupillary distances


def is_pupil_table(path: Path) -> bool:
    """Check the header as well as the name, since `run` and `trace` may write other tables named pupils.csv."""
    if path.name.lower() != FILE_NAME:
        return False
    with open_table(path, COLUMNS[0].__eq__) as table:
        return table is not None


def add_pupils(faces: list[FaceAnnotation], path: Path, images: ImageIndex) -> None:
    """Add each row of `path` to the face of its image whose eyes are at those pupils. Modifies `faces` in place."""
    indices_by_image: dict[Path, list[int]] = defaultdict(list)
    for index, face in enumerate(faces):
        indices_by_image[face.image].append(index)
    rows = read_table_columns(path, COLUMNS)
    placeholder_count = 0
    for row_index, image in pair_with_images(path, rows, [ImageReference(row.fields[0]) for row in rows], images):
        row = rows[row_index]
        pupils = xy_to_points(row.parse_numbers(4, start=1).reshape(2, 2))
        if np.isin(pupils, PLACEHOLDER_POINTS).any():
            placeholder_count += 1
            continue
        for index in indices_by_image[image]:
            face = faces[index]
            if not (pupil_indices := face.schema.pupil_indices):
                break
            if np.abs(face.points[pupil_indices] - pupils).max() <= _MAX_PUPIL_OFFSET * abs(pupils[0] - pupils[1]):
                points, supervised = face.points.copy(), face.supervised_mask.copy()
                points[pupil_indices], supervised[pupil_indices] = pupils, True
                faces[index] = replace(face, points=points, supervised_mask=supervised)
                break
        else:
            raise row.create_error(
                f"no labeled face of {row.fields[0]} has eyes at these pupils; right is the subject's own right"
            )
    if placeholder_count:
        log.warning(f"{path}: skipped {placeholder_count} rows with a pupil at 0,0 or -1,-1, which means missing")
