"""A reader for each public face dataset, in the format that its authors distribute."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from pupilmark.arrays import Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.log import log
from pupilmark_dataset import labels
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.readers.base import PLACEHOLDER_POINTS, NoLabelsError, pair_with_images
from pupilmark_dataset.readers.delimited_text import Row, read_table_columns, read_whitespace_rows
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference
from pupilmark_dataset.readers.point_mappings import (
    BIOID_MAPPING,
    IBUG_MAPPING,
    LONDON_MAPPING,
    MTFL_MAPPING,
    MUCT_MAPPING,
    WFLW_MAPPING,
)

_300W_SUBSETS = {"afw", "helen", "lfpw", "ibug"}
WFLW_SUBSETS = ("pose", "expression", "illumination", "make-up", "occlusion", "blur")


def read_pts(path: Path, images: ImageIndex, schema: LandmarkSchema) -> Iterator[FaceAnnotation]:
    """Read 1-based points, with or without the header: ibug's 68, or else all those of `schema`, in its order."""
    points = _read_pts_points(path, 68, *([] if schema is DEFAULT_SCHEMA else [len(schema.names)]))
    if (is_placeholder := np.isin(points, PLACEHOLDER_POINTS)).any():
        if len(points) == 68 and is_placeholder[36:48].all():
            raise NoLabelsError(f"{path}: both eyes are at 0,0 or -1,-1, which means missing; label them")
        log.warning(f"{path}: read {is_placeholder.sum()} points at 0,0 or -1,-1 as missing")
    points = np.where(is_placeholder, labels.MISSING_POINT, points - (1 + 1j))
    # AFW and HELEN number the faces of one photograph as PHOTO_1, PHOTO_2.
    person = re.sub(r"^(\d+)_\d+$", r"\1", path.stem)
    if len(points) != 68:
        image, supervised = images.find_image_beside(path), np.isfinite(points)
        yield FaceAnnotation(image=image, person=person, points=points, supervised_mask=supervised, schema=schema)
        return
    directory = path.resolve().parent
    face = IBUG_MAPPING.create_annotation(
        images.find_image_beside(path), points, person, is_test=directory.name.lower() == "ibug"
    )
    yield replace(face, attributes=tuple({directory.name.lower(), directory.parent.name.lower()} & _300W_SUBSETS))


def read_bioid(path: Path, images: ImageIndex) -> Iterator[FaceAnnotation]:
    rows = [row for row in read_whitespace_rows(path) if not row.fields[0].startswith("#")]
    if len(rows) != 1:
        raise PupilmarkError(f"{path}: {len(rows)} rows of values; expected one, LX LY RX RY")
    # FGnet's 20-point file, if present, adds the eye corners, from which the gaze offset is measured.
    pts_paths = [file for stem in (path.stem, path.stem.lower()) if (file := path.with_name(f"{stem}.pts")).is_file()]
    corners = (
        _read_pts_points(pts_paths[0], 20)[9:13]
        if pts_paths and path.stem.lower().startswith("bioid_")
        else [labels.MISSING_POINT] * 4
    )
    points = np.r_[xy_to_points(rows[0].parse_numbers(4).reshape(2, 2)), corners]
    yield BIOID_MAPPING.create_annotation(images.find_image_beside(path), points, path.stem, is_test=True)


def read_london(path: Path, images: ImageIndex) -> Iterator[FaceAnnotation]:
    """Read a Psychomorph template: a count, 189 points, and line definitions, which are ignored."""
    rows = read_whitespace_rows(path)
    if not rows or rows[0].fields != ["189"]:
        raise PupilmarkError(f"{path}: does not start with the count 189; expected a template of the London set")
    points = _parse_point_rows(path, rows[1:190], 189)
    face = LONDON_MAPPING.create_annotation(images.find_image_beside(path), points, f"london {path.stem[:3]}")
    widths = tuple(float(np.ptp(outline.real)) for outline in (points[2:10], points[10:18]))
    yield replace(face, iris_widths=widths if min(widths) > 0 else ())


def read_muct(path: Path, images: ImageIndex) -> list[FaceAnnotation]:
    rows = read_table_columns(path, ["name", *(f"{axis}{number:02}" for number in range(76) for axis in "xy")])
    points = xy_to_points(np.array([row.parse_numbers(152, start=1) for row in rows]).reshape(-1, 76, 2))
    points[points == 0] = labels.MISSING_POINT
    references = [ImageReference(f"{row.fields[0]}.jpg") for row in rows]
    # iNNN... is a photograph of person NNN, and irNNN... its mirror image.
    return [
        MUCT_MAPPING.create_annotation(image, points[index], "muct " + re.sub(r"\D", "", rows[index].fields[0]))
        for index, image in pair_with_images(path, rows, references, images)
    ]


def read_mtfl(path: Path, images: ImageIndex) -> list[FaceAnnotation]:
    """Read rows of a path, five x and five y coordinates (1-based), and four attributes."""
    rows = read_whitespace_rows(path)
    values = [row.parse_numbers(14, start=max(len(row.fields) - 14, 1)) for row in rows]
    references = [ImageReference(" ".join(row.fields[:-14])) for row in rows]
    faces = []
    for index, image in pair_with_images(path, rows, references, images):
        points = xy_to_points(values[index][:10].reshape(2, 5).T) - (1 + 1j)
        face = MTFL_MAPPING.create_annotation(image, points, re.sub(r"_\d+$", "", image.stem))
        faces.append(replace(face, attributes=("glasses",)) if values[index][12] == 1 else face)
    return faces


def read_wflw(path: Path, images: ImageIndex) -> Iterator[FaceAnnotation]:
    """Read rows of 98 points, a box, six attributes and a path."""
    rows = read_whitespace_rows(path)
    values = [row.parse_numbers(206, allow_extra_fields=True) for row in rows]
    references = [ImageReference(" ".join(row.fields[206:])) for row in rows]
    for index, image in pair_with_images(path, rows, references, images):
        face = WFLW_MAPPING.create_annotation(image, xy_to_points(values[index][:196].reshape(98, 2)), image.stem)
        flags = zip(WFLW_SUBSETS, values[index][200:], strict=True)
        yield replace(face, attributes=tuple(name for name, flag in flags if flag))


def _read_pts_points(path: Path, *counts: int) -> Points:
    rows = [
        row
        for row in read_whitespace_rows(path)
        if not re.match(r"version|n_points|[{}]", row.fields[0], re.IGNORECASE)
    ]
    return _parse_point_rows(path, rows, *counts)


def _parse_point_rows(path: Path, rows: list[Row], *counts: int) -> Points:
    points = np.array([complex(*row.parse_numbers(2)) for row in rows])
    if len(points) not in counts:
        expected = " or ".join(map(str, sorted(set(counts))))
        raise PupilmarkError(f"{path}: {len(points)} points where {expected} were expected; repair or remove the file")
    return points
