"""Drift: the difference between the outputs of two implementations of a network on the same inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.geometry.crop import SIDE_IN_PUPIL_DISTANCES, compute_pupil_distance
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema

DEFAULT_MAX_DRIFT = 1.0
_MAX_SCORE_CHANGE = 0.05


class Drift(msgspec.Struct, frozen=True):
    role: NetworkRole
    mean_percent: float
    """The mean shift over all points and inputs, in percent of `unit`. Infinite if any output is not finite."""
    worst_face_percent: float
    mean_px: float
    """In pixels of the network's input."""
    max_px: float
    score_change: float
    """The mean change of the face score or of the confidences, whichever is larger."""

    @property
    def unit(self) -> str:
        return _METRICS[self.role].unit

    def get_tolerance(self, max_drift: float) -> float:
        return max_drift * _METRICS[self.role].tolerance_factor

    def get_tolerance_ratio(self, max_drift: float) -> float:
        """Return the larger of the shift and the score change, each divided by its tolerance. Above 1 is a failure."""
        return max(self.mean_percent / self.get_tolerance(max_drift), self.score_change / _MAX_SCORE_CHANGE)

    def format_violation(self, max_drift: float) -> str:
        if math.isinf(self.mean_percent):
            return "gives NaN or infinite outputs"
        if self.mean_percent > (tolerance := self.get_tolerance(max_drift)):
            return f"drifts by {self.mean_percent:.3g}% of {self.unit}, over the {tolerance:g}% allowed"
        return f"changes scores by {self.score_change:.2f}, over the {_MAX_SCORE_CHANGE} allowed"


def measure_drift(
    role: NetworkRole, reference: Sequence[Array], candidate: Sequence[Array], schema: LandmarkSchema = DEFAULT_SCHEMA
) -> Drift:
    """Compare two sets of the outputs of the network `role`, each stacked over the inputs.

    `candidate` may have more rows than `reference`. The extra rows are only checked for being finite.
    """
    if not all(np.isfinite(output).all() for output in candidate):
        return Drift(role, *[math.inf] * 5)
    candidate = [output[: len(reference[0])] for output in candidate]
    shifts, unit, score_change = _METRICS[role].compare(reference, candidate, schema)
    percent_per_input = 100 * shifts.mean(axis=1) / unit.clip(min=1)
    return Drift(
        role,
        *map(float, (percent_per_input.mean(), percent_per_input.max(), shifts.mean(), shifts.max(), score_change)),
    )


_Difference = tuple[Array, Array, float]
"""The (inputs, points) shifts and the (inputs,) length of the unit, in input pixels; and the score change."""


def _compare_landmarks(reference: Sequence[Array], candidate: Sequence[Array], schema: LandmarkSchema) -> _Difference:
    points = xy_to_points(reference[0])
    unit = np.array([compute_pupil_distance(face_points, schema) for face_points in points])
    return np.abs(xy_to_points(candidate[0]) - points), unit, _compare_scores(reference, candidate)


def _compare_ellipses(reference: Sequence[Array], candidate: Sequence[Array], schema: LandmarkSchema) -> _Difference:
    """An outline's shift is that of its center plus that of its radius."""
    diameters, candidate_diameters = np.exp(reference[0][..., 2]), np.exp(candidate[0][..., 2])
    shifts = (
        np.abs(xy_to_points(candidate[0]) - xy_to_points(reference[0])) + np.abs(candidate_diameters - diameters) / 2
    )
    return shifts, diameters[:, 1], _compare_scores(reference, candidate)


def _compare_proposals(reference: Sequence[Array], candidate: Sequence[Array], schema: LandmarkSchema) -> _Difference:
    """Compare the top proposal with its nearest counterpart, since proposals with similar scores can swap order."""
    distances = np.linalg.norm(candidate[0] - reference[0][:, :1], axis=2)
    unit = np.linalg.norm(reference[0][:, 0, 2:], axis=1) / SIDE_IN_PUPIL_DISTANCES
    return distances.min(axis=1, keepdims=True), unit, np.abs(candidate[1][:, 0] - reference[1][:, 0]).mean()


def _compare_scores(reference: Sequence[Array], candidate: Sequence[Array]) -> float:
    return max(np.abs(candidate[output] - reference[output]).mean() for output in (1, 2))


class _Metric(NamedTuple):
    compare: Callable[[Sequence[Array], Sequence[Array], LandmarkSchema], _Difference]
    unit: str
    tolerance_factor: int = 1


_METRICS: dict[NetworkRole, _Metric] = {
    "landmarks": _Metric(_compare_landmarks, "the pupil distance"),
    "eye": _Metric(_compare_ellipses, "the iris"),
    # The search network only proposes a crop, which the landmark network then corrects.
    "search": _Metric(_compare_proposals, "the pupil distance", tolerance_factor=10),
}
