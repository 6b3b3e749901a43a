"""Pupil accuracy against a peer, by iris width and by exposure (`make bench-pupils`)."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends.ort.cpu import CpuBackend
from pupilmark.cli.options import PATH_TYPE
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import get_resize_offset
from pupilmark.inference.pupil_estimator import PupilEstimator, refine_pupil_edges
from pupilmark.inference.tasks import run_task
from pupilmark.landmarker import Landmarker
from pupilmark.model import Model
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.baselines import pupil_peer
from pupilmark_bench.evaluation.eye_accuracy import EYE_COLUMNS, EyeTestImage, generate_test_images, score_eyes
from pupilmark_bench.studies.hard_conditions import dim_image
from pupilmark_dataset.labels import EyeAnnotation, filter_by_type
from pupilmark_dataset.loading import read_labels
from pupilmark_dataset.metrics import compute_percentage

_IRIS_WIDTHS = (12, 16, 20, 24, 28, 32, 40, 56)
_EXPOSURES = (1, 0.5, 0.25)
_PEER_GRID: dict[str, Sequence[Any]] = {
    "zoom": (1, 2),
    "stretch": (False, True),
    "intensity_range": (4, 8, 14, 23, 40),
    "canny_treshold": (40, 160),
    "blur_size": (5, 9),
}
_TUNING_EYES = 60


@click.command()
@click.argument("directories", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--peer-python", required=True, type=PATH_TYPE, help="Python interpreter with pupil-detectors.")
def main(directories: tuple[Path, ...], peer_python: Path) -> None:
    """Print the pupil accuracy tables. DIRECTORIES hold labeled close-ups, with both a training and a test split."""
    eyes = filter_by_type(EyeAnnotation, [label for directory in directories for label in read_labels(directory)])
    test, training = (
        list(generate_test_images([eye for eye in eyes if eye.is_test == is_test])) for is_test in (True, False)
    )
    for table in (_compare_with_peer(test, training, peer_python), score_by_iris_width(test), score_by_exposure(test)):
        click.echo("\n".join([*table.format_lines(), ""]))


def _compare_with_peer(test: list[EyeTestImage], training: list[EyeTestImage], python: Path) -> Table:
    """Score pupilmark and the peer on `test`.

    The peer's settings and diameter scale are tuned on `training` for each illumination, and none of its results is
    rejected for low confidence.
    """
    landmarker = Landmarker(backend="cpu", eye=True)
    rows: list[list[Cell]] = []
    for illumination, scores in score_eyes(
        (image, landmarker.measure_eye(image.pixels)) for image in test
    ).by_light.items():
        rows.append([f"{illumination}: pupilmark", *msgspec.structs.astuple(scores)])
        tuning, scored = (
            [image for image in images if image.illumination == illumination] for images in (training, test)
        )
        tuning = tuning[:: len(tuning) // _TUNING_EYES + 1]
        grid = [dict(zip(_PEER_GRID, values, strict=True)) for values in product(*_PEER_GRID.values())]
        grid = [
            setting | {"pupil_size_min": 10 * setting["zoom"], "pupil_size_max": 80 * setting["zoom"]}
            for setting in grid
        ]
        ratios = _measure_peer_ratios(python, tuning, grid)
        factors = np.array(
            [
                np.median(inliers) if len(inliers := setting_ratios[np.abs(setting_ratios - 1) < 0.3]) else 1
                for setting_ratios in ratios
            ]
        )
        best = int((np.abs(ratios / factors[:, None] - 1) <= 0.1).sum(axis=1).argmax())
        (test_ratios,) = _measure_peer_ratios(python, scored, [grid[best]]) / factors[best]
        errors = 100 * np.abs(test_ratios - 1)
        percentages = compute_percentage(errors <= 10), compute_percentage(errors > 20)
        rows.append(
            [
                f"{illumination}: pupil-detectors",
                len(scored),
                compute_percentage(~np.isnan(errors)),
                float(np.nanmedian(errors)),
                *percentages,
                *[None] * 4,
            ]
        )
        click.echo(
            f"{illumination}: pupil-detectors has {grid[best]}, and its sizes are divided by {factors[best]:.3f}"
        )
    return Table("Test people, shifted and rescaled; errors in % of the diameter", ["", *EYE_COLUMNS], rows)


def _measure_peer_ratios(python: Path, images: list[EyeTestImage], settings: list[dict[str, Any]]) -> Array:
    """Return (settings, images) ratios of the peer's diameter to the label's, NaN where it detects no pupil.

    The peer receives the red channel, as the eye network normally does.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        np.savez(
            path := Path(temporary_directory) / "eyes.npz", *(np.atleast_3d(image.pixels)[..., 0] for image in images)
        )
        command = [str(python), "-I", pupil_peer.__file__, str(path), json.dumps(settings)]
        diameters = np.array(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))[..., 0]
    return np.where(diameters > 0, diameters, np.nan) / [image.pupil.major for image in images]


def score_by_iris_width(images: list[EyeTestImage]) -> Table:
    """Score each image after downscaling it to each iris width. Measurements that would be rejected are included."""
    pupil_estimator = PupilEstimator(CpuBackend().load(Model.open().load_graph("eye", "cpu")))
    full_size = [
        run_task(pupil_estimator.converge_from_crop(image.pixels, Crop.from_box(0, 0, *image.pixels.shape[1::-1])))
        for image in images
    ]
    illuminations, rows = sorted({image.illumination for image in images}, reverse=True), []
    for width in _IRIS_WIDTHS:
        errors: dict[str, list[float]] = {illumination: [] for illumination in illuminations}
        for image, eye in zip(images, full_size, strict=True):
            downscaled = image.downscale(scale := min(1.0, width / eye.iris.major))
            crop = Crop(eye.iris.center * scale + get_resize_offset(scale), eye.predicted_crop.side * scale)
            predictions = run_task(pupil_estimator.predict(downscaled.pixels, [crop], [eye.channel]))
            refine_pupil_edges(downscaled.pixels, predictions)
            errors[image.illumination].append(100 * abs(predictions[0].pupil.major / downscaled.pupil.major - 1))
        rows.append(
            [
                width,
                *(
                    value
                    for group_errors in errors.values()
                    for value in (float(np.median(group_errors)), compute_percentage(np.array(group_errors) <= 10))
                ),
            ]
        )
    columns = [
        f"{illumination}: {metric}" for illumination in illuminations for metric in ("median error", "% within 10")
    ]
    return Table("Pupil diameter by the iris's width", ["iris, px", *columns], rows, digits=1)


def score_by_exposure(images: list[EyeTestImage]) -> Table:
    landmarker, rng = Landmarker(backend="cpu", eye=True), np.random.default_rng(0)
    rows: list[list[Cell]] = []
    for gain in _EXPOSURES:
        results = [(image, landmarker.measure_eye(dim_image(image.pixels, gain, rng))) for image in images]
        for illumination, scores in score_eyes(results).by_light.items():
            rows.append([f"{gain:.0%}: {illumination}", *msgspec.structs.astuple(scores)])
    return Table("By exposure, with added noise", ["", *EYE_COLUMNS], rows)


if __name__ == "__main__":
    main()
