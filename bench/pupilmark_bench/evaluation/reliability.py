"""Calibration of `confidence` and `score` as probabilities, and the effect of filtering faces by them."""

import math
from collections.abc import Iterator
from itertools import pairwise

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.utils.tables import Table
from pupilmark_dataset.metrics import FAILURE_THRESHOLD_PERCENT

BIN_EDGES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1.0)
FILTER_THRESHOLDS = (0.6, 0.7, 0.8, 0.9, 0.95)
_CONFIDENT_THRESHOLD = 0.5


class ReliabilityBin(msgspec.Struct):
    lower: float
    upper: float
    count: int
    stated: float
    """The mean predicted probability."""
    observed: float
    """The fraction that was correct."""


class ReliabilityCurve(msgspec.Struct):
    bins: list[ReliabilityBin]
    """Empty bins are omitted."""
    stated_minus_true: float
    """Mean predicted minus observed rate, over probabilities above 0.5. Positive is overconfident; NaN if none."""

    @classmethod
    def measure(cls, probabilities: Array, is_correct: Array) -> "ReliabilityCurve":
        indices = np.digitize(probabilities, BIN_EDGES[1:-1])
        bins = [
            ReliabilityBin(
                lower, upper, int(mask.sum()), float(probabilities[mask].mean()), float(is_correct[mask].mean())
            )
            for index, (lower, upper) in enumerate(pairwise(BIN_EDGES))
            if (mask := indices == index).any()
        ]
        differences = (probabilities - is_correct)[probabilities > _CONFIDENT_THRESHOLD]
        return cls(bins, float(differences.mean()) if len(differences) else math.nan)

    def build_table(self, title: str, unit: str) -> Table:
        rows = [
            [f"{curve_bin.lower:g} to {curve_bin.upper:g}", curve_bin.count, curve_bin.stated, curve_bin.observed]
            for curve_bin in self.bins
        ]
        summary = f"above {_CONFIDENT_THRESHOLD:g}, stated minus true is {self.stated_minus_true:+.3f}"
        return Table(f"{title}; {summary}", ["", unit, "stated", "true"], rows, digits=3)


class FilterResult(msgspec.Struct):
    """Counts of the detected faces whose `measure` is below `threshold`."""

    measure: str
    threshold: float
    failed_dropped: int
    good_dropped: int


class Reliability(msgspec.Struct):
    """Covers only detected faces, because a missed face has no predicted probability."""

    confidence: ReliabilityCurve
    """Each labeled point's confidence, against its error being within 10%."""
    score: ReliabilityCurve
    """Each face's score, against its mean error being within 10%."""
    failed_faces: int
    good_faces: int
    filters: list[FilterResult]

    @classmethod
    def measure(cls, errors: Array, confidences: Array, scores: Array) -> "Reliability":
        """`errors` and `confidences` are (faces, n), with NaN errors where unlabeled; `scores` is (faces,)."""
        is_labeled, is_good = ~np.isnan(errors), np.nanmean(errors, axis=1) <= FAILURE_THRESHOLD_PERCENT
        filters = [
            FilterResult(
                name, threshold, int((values[~is_good] < threshold).sum()), int((values[is_good] < threshold).sum())
            )
            for name, values in (("score", scores), ("mean confidence", confidences.mean(axis=1)))
            for threshold in FILTER_THRESHOLDS
        ]
        return cls(
            confidence=ReliabilityCurve.measure(
                confidences[is_labeled], errors[is_labeled] <= FAILURE_THRESHOLD_PERCENT
            ),
            score=ReliabilityCurve.measure(scores, is_good),
            failed_faces=int((~is_good).sum()),
            good_faces=int(is_good.sum()),
            filters=filters,
        )

    def build_tables(self) -> Iterator[Table]:
        yield self.confidence.build_table("Point confidence against the rate within 10%", "points")
        yield self.score.build_table("Face score against the rate of not failing", "faces")
        rows = [
            [
                f"{result.measure} under {result.threshold:g}",
                result.failed_dropped,
                100 * result.failed_dropped / self.failed_faces if self.failed_faces else None,
                result.good_dropped,
                100 * result.good_dropped / self.good_faces if self.good_faces else None,
            ]
            for result in self.filters
        ]
        title = f"Faces that a filter drops, of {self.failed_faces} failed and {self.good_faces} good that were found"
        yield Table(title, ["", "failed", "% of failed", "good", "% of good"], rows, digits=1)
