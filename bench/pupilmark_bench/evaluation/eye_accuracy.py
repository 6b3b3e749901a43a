"""Scores pupil diameters on labeled close-ups, randomly shifted and rescaled because the datasets center the pupil."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.points import get_resize_offset
from pupilmark.imaging.image_io import read_image
from pupilmark.results import Eye
from pupilmark.utils.tables import Table, format_tables
from pupilmark_dataset.labels import EyeAnnotation
from pupilmark_dataset.metrics import compute_percentage

_MAX_SHIFT, _ZOOM_RANGE = 0.15, (0.7, 1.3)
INFRARED_PUPIL_RANGE_PX = (20, 60)


class EyeTestImage(NamedTuple):
    pixels: Pixels
    pupil: Ellipse
    iris: Ellipse | None

    @property
    def illumination(self) -> str:
        is_gray = self.pixels.ndim == 2 or np.array_equal(self.pixels[..., 0], self.pixels[..., 2])
        return "infrared" if is_gray else "colour"

    def downscale(self, scale: float) -> "EyeTestImage":
        shift = get_resize_offset(scale)
        pixels = cv2.resize(self.pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        return EyeTestImage(pixels, self.pupil.transform(scale, shift), self.iris and self.iris.transform(scale, shift))


class EyeScores(msgspec.Struct):
    """Errors are in % of the labeled diameter. Medians are over the eyes whose measurement was accepted."""

    eyes: int
    accepted_percent: float
    median_pupil_error: float
    within_10_percent: float
    """Percentage of all eyes with an error of at most 10%, so a rejected measurement counts as a failure."""
    wrong_by_20_percent: float
    """Percentage of all eyes with an accepted measurement whose error exceeds 20%."""
    median_iris_error: float
    median_center_error_px: float = msgspec.field(name="median_centre_error_px")
    millimeters_percent: float
    """Percentage of all eyes that were given millimeters."""
    millimeters_wrong_by_20_percent: float
    """Percentage of the eyes with millimeters and a labeled iris whose pupil-to-iris ratio is over 20% off."""

    @classmethod
    def from_results(cls, results: Sequence[tuple[Ellipse, Ellipse | None, Eye]]) -> "EyeScores":
        """Summarize `results`, each of which is a labeled pupil, a labeled iris and the measured eye."""
        pupil_errors, iris_errors, center_errors, ratio_errors = [], [], [], []
        for true_pupil, true_iris, eye in results:
            if pupil := eye.get("pupil"):
                pupil_errors.append(100 * abs(pupil["major"] / true_pupil.major - 1))
                center_errors.append(abs(complex(pupil["x"], pupil["y"]) - true_pupil.center))
                if true_iris and (iris := eye.get("iris")):
                    iris_errors.append(100 * abs(iris["major"] / true_iris.major - 1))
                if true_iris and (ratio := eye.get("pupil_iris_ratio")):
                    ratio_errors.append(100 * abs(ratio * true_iris.major / true_pupil.major - 1))
        errors = np.r_[pupil_errors, np.full(len(results) - len(pupil_errors), np.nan)]
        pupil_error, iris_error, center_error = (
            float(np.median(errors)) if errors else math.nan for errors in (pupil_errors, iris_errors, center_errors)
        )
        percentages = compute_percentage(errors <= 10), compute_percentage(errors > 20)
        return cls(
            len(results),
            compute_percentage(~np.isnan(errors)),
            pupil_error,
            *percentages,
            iris_error,
            center_error,
            compute_percentage(np.array([eye.get("pupil_diameter_mm") is not None for *_, eye in results])),
            compute_percentage(np.array(ratio_errors) > 20) if ratio_errors else math.nan,
        )


EYE_COLUMNS = [
    "eyes",
    "accepted %",
    "median pupil error",
    "within 10, % of all",
    "over 20, % of all",
    "median iris error",
    "center, px",
    "mm given %",
    "mm over 20, % of given",
]


class EyeAccuracy(msgspec.Struct):
    format_version: int
    by_light: dict[str, EyeScores]

    def build_tables(self) -> Iterator[Table]:
        rows = [[illumination, *msgspec.structs.astuple(scores)] for illumination, scores in self.by_light.items()]
        yield Table("Close-ups, shifted and rescaled at random; errors in % of the diameter", ["", *EYE_COLUMNS], rows)

    def format_lines(self) -> Iterator[str]:
        return format_tables(self.build_tables())


def generate_test_images(eyes: Sequence[EyeAnnotation], seed: int = 0) -> Iterator[EyeTestImage]:
    """Yield one randomly shifted and rescaled image for each of `eyes`.

    An infrared pupil's diameter is kept within `INFRARED_PUPIL_RANGE_PX`, as far as `_ZOOM_RANGE` allows.
    """
    rng = np.random.default_rng(seed)
    for eye in eyes:
        image = read_image(eye.image)
        height, width = image.shape[:2]
        zoom_range = _ZOOM_RANGE
        if EyeTestImage(image, eye.pupil, None).illumination == "infrared":
            zoom_range = tuple((np.array(INFRARED_PUPIL_RANGE_PX) / eye.pupil.major).clip(*_ZOOM_RANGE))
        side = (height + width) / 2
        crop = Crop(complex(width - 1, height - 1) / 2, side).transform(complex(*rng.uniform(-1, 1, 2)) * _MAX_SHIFT)
        size = round(side * rng.uniform(*zoom_range))
        pupil, iris = crop.ellipse_from_image(eye.pupil, size), eye.iris and crop.ellipse_from_image(eye.iris, size)
        yield EyeTestImage(crop.extract(image, size, keep_color=True), pupil, iris)


def score_eyes(results: Iterable[tuple[EyeTestImage, Eye]]) -> EyeAccuracy:
    """Score pairs of a test image and the eye that was measured in it, grouped by illumination."""
    groups: dict[str, list[tuple[Ellipse, Ellipse | None, Eye]]] = {}
    for test_image, eye in results:
        groups.setdefault(test_image.illumination, []).append((test_image.pupil, test_image.iris, eye))
    return EyeAccuracy(1, {illumination: EyeScores.from_results(group) for illumination, group in groups.items()})
