"""Reads close-ups of one eye, labeled with a pupil mask or with ellipses."""

import math
import re
from bisect import bisect
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.imaging.conversion import to_gray
from pupilmark.imaging.image_io import read_image, read_image_shape
from pupilmark_dataset.labels import EyeAnnotation
from pupilmark_dataset.readers.base import pair_with_images
from pupilmark_dataset.readers.delimited_text import Row, read_table_columns
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference

MASK_SUFFIX = "_pupil"
_COLUMNS = ["image", *(f"{part}_{field}" for part in ("pupil", "iris") for field in ("x", "y", "rx", "ry", "deg"))]
# The color dataset has no person ids, but numbers each person's images consecutively. These are the first numbers,
# estimated from appearance.
_FIRST_IMAGE_NUMBERS = (8372, 8403, 8447, 8487, 8512, 8559, 8578, 8625, 8639, 8683, 8721, 8757, 8799, 8809, 8959, 8974)
_INFRARED_PERSON_IDS = {3, 4, 5, 7, 8, 13, 37, 40, 42, 43, 49, 50, 51, 52, 53, 54}
_INFRARED_SHAPE = (200, 200)


def read_mask(path: Path, images: ImageIndex) -> Iterator[EyeAnnotation]:
    """Read `NAME_pupil.png`, the mask of `NAME.jpg`, as the ellipse with the same second moments."""
    mask = to_gray(read_image(path))
    moments = cv2.moments((mask > mask.max() // 2).astype(np.uint8), binaryImage=True)
    if not 4 < (area := moments["m00"]) < mask.size / 2:
        raise PupilmarkError(
            f"{path}: {area:.0f} of {mask.size} pixels are set; expected a white pupil on a black background"
        )
    anisotropy = complex(moments["mu20"] - moments["mu02"], 2 * moments["mu11"]) / area
    # A pixel is a unit square, which adds 1/12 to each variance.
    total_variance = (moments["mu20"] + moments["mu02"]) / area + 2 / 12
    major, minor = (4 * math.sqrt((total_variance + sign * abs(anisotropy)) / 2) for sign in (1, -1))
    center = complex(moments["m10"], moments["m01"]) / area
    image = images.find_image_beside(path.with_stem(path.stem[: -len(MASK_SUFFIX)]))
    yield _create_annotation(image, Ellipse.from_axes(center, major, minor, float(np.angle(anisotropy)) / 2), None)


def read_ellipses(path: Path, images: ImageIndex) -> list[EyeAnnotation]:
    """Read a table in which each ellipse is a center, two radii, and the angle of the first radius in degrees."""

    def parse_row(row: Row) -> tuple[Ellipse, Ellipse]:
        values = row.parse_numbers(10, start=1).reshape(2, 5)
        if (values[:, 2:4] <= 0).any():
            raise row.create_error("a radius is not positive; repair or remove it")
        pupil, iris = (
            Ellipse.from_axes(complex(x, y), 2 * a, 2 * b, math.radians(degrees))
            for x, y, a, b, degrees in values.tolist()
        )
        return pupil, iris

    rows = read_table_columns(path, _COLUMNS)
    ellipses, references = [parse_row(row) for row in rows], [ImageReference(row.fields[0]) for row in rows]
    return [
        _create_annotation(image, *ellipses[index]) for index, image in pair_with_images(path, rows, references, images)
    ]


def _create_annotation(image: Path, pupil: Ellipse, iris: Ellipse | None) -> EyeAnnotation:
    """Assign the person and the split. The two public datasets have no split, so every fourth person is test data.

    Users' files may be named like the infrared dataset's, so its person ids, spelling and image size must all match.
    """
    person, is_test = image.stem, False
    if match := re.fullmatch(r"(\d+)_(?:left|right)_\d+", image.stem.lower()):
        person, number = f"eye {match[1]}", int(match[1])
        has_public_name = number in _INFRARED_PERSON_IDS and re.fullmatch(
            rf"{number}_(Left|Right)_\d+\.jpg", image.name
        )
        is_test = bool(has_public_name) and number % 4 == 0 and read_image_shape(image) == _INFRARED_SHAPE
    elif match := re.match(r"(\d{9})_ycrop_hres", image.stem.lower()):
        number = bisect(_FIRST_IMAGE_NUMBERS, int(match[1])) - 1
        person, is_test = f"colour eye {number}", number % 4 == 0
    return EyeAnnotation(image=image, person=person, is_test=is_test, pupil=pupil, iris=iris)
