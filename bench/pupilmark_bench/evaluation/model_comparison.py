"""The difference between models on the same labels, with a paired bootstrap interval."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.utils.tables import Cell, Table, format_tables
from pupilmark_bench.evaluation.paired_errors import PairedErrors
from pupilmark_dataset.metrics import FAILURE_THRESHOLD_PERCENT, compute_percentage, compute_percentile

CONFIDENCE_PERCENT = 95
_RESAMPLE_COUNT = 1000
# With fewer subjects, a bootstrap interval is much narrower than its confidence level implies.
MIN_PERSON_COUNT = 10
_METRIC_TITLES = {
    "median_error": "median error",
    "p90_error": "90th percentile",
    "mean_error_of_found": "mean, where both found",
    "missed_percent": "missed %",
    "failed_percent": "failed %",
}


class MetricDifference(msgspec.Struct):
    """Lower is better for every metric. JSON writes a value that is not finite as null."""

    baseline: float
    candidate: float
    difference: float
    """`candidate` - `baseline`"""
    interval: tuple[float, float] | None
    """None if there are too few subjects, or if the difference is undefined in too many resamples."""

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "undetermined"
        return "better" if self.interval[1] < 0 else "worse" if self.interval[0] > 0 else "no significant difference"


class ModelDifference(msgspec.Struct):
    model: str
    metrics: dict[str, MetricDifference]


class ModelComparison(msgspec.Struct):
    format_version: int
    baseline: str
    label_type: str
    label_count: int
    person_count: int
    unit: str
    landmarks: Sequence[str]
    confidence_percent: int
    candidates: list[ModelDifference]

    def build_tables(self) -> Iterator[Table]:
        landmarks = f", {len(self.landmarks)} common landmarks" if self.landmarks else ""
        scope = f"{self.label_count} {self.label_type} of {self.person_count} subjects{landmarks}"
        scope += f"; errors in % of {self.unit}"
        scope += f"; an interval needs {MIN_PERSON_COUNT} subjects" if self.person_count < MIN_PERSON_COUNT else ""
        for candidate in self.candidates:
            rows: list[list[Cell]] = [
                [
                    _METRIC_TITLES[name],
                    metric.baseline,
                    metric.candidate,
                    metric.difference,
                    metric.interval and "{:+.3f} to {:+.3f}".format(*metric.interval),
                    metric.verdict,
                ]
                for name, metric in candidate.metrics.items()
            ]
            columns = ["", self.baseline, candidate.model, "difference", f"{self.confidence_percent}% interval", ""]
            yield Table(f"{candidate.model} against {self.baseline}, on {scope}", columns, rows, digits=3)

    def format_lines(self) -> Iterator[str]:
        return format_tables(self.build_tables())


def compare_models(names: Sequence[str], paired: PairedErrors) -> ModelComparison:
    """Compare each model after the first with the first. `names` has one entry for each column of `paired.errors`."""
    person_indices = np.unique(paired.persons, return_inverse=True)[1]
    return ModelComparison(
        format_version=1,
        baseline=names[0],
        label_type=paired.label_type,
        label_count=len(paired.errors),
        person_count=int(person_indices.max()) + 1,
        unit=paired.unit,
        landmarks=paired.landmarks,
        confidence_percent=CONFIDENCE_PERCENT,
        candidates=[
            ModelDifference(name, _compare_errors(paired.errors[:, [0, column]], person_indices))
            for column, name in enumerate(names[1:], 1)
        ],
    )


def _compute_metrics(errors: Array) -> Array:
    """Return (metrics, 2) for (labels, 2) `errors`, in the order of `_METRIC_TITLES`."""
    is_found = np.isfinite(errors).all(axis=1)
    return np.transpose(
        [
            (
                compute_percentile(column, 50),
                compute_percentile(column, 90),
                column[is_found].mean() if is_found.any() else math.nan,
                compute_percentage(np.isinf(column)),
                compute_percentage(column > FAILURE_THRESHOLD_PERCENT),
            )
            for column in errors.T
        ]
    )


def _compare_errors(errors: Array, person_indices: Array) -> dict[str, MetricDifference]:
    intervals: list[tuple[float, float] | None] = [None] * len(_METRIC_TITLES)
    if person_indices.max() + 1 >= MIN_PERSON_COUNT:
        intervals = list(map(_compute_interval, _resample_differences(errors, person_indices)))
    rows = zip(_METRIC_TITLES, _compute_metrics(errors).tolist(), intervals, strict=True)
    return {
        name: MetricDifference(baseline, candidate, candidate - baseline, interval)
        for name, (baseline, candidate), interval in rows
    }


def _resample_differences(errors: Array, person_indices: Array) -> Array:
    """Return (metrics, resamples) differences. Both models get the same subjects, so a face's difficulty cancels."""
    rng, person_count = np.random.default_rng(0), person_indices.max() + 1
    resampled_metrics = []
    for _ in range(_RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(person_count, size=person_count), minlength=person_count)
        resampled_metrics.append(_compute_metrics(errors.repeat(draw_counts[person_indices], axis=0)))
    with np.errstate(invalid="ignore"):  # a percentile that is a miss for both models has no difference
        return np.diff(resampled_metrics, axis=2)[..., 0].T


def _compute_interval(samples: Array) -> tuple[float, float] | None:
    """Return the percentile interval. A NaN sample counts as beyond both bounds, which can only widen the interval."""
    tail_percent = (100 - CONFIDENCE_PERCENT) / 2
    if compute_percentage(is_undefined := np.isnan(samples)) >= tail_percent:
        return None
    return (
        float(np.percentile(np.where(is_undefined, -np.inf, samples), tail_percent, method="lower")),
        float(np.percentile(np.where(is_undefined, np.inf, samples), 100 - tail_percent, method="higher")),
    )
