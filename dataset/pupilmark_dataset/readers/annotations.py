"""Validates users' annotations of any format, and converts them to `FaceAnnotation`."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import imagesize
import numpy as np

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.points import is_inside_image
from pupilmark.geometry.schema import SIDES, LandmarkSchema
from pupilmark.imaging.image_io import read_image_shape
from pupilmark.log import log
from pupilmark_dataset.labels import MISSING_POINT, FaceAnnotation
from pupilmark_dataset.readers import keypoint_validation
from pupilmark_dataset.readers.base import PLACEHOLDER_POINTS, NoLabelsError, pair_with_images
from pupilmark_dataset.readers.delimited_text import Row
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference
from pupilmark_dataset.schema_conversion import get_point_index, to_default_points
from pupilmark_dataset.splits import is_test_name

MIN_POINTS = 2
_BOUNDS_SAMPLE_SIZE = 5
_ROBOFLOW_COPY = re.compile(r"\.rf\.\w+$")


class RawAnnotation(NamedTuple):
    row: Row
    reference: ImageReference
    points: dict[str, complex]
    """Image pixels, keyed by the names of `get_keypoint_index`."""
    person: str = ""
    image_size: tuple[int, int] | None = None
    """The width and height that the label file states."""


@cache
def get_keypoint_index(schema: LandmarkSchema) -> dict[str, int]:
    """Map each name that a label file may use to a point of `schema`."""
    index = get_point_index(schema) | _get_eye_center_index(schema)
    return index | ({"nose": index["nose_tip"]} if "nose_tip" in index and "nose" not in index else {})


def _get_eye_center_index(schema: LandmarkSchema) -> dict[str, int]:
    """An eye center in a pupil's slot positions crops and trains the five-point models, but is never a pupil label."""
    pairs = zip((f"{side}_eye" for side in SIDES), schema.pupil_indices, strict=False)
    return {name: index for name, index in pairs if name not in schema.role_indices}


def check_keypoint_names(path: Path, names: Collection[str], schema: LandmarkSchema) -> None:
    keypoint_index = get_keypoint_index(schema)
    if not keypoint_index.keys() & names:
        raise PupilmarkError(f"{path}: none of its keypoints is a landmark; name them from {', '.join(keypoint_index)}")
    if unknown_names := set(names) - keypoint_index.keys():
        log.warning(f"{path}: skipped the keypoints {', '.join(sorted(unknown_names))}, which are not landmarks")


def build_faces(
    path: Path, annotations: Sequence[RawAnnotation], index: ImageIndex, schema: LandmarkSchema
) -> list[FaceAnnotation]:
    """Attach the annotations of the label file `path` to their images. Skipped ones are counted in a warning."""
    if not annotations:
        raise NoLabelsError(f"{path}: has no annotations; label some faces, and export it again")
    _delete_placeholders(path, annotations)
    rows, references = (
        [annotation.row for annotation in annotations],
        [annotation.reference for annotation in annotations],
    )
    pairs = [(annotations[row_index], image) for row_index, image in pair_with_images(path, rows, references, index)]
    _check_image_sizes(pairs)
    keypoint_index, eye_center_index = get_keypoint_index(schema), _get_eye_center_index(schema)
    pairs = _drop_sparse_faces(path, pairs, keypoint_index)

    points = np.full((len(pairs), len(schema.names)), MISSING_POINT)
    supervised = np.zeros(points.shape, bool)
    for row_index, (annotation, _) in enumerate(pairs):
        for name, point in annotation.points.items():
            landmark = keypoint_index[name]
            if not supervised[row_index, landmark]:  # a pupil takes precedence over the eye center
                points[row_index, landmark], supervised[row_index, landmark] = point, name not in eye_center_index
    spreads = np.nanmax(np.abs(points - np.nanmean(points, axis=1, keepdims=True)), axis=1)
    if spreads.min() < 1:
        row = pairs[int(np.argmax(spreads < 1))][0].row
        raise row.create_error("its points span under 2 pixels; expected pixels, not fractions of the image size")
    faces = [
        FaceAnnotation(
            image=image,
            # Roboflow's augmented copies of one image must stay on one side of the validation split.
            person=annotation.person or _ROBOFLOW_COPY.sub("", image.stem),
            is_test=is_test_name(annotation.reference.subset),
            points=points[row_index],
            supervised_mask=supervised[row_index],
            schema=schema,
        )
        for row_index, (annotation, image) in enumerate(pairs)
    ]
    _check_points_are_inside(path, faces)

    points = to_default_points(points, schema)  # only points that have a role have a known position
    checkable = points[np.isfinite(points).sum(axis=1) >= MIN_POINTS]
    if len(checkable) and keypoint_validation.is_mirrored(checkable).mean() > 0.5:
        raise PupilmarkError(
            f"{path}: most faces have left and right swapped; right is the subject's own, on the image's left"
        )
    if names := keypoint_validation.find_permuted_landmarks(points):
        raise PupilmarkError(
            f"{path}: the keypoints {', '.join(names)} are permuted, since each lies where another belongs; "
            "put the names in the order of the coordinates"
        )
    if permuted := keypoint_validation.find_permuted_faces(points):
        row_index, names = next(iter(permuted.items()))
        log.warning(
            f"{path}: skipped {len(permuted)} faces with permuted keypoints, "
            f"the first at {pairs[row_index][0].row.location}: {', '.join(names)}"
        )
    return [face for row_index, face in enumerate(faces) if row_index not in permuted]


def _delete_placeholders(path: Path, annotations: Sequence[RawAnnotation]) -> None:
    placeholders = [
        (annotation, name)
        for annotation in annotations
        for name in annotation.points
        if annotation.points[name] in PLACEHOLDER_POINTS
    ]
    if placeholders:
        first, name = placeholders[0]
        log.warning(
            f"{path}: read {len(placeholders)} points at 0,0 or -1,-1 as missing, "
            f"the first {name} at {first.row.location}"
        )
    for annotation, name in placeholders:
        del annotation.points[name]


def _drop_sparse_faces(
    path: Path, pairs: list[tuple[RawAnnotation, Path]], keypoint_index: dict[str, int]
) -> list[tuple[RawAnnotation, Path]]:
    is_kept = [len({keypoint_index[name] for name in annotation.points}) >= MIN_POINTS for annotation, _ in pairs]
    if not any(is_kept):
        raise NoLabelsError(f"{path}: none of its {len(pairs)} annotations has two points; label at least two per face")
    if not all(is_kept):
        image = pairs[is_kept.index(False)][1]
        log.warning(
            f"{path}: skipped {is_kept.count(False)} faces with fewer than two points, the first in {image.name}"
        )
    return [pair for pair, keep in zip(pairs, is_kept, strict=True) if keep]


def _check_image_sizes(pairs: Sequence[tuple[RawAnnotation, Path]]) -> None:
    rows_by_image_and_size = {
        (image, annotation.image_size): annotation.row for annotation, image in pairs if annotation.image_size
    }
    for (image, (stated_width, stated_height)), row in rows_by_image_and_size.items():
        if imagesize.get(image) == (stated_width, stated_height):  # faster than Pillow, which confirms a mismatch
            continue
        if (shape := _try_read_image_shape(image)) is None:
            continue
        height, width = shape
        if (stated_width, stated_height) != (width, height):
            is_rotated = (stated_width, stated_height) == (height, width)
            advice = "label the upright image" if is_rotated else "use the image that was labeled, or scale the labels"
            raise row.create_error(f"states {stated_width}x{stated_height}, but {image} is {width}x{height}; {advice}")


def _check_points_are_inside(path: Path, faces: Sequence[FaceAnnotation]) -> None:
    """Detect labels of resized images where no size is stated. A sample suffices, since all rows share the error."""
    sample = faces[:: -(-len(faces) // _BOUNDS_SAMPLE_SIZE)]
    outside = None
    for face in sample:
        if shape := _try_read_image_shape(face.image):
            if is_inside_image(face.points, shape).any():
                return
            outside = face, shape
    if outside is None:
        return
    face, shape = outside
    point = face.points[np.isfinite(face.points)][0]
    raise PupilmarkError(
        f"{path}: its points lie outside their images, such as {point.real:g},{point.imag:g} in {face.image}, "
        f"which is {shape[1]}x{shape[0]}; use the images that were labeled, or scale the labels"
    )


def _try_read_image_shape(image: Path) -> tuple[int, ...] | None:
    """Return None for an unreadable image, which is reported when its pixels are read."""
    try:
        return read_image_shape(image)
    except PupilmarkError:
        return None
