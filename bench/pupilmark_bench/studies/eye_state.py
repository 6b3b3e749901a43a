"""How often an eye's state is open, closed or null, with and without occluders."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Pixels, Points
from pupilmark.cli.options import PATH_TYPE
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, PUPIL_INDICES
from pupilmark.imaging.conversion import to_gray
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.studies.hard_conditions import dim_image
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_faces, select_test_labels
from pupilmark_dataset.synthesis import eye_occluders
from pupilmark_dataset.synthesis.eye_warps import close_eyelid

Condition = Callable[[Pixels, Points, Generator], Pixels]
"""Returns a variant of a gray face image, given the (17,) landmarks of the original."""

_REGION_SIDES, _REGION_SIZE = 1.6, 192
_BOX = (36, 36, 120, 120)  # the label's crop in the region
_DIM_GAIN = 0.15
_STATES = {"open": True, "closed": False, "null": None}


def _get_eye_centers(points: Points) -> Points:
    return points[EYE_OUTLINE_INDICES].mean(axis=1)


def _close_eyes(image: Pixels, points: Points, rng: Generator) -> Pixels:
    image, points = image.copy(), points.copy()
    for side in range(2):
        close_eyelid(image, points, side, 1.0)
    return image


def _paint_lenses(image: Pixels, points: Points, rng: Generator) -> Pixels:
    """Paint plain ellipses of any gray level, which share no code with the lenses that the classifier is trained on."""
    image, eyes = image.copy(), _get_eye_centers(points)
    axis, level = eyes[1] - eyes[0], int(255 * rng.random() ** 2)
    size = abs(axis) * rng.uniform(0.6, 0.9), abs(axis) * rng.uniform(0.4, 0.7)
    for eye in eyes:
        cv2.ellipse(image, ((eye.real, eye.imag), size, float(np.angle(axis, deg=True))), (level,), -1, cv2.LINE_AA)
    return image


def _paint_glasses(image: Pixels, points: Points, rng: Generator, opaque: bool) -> Pixels:
    return eye_occluders.paint_glasses(image, _get_eye_centers(points), rng, np.rot90(image), opaque=opaque)


CONDITIONS: dict[str, Condition] = {
    "unchanged": lambda image, points, rng: image,
    "dim": lambda image, points, rng: dim_image(image, _DIM_GAIN, rng),
    "simulated infrared": lambda image, points, rng: eye_occluders.simulate_infrared(
        image, _get_eye_centers(points), points[PUPIL_INDICES], rng
    ),
    "painted clear glasses": lambda image, points, rng: _paint_glasses(image, points, rng, opaque=False),
    "eyelids warped shut": _close_eyes,
    "painted sunglasses": lambda image, points, rng: _paint_glasses(image, points, rng, opaque=True),
    "plain opaque ellipses": _paint_lenses,
}


def measure_eye_states(landmarker: Landmarker, labels: Sequence[FaceAnnotation]) -> Table:
    """Return each state's share of the eyes under each condition. A face that is then missed gives no eyes."""
    counts: dict[str, Counter[bool | None]] = defaultdict(Counter)
    rng = np.random.default_rng(0)
    for label in labels:
        region = Crop(label.crop.center, _REGION_SIDES * abs(label.crop.side))
        image = region.extract(to_gray(read_image(label.image)), _REGION_SIZE)
        for original in landmarker.detect(image, _BOX):
            for name, condition in CONDITIONS.items():
                for face in landmarker.detect(condition(image, xy_to_points(original.points), rng), _BOX):
                    counts[name].update(eye["open"] for eye in face.eyes.values())
    rows: list[list[Cell]] = [
        [name, count.total(), *(100 * count[state] / count.total() for state in _STATES.values())]
        for name, count in counts.items()
    ]
    return Table("Eye states, in %", ["condition", "eyes", *_STATES], rows, digits=1)


@click.command()
@click.argument("directory", type=PATH_TYPE)
@click.option("--model", default="default", show_default=True, help="A model with the default landmarks.")
@click.option("--count", type=click.IntRange(1), default=200, show_default=True, help="Maximum number of faces.")
def main(directory: Path, model: str, count: int) -> None:
    """Count the eye states of the test faces in DIRECTORY."""
    labels = select_test_labels(read_faces(directory))
    with Landmarker(model) as landmarker:
        click.echo("\n".join(measure_eye_states(landmarker, labels[:: -(-len(labels) // count)]).format_lines()))


if __name__ == "__main__":
    main()
