"""Miss rate and landmark consistency by age, on UTKFace, which has ages but no landmarks (`make bench-age`)."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
from tqdm import tqdm

from pupilmark.arrays import Pixels, Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, MIRROR_INDICES, NAMES, PUPIL_INDICES
from pupilmark.imaging.file_types import list_image_files
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.results import Face
from pupilmark.utils.tables import Cell, Table
from pupilmark_dataset import metrics

AGE_BANDS = [range(*edges) for edges in pairwise((0, 3, 10, 20, 40, 60, 80, 130))]
_COLUMNS = ["age", "model", "faces", "missed %", "mean confidence", "compared", "median distance", "over 10, %"]


def sample_by_age(directory: Path, count: int, seed: int) -> dict[range, list[Path]]:
    """Sample up to `count` images of each age band. A file name starts with the age and an underscore."""
    ages = {path: int(match[1]) for path in list_image_files(directory) if (match := re.match(r"(\d+)_", path.name))}
    rng, samples = np.random.default_rng(seed), {}
    for band in AGE_BANDS:
        if paths := [path for path, age in ages.items() if age in band]:
            samples[band] = [paths[index] for index in rng.permutation(len(paths))[:count]]
    if not samples:
        raise PupilmarkError(f"{directory}: no image has a name that starts with an age, such as 25_0_1.jpg")
    return samples


def measure_by_age(samples: dict[range, list[Path]], models: Sequence[str], reference: str | None = None) -> Table:
    """Return a table with one row for each age band and model.

    Distances are to the landmarks of the `reference` model. Without one, they are to the model's own landmarks on
    the mirror image: that self-consistency needs no labels, but does not show an error that is symmetric.

    Raises:
        PupilmarkError: A model cannot be opened, or does not have the 17-landmark schema.
    """
    rows: dict[range, list[list[Cell]]] = {band: [] for band in samples}
    for model in dict.fromkeys([reference, *models] if reference else models):
        with _open_landmarker(model) as landmarker, _open_landmarker(reference or model) as reference_landmarker:
            for band, paths in tqdm(samples.items(), model, unit=" bands", leave=False, disable=None):
                faces, targets = [], []
                for image in map(read_image, paths):
                    faces.append(next(iter(landmarker.detect(image)), None))
                    targets.append(
                        (_detect_points if reference else _detect_in_flipped_image)(reference_landmarker, image)
                    )
                rows[band].append([f"{band[0]} to {band[-1]}", model, *_summarize_faces(faces, targets)])
    title = f"By age; distances from {reference or 'the mirror image'}, in % of the interpupillary distance"
    return Table(title, _COLUMNS, [row for band_rows in rows.values() for row in band_rows], digits=3)


@contextmanager
def _open_landmarker(model: str) -> Iterator[Landmarker]:
    with Landmarker(model, max_faces=1) as landmarker:
        if landmarker.model.schema is not DEFAULT_SCHEMA:
            raise PupilmarkError(f"{model}: a five-point model; expected one with all {len(NAMES)} landmarks")
        yield landmarker


def _detect_points(landmarker: Landmarker, image: Pixels) -> Points | None:
    return next((xy_to_points(face.points) for face in landmarker.detect(image)), None)


def _detect_in_flipped_image(landmarker: Landmarker, image: Pixels) -> Points | None:
    """Return the landmarks of the horizontally flipped `image`, mapped back to its coordinates and landmark order."""
    points = _detect_points(landmarker, np.ascontiguousarray(image[:, ::-1]))
    return None if points is None else (image.shape[1] - 1 - points.conjugate())[MIRROR_INDICES]


def _summarize_faces(faces: Sequence[Face | None], targets: Sequence[Points | None]) -> list[float]:
    """Return the values of `_COLUMNS[2:]`. A face is compared only if both it and its target were detected."""
    confidences = [face.confidence.mean() for face in faces if face is not None]
    distances = np.array(
        [
            100 * np.abs(xy_to_points(face.points) - target).mean() / abs(np.subtract(*target[PUPIL_INDICES]))
            for face, target in zip(faces, targets, strict=True)
            if face is not None and target is not None
        ]
    )
    return [
        len(faces),
        metrics.compute_percentage(np.array([face is None for face in faces])),
        float(np.mean(confidences)) if confidences else math.nan,
        len(distances),
        float(np.median(distances)) if len(distances) else math.nan,
        metrics.compute_percentage(distances > metrics.FAILURE_THRESHOLD_PERCENT) if len(distances) else math.nan,
    ]


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "models", multiple=True, default=["default"], show_default=True, help="May be repeated.")
@click.option(
    "--reference",
    metavar="DIR|NAME",
    help="Measure distances to this model's landmarks.  [default: each model's own, on the mirror image]",
)
@click.option("--count", type=click.IntRange(1), default=300, show_default=True, help="Images per age band.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed for sampling the images.")
def main(directory: Path, models: tuple[str, ...], reference: str | None, count: int, seed: int) -> None:
    """Compare models by age on the face crops in DIRECTORY, whose file names start with the age."""
    try:
        click.echo("\n".join(measure_by_age(sample_by_age(directory, count, seed), models, reference).format_lines()))
    except PupilmarkError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
