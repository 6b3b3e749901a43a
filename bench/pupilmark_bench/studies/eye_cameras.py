"""Close-ups as other cameras give them: pink infrared, rotated, paired in a goggle, and hard rendered eyes."""

import cmath
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import click
import msgspec
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels
from pupilmark.cli.options import PATH_TYPE
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.conversion import to_gray
from pupilmark.landmarker import Landmarker
from pupilmark.results import Eye
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.evaluation.evaluator import read_evaluation_labels
from pupilmark_bench.evaluation.eye_accuracy import EYE_COLUMNS, EyeScores, EyeTestImage, generate_test_images
from pupilmark_dataset.labels import EyeAnnotation, filter_by_type
from pupilmark_dataset.metrics import compute_percentage
from pupilmark_dataset.synthesis.eye_renderer import render_eye

_ROTATIONS_DEGREES = (45, 90, 180, 250)
_COMPARISON_COLUMNS = ["px given %", "px over 10, % of both given", "mm given %", "mm over 10, % of both given"]
_TEST_SEED = 1000
_MIN_VISIBLE_PUPIL_FRACTION = 0.95
# Infrared on a color sensor: the ranges of the red, green and blue gains and offsets, for a mean gray level of 110.
_PINK_MEAN_LEVEL = 110
_PINK_GAINS, _PINK_OFFSETS = ((0.15, 0.5, 0.5), (3, 0.9, 1.2)), ((120, 0, 20), (230, 40, 110))


@click.command()
@click.argument("directories", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--model", help="Model directory or name.")
@click.option("--rendered", "rendered_count", type=click.IntRange(1), default=400, show_default=True, help="Eyes.")
def main(directories: tuple[Path, ...], model: str | None, rendered_count: int) -> None:
    """Print pupil accuracy by kind of camera. DIRECTORIES hold labeled close-ups, some of them infrared."""
    images = list(generate_test_images(filter_by_type(EyeAnnotation, read_evaluation_labels(directories))))
    for table in build_tables(Landmarker(model, backend="cpu", eye=True), images, rendered_count, _TEST_SEED):
        click.echo("\n".join([*table.format_lines(), ""]))


def build_tables(
    landmarker: Landmarker, images: Sequence[EyeTestImage], rendered_count: int, seed: int
) -> Iterator[Table]:
    rng = np.random.default_rng(seed)
    infrared = [image._replace(pixels=to_gray(image.pixels)) for image in images if image.illumination == "infrared"]
    groups = {
        "infrared": infrared,
        "pink infrared": [image._replace(pixels=tint_pink(image.pixels, rng)) for image in infrared],
        "color": [image for image in images if image.illumination != "infrared"],
        "rendered": list(islice(_render_open_eyes(rng, hard=False), rendered_count)),
        "rendered, hard": list(islice(_render_open_eyes(rng, hard=True), rendered_count)),
    }
    eyes = {name: [landmarker.measure_eye(image.pixels) for image in group] for name, group in groups.items()}
    rows: list[list[Cell]] = []
    for name, group in groups.items():
        if results := [(image.pupil, image.iris, eye) for image, eye in zip(group, eyes[name], strict=True)]:
            rows.append([name, *msgspec.structs.astuple(EyeScores.from_results(results))])
    yield Table("By kind of image; errors in % of the diameter", ["", *EYE_COLUMNS], rows)
    yield _score_rotations(landmarker, infrared, eyes["infrared"])
    yield _score_pairs(landmarker, infrared, eyes["infrared"])


def tint_pink(gray: Pixels, rng: Generator) -> Pixels:
    """Return the infrared image `gray` as RGB from a color sensor, whose red is mostly saturated."""
    levels = gray[..., None] * (_PINK_MEAN_LEVEL / gray.mean())
    return (levels * rng.uniform(*_PINK_GAINS) + rng.uniform(*_PINK_OFFSETS)).round().clip(0, 255).astype(np.uint8)


def _render_open_eyes(rng: Generator, *, hard: bool) -> Iterator[EyeTestImage]:
    """Yield rendered eyes whose pupils the lids do not cover."""
    while True:
        pixels, truth = render_eye(rng, hard=hard)
        if truth.visible_pupil_fraction >= _MIN_VISIBLE_PUPIL_FRACTION:
            yield EyeTestImage(pixels, truth.pupil, truth.iris)


def _score_rotations(landmarker: Landmarker, images: Sequence[EyeTestImage], upright_eyes: Sequence[Eye]) -> Table:
    rows: list[list[Cell]] = []
    for degrees in _ROTATIONS_DEGREES:
        eyes = []
        for image in images:
            height, width = image.pixels.shape
            crop = Crop.from_box(0, 0, width, height).transform(factor=cmath.rect(1, math.radians(degrees)))
            eyes.append(landmarker.measure_eye(crop.extract(image.pixels, (width + height) // 2)))
        rows.append([degrees, len(eyes), *_compare_sizes(eyes, upright_eyes)])
    return Table("Infrared, rotated, against the upright result", ["degrees", "eyes", *_COMPARISON_COLUMNS], rows)


def _score_pairs(landmarker: Landmarker, images: Sequence[EyeTestImage], single_eyes: Sequence[Eye]) -> Table:
    """Put each image beside its mirror image, as in a goggle's frame."""
    pairs = [landmarker.measure_eyes(np.hstack([image.pixels[:, ::-1], image.pixels])) for image in images]
    counts = np.array(
        [[len(pair), len(landmarker.measure_eyes(image.pixels))] for pair, image in zip(pairs, images, strict=True)]
    )
    comparison = _compare_sizes([pair[-1] for pair in pairs], single_eyes)
    return Table(
        "Infrared, beside its mirror image, against the single eye",
        ["frames", "two eyes found %", "two found in a single eye %", *_COMPARISON_COLUMNS],
        [[len(pairs), *map(compute_percentage, counts.T == 2), *comparison]],
    )


def _compare_sizes(eyes: Sequence[Eye], reference_eyes: Sequence[Eye]) -> list[float]:
    """Return the values of `_COMPARISON_COLUMNS`."""

    def get_sizes(group: Sequence[Eye]) -> Array:
        return np.array([[eye["pupil_diameter_px"], eye["pupil_diameter_mm"]] for eye in group], float).T

    values = []
    for sizes, reference_sizes in zip(get_sizes(eyes), get_sizes(reference_eyes), strict=True):
        changes = np.abs(sizes / reference_sizes - 1)
        values += [compute_percentage(np.isfinite(sizes)), compute_percentage(changes[np.isfinite(changes)] > 0.1)]
    return values


if __name__ == "__main__":
    main()
