"""The curves that the plot and the HTML report draw: whole recordings, and event-locked means."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pupilmark.arrays import Array
from pupilmark_analysis.reflex import BASELINE_S
from pupilmark_analysis.series import EyeTimeSeries
from pupilmark_analysis.trials import Epoch

_MEAN_STEP_S, _MAX_MEAN_POINTS, _SHOWN_AFTER_OFFSET_S = 1 / 30, 600, 8.0
_LABEL_BY_UNIT = {"mm": "pupil diameter, mm", "px": "pupil diameter, pixels"}


class Curve(NamedTuple):
    times: Array
    values: Array
    """NaN breaks the line."""


class Overview(NamedTuple):
    label: str
    measured: Curve
    filled: Curve


class MeanResponse(NamedTuple):
    """The change from the baseline in percent, with its 95% confidence interval."""

    times: Array
    mean: Array
    low: Array
    high: Array
    sample_count: int
    unit: str
    """What `sample_count` counts, and the interval is over: participants or trials."""


def create_overviews(eyes: Sequence[EyeTimeSeries], max_points: int) -> list[Overview]:
    """Return a curve for each eye of one subject, of one quantity: the pupil size, or without any the eye's state."""
    has_sizes = any(np.isfinite(series.select_sizes()[0].measured).any() for series in eyes)
    unit = "mm" if all(series.select_sizes()[1] == "mm" for series in eyes) else "px"
    has_openness = any(series.samples["openness"].count() for series in eyes)
    overviews = []
    for series in eyes:
        if has_sizes:
            sizes = series.millimeters if unit == "mm" else series.pixels
            is_near_filled = np.convolve(sizes.interpolated_mask, np.ones(3))[1:-1] > 0
            label, measured, filled = (
                _LABEL_BY_UNIT[unit],
                sizes.measured,
                np.where(is_near_filled, sizes.filled, np.nan),
            )
        else:
            label = "eye openness" if has_openness else "open (1), closed (0)"
            measured = series.get_column("openness" if has_openness else "open")
            filled = np.full(len(measured), np.nan)
        times, breaks = series.timeline.times, np.flatnonzero(series.timeline.precedes_missing_time)
        times = np.insert(times, breaks + 1, series.timeline.end_times[breaks])
        curves = (Curve(times, np.insert(values, breaks + 1, np.nan)) for values in (measured, filled))
        overviews.append(Overview(label, *(decimate_curve(curve, max_points) for curve in curves)))
    return overviews


def decimate_curve(curve: Curve, max_points: int) -> Curve:
    """Reduce a longer `curve` to the minimum and maximum in each of `max_points` / 2 equal intervals."""
    if len(curve.times) <= max_points:
        return curve
    edges_s = np.linspace(curve.times[0], curve.times[-1], max_points // 2, endpoint=False)
    starts = np.searchsorted(curve.times, edges_s)
    extremes = np.column_stack([function.reduceat(curve.values, starts) for function in (np.fmin, np.fmax)])
    extremes[np.diff(starts, append=len(curve.times)) == 0] = np.nan
    return Curve(edges_s.repeat(2), extremes.ravel())


def get_shown_duration(epoch: Epoch) -> float:
    """Return how many seconds after the stimulus are drawn: through the post-illumination response."""
    trial = epoch.trial
    return (trial.duration_s if trial.duration_s is not None else trial.time_to_minimum_s or 0) + _SHOWN_AFTER_OFFSET_S


def compute_mean_response(epochs: Sequence[Epoch]) -> MeanResponse | None:
    """Average over eyes, then trials, then participants. Returns None if no epoch can be used.

    Trials without a response are included, since leaving them out would exaggerate the mean.
    """
    epochs = [epoch for epoch in epochs if epoch.trial.reason in (None, "no_response")]
    if not epochs:
        return None
    end_s = max(min(get_shown_duration(epoch), float(epoch.times[-1])) for epoch in epochs)
    times = np.arange(-BASELINE_S, end_s, max(_MEAN_STEP_S, end_s / _MAX_MEAN_POINTS))
    curves: dict[str, dict[tuple[object, ...], list[Array]]] = {}
    for trial, epoch_times, changes in epochs:
        curve = np.interp(times, epoch_times, changes, left=np.nan, right=np.nan)
        curves.setdefault(trial.participant, {}).setdefault((trial.records, trial.source, trial.trial), []).append(
            curve
        )
    by_participant = [
        np.ma.stack([np.ma.masked_invalid(eyes).mean(axis=0) for eyes in trials.values()]) for trials in curves.values()
    ]
    if len(by_participant) > 1:
        unit, samples = "participants", np.ma.stack([trials.mean(axis=0) for trials in by_participant])
    else:
        unit, samples = "trials", by_participant[0]
    counts, mean = samples.count(axis=0), samples.mean(axis=0).filled(np.nan)
    degrees = np.where(counts > 1, counts - 1, np.nan)
    half_width = stdtrit(degrees, 0.975) * np.sqrt(samples.var(axis=0).filled(np.nan) / degrees)
    return MeanResponse(times, mean, mean - half_width, mean + half_width, len(samples), unit)
