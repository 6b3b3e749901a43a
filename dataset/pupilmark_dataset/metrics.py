"""Landmark errors, in percent of the interpupillary distance."""

from collections.abc import Iterable

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark_dataset.labels import FaceAnnotation

FAILURE_THRESHOLD_PERCENT = 10.0
MISS_THRESHOLD_PERCENT = 50.0


def find_nearest_face(label: FaceAnnotation, predictions: Iterable[Points]) -> Points | None:
    """Return the prediction with the lowest mean error, or None if that exceeds `MISS_THRESHOLD_PERCENT`."""
    points = min(predictions, key=lambda points: np.nanmean(compute_landmark_errors(label, points)), default=None)
    return points if np.nanmean(compute_landmark_errors(label, points)) <= MISS_THRESHOLD_PERCENT else None


def compute_landmark_errors(label: FaceAnnotation, points: Points | None) -> Array:
    """Return (n,) errors: NaN for unsupervised landmarks, and infinite if `points` is None (a missed face)."""
    errors = np.inf if points is None else 100 * np.abs(points - label.points) / label.pupil_distance
    return np.where(label.supervised_mask, errors, np.nan)


def compute_percentage(flags: Array) -> float:
    return 100 * float(np.mean(flags))


def compute_percentile(errors: Array, percent: float) -> float:
    """Return the `percent` percentile of `errors`, in which missed faces count as infinite."""
    if np.isinf(np.percentile(errors, percent, method="higher")):
        return np.inf
    return float(np.percentile(np.nan_to_num(errors), percent))
