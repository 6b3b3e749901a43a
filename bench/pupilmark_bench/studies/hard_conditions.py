"""Accuracy on small, rolled, dark and truncated faces, and the false-positive rate (`make bench-hard`)."""

import cmath
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Pixels
from pupilmark.cli.options import PATH_TYPE
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import is_inside_image
from pupilmark.geometry.schema import LANDMARK_INDEX
from pupilmark.imaging.conversion import to_gray
from pupilmark.imaging.file_types import list_image_files
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.evaluation.accuracy import SCORE_COLUMNS, LandmarkScores, create_detect_function
from pupilmark_dataset import metrics
from pupilmark_dataset.five_points import compute_face_box
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_faces, select_test_labels

LabeledImage = tuple[Pixels, FaceAnnotation]
Condition = Callable[[Pixels, FaceAnnotation, Generator], LabeledImage]

_SMALL_FACE_PX, _FULL_HD = 40, (1080, 1920)
_DIM_GAIN, _DIM_NOISE = 0.12, 2


def _shrink_face(image: Pixels, face: FaceAnnotation, rng: Generator) -> LabeledImage:
    scale = _SMALL_FACE_PX / abs(compute_face_box(face, margin=0).side)
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)[: _FULL_HD[0], : _FULL_HD[1]]
    top, left = rng.integers(np.subtract(_FULL_HD, downscaled.shape) + 1).tolist()
    frame = np.full(_FULL_HD, 128, np.uint8)
    frame[top : top + downscaled.shape[0], left : left + downscaled.shape[1]] = downscaled
    return frame, face.rescale(-complex(left, top) / scale, scale)


def _roll_face(
    min_degrees: float, max_degrees: float, image: Pixels, face: FaceAnnotation, rng: Generator
) -> LabeledImage:
    size, roll = (
        round(3 * abs(face.crop.side)),
        rng.choice([-1, 1]) * math.radians(rng.uniform(min_degrees, max_degrees)),
    )
    crop = Crop(face.crop.center, cmath.rect(size, cmath.phase(face.crop.side) + roll))
    return crop.extract(image, size), replace(face, points=crop.from_image(face.points, size))


def dim_image(image: Pixels, gain: float, rng: Generator) -> Pixels:
    return (image * gain + rng.normal(0, _DIM_NOISE, image.shape)).round().clip(0, 255).astype(np.uint8)


def _truncate_face(image: Pixels, face: FaceAnnotation, rng: Generator) -> LabeledImage:
    """Crop `image` at the left pupil. Only the landmarks that remain inside are scored."""
    truncated = image[:, : round(face.points[LANDMARK_INDEX["left_pupil"]].real)]
    return truncated, replace(
        face, supervised_mask=face.supervised_mask & is_inside_image(face.points, truncated.shape)
    )


CONDITIONS: dict[str, Condition] = {
    f"{_SMALL_FACE_PX} pixels wide, in a 1080p frame": _shrink_face,
    "rolled by 45 degrees": partial(_roll_face, 45, 45),
    f"{_DIM_GAIN:.0%} of the light, with noise": lambda image, face, rng: (dim_image(image, _DIM_GAIN, rng), face),
    "cut by the edge, through an eye": _truncate_face,
}
LARGE_ROLLS: dict[str, Condition] = {
    f"rolled by {low} to {high} degrees": partial(_roll_face, low, high)
    for low, high in ((60, 180), (60, 120), (120, 180))
}


def score_condition(name: str, faces: list[FaceAnnotation], model: str | None = None) -> LandmarkScores:
    """Score `model` on `faces` under the condition `name`, a key of `CONDITIONS` or `LARGE_ROLLS`."""
    detect, rng, errors = create_detect_function(Landmarker(model, "cpu", max_faces=10)), np.random.default_rng(0), []
    for face in faces:
        pixels, label = (CONDITIONS | LARGE_ROLLS)[name](to_gray(read_image(face.image)), face, rng)
        errors.append(metrics.compute_landmark_errors(label, metrics.find_nearest_face(label, detect(pixels))))
    return LandmarkScores.from_errors(np.array(errors))


@click.command()
@click.argument("labeled", type=PATH_TYPE)
@click.argument("faceless", type=PATH_TYPE)
@click.option("--model", metavar="DIR|NAME", help="A model directory, or a shipped model's name.  [default: default]")
def main(labeled: Path, faceless: Path, model: str | None) -> None:
    """Score a model under each condition. LABELED is a directory of test faces; FACELESS has images without faces."""
    faces = select_test_labels(read_faces(labeled))
    rows: list[list[Cell]] = [[name, *score_condition(name, faces, model).row] for name in CONDITIONS | LARGE_ROLLS]
    click.echo(
        "\n".join(Table("Errors in % of the interpupillary distance", ["", *SCORE_COLUMNS], rows).format_lines())
    )
    landmarker = Landmarker(model, "cpu")
    has_detection = [bool(landmarker.detect(read_image(path))) for path in list_image_files(faceless)]
    click.echo(f"\n{sum(has_detection)} of {len(has_detection)} images without a face had a false detection")


if __name__ == "__main__":
    main()
