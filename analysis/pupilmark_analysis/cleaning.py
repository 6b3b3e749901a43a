"""Artifact rejection and gap filling for pupil sizes, after Kret and Sjak-Shie (2019)."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from pupilmark.arrays import Array
from pupilmark_analysis.timeline import TIME_TOLERANCE_S, Timeline

MM_RANGE, PIXEL_RANGE = (1.0, 10.0), (1.0, np.inf)
REJECTION_REASONS = ("out_of_range", "speed_outlier", "gap_margin", "isolated")
_MIN_GAP_S, _MARGIN_S = 0.075, 0.05
_SPEED_MAD_COUNT = 16
# A noise-free trace has no MAD, so an outlier must also exceed both of these, as fractions of the size.
_MIN_OUTLIER_STEP, _MIN_OUTLIER_SPEED = 0.03, 1.0
# An eyelid makes the pupil read small. Beside a gap, a step of this fraction per second toward it extends the margin.
_EYELID_SPEED, _MAX_MARGIN_S = 0.6, 0.2
_MIN_ISLAND_S = 0.1


class CleanedSizes(NamedTuple):
    """One value per frame."""

    measured: Array
    """NaN where the size was not recorded, or was rejected."""
    filled: Array
    """`measured`, linearly interpolated across short gaps."""
    rejections: Array
    """0, or 1 plus the index in `REJECTION_REASONS`."""

    @property
    def interpolated_mask(self) -> Array:
        return np.isnan(self.measured) & ~np.isnan(self.filled)


def clean_sizes(
    timeline: Timeline, sizes: Array, is_closed: Array, valid_range: tuple[float, float], max_gap_s: float
) -> CleanedSizes:
    """Reject artifacts in `sizes`, which are NaN where missing, and fill the gaps of at most `max_gap_s`."""
    measured, rejections = np.where(is_closed, np.nan, sizes), np.zeros(len(sizes), np.uint8)

    def reject(reason: str, mask: Array) -> None:
        mask = mask & ~np.isnan(measured)
        measured[mask], rejections[mask] = np.nan, 1 + REJECTION_REASONS.index(reason)

    reject("out_of_range", (sizes < valid_range[0]) | (sizes > valid_range[1]))
    margin_mask = _find_margins(timeline, measured, is_closed)
    outlier_mask = _find_speed_outliers(timeline, measured)
    reject("gap_margin", margin_mask)
    reject("speed_outlier", outlier_mask)
    reject("isolated", _find_islands(timeline, measured))
    return CleanedSizes(measured, _fill_gaps(timeline, measured, max_gap_s), rejections)


def _find_gaps(timeline: Timeline, sizes: Array) -> tuple[Array, Array]:
    """Return the indices of the sizes before and after each interior run of missing sizes or missing time."""
    firsts, lasts = timeline.find_runs(~np.isnan(sizes))
    return lasts[:-1], firsts[1:]


def _find_margins(timeline: Timeline, sizes: Array, is_closed: Array) -> Array:
    """Return True within `_MARGIN_S` of a long gap or a closed eye, and further while the eyelid's effect lasts."""
    times, (firsts, lasts) = timeline.times, timeline.find_runs(~np.isnan(sizes))
    if not len(firsts):
        return np.zeros(len(sizes), bool)
    # Gap i precedes run i. The first and the last gap are empty unless the series starts or ends without a size.
    befores, afters = np.append(-1, lasts), np.append(firsts, len(sizes))
    padded_times = np.concatenate([times[:1], times, times[-1:]])
    closed_counts = np.append(0, is_closed.cumsum())
    has_margin = padded_times[afters + 1] - padded_times[befores + 1] >= _MIN_GAP_S
    has_margin |= closed_counts[afters] > closed_counts[befores + 1]

    step_count = max(1, round(0.03 / timeline.interval_s))  # shorter steps are mostly noise
    max_count = round(_MAX_MARGIN_S / timeline.interval_s)
    mask = np.zeros(len(sizes), bool)
    for edges, direction in ((firsts[has_margin[:-1]], 1), (lasts[has_margin[1:]], -1)):
        indices = (edges[:, None] + direction * np.arange(max_count + 1)).clip(0, len(sizes) - 1)
        further_sizes = sizes[(indices + direction * step_count).clip(0, len(sizes) - 1)]
        is_rising = further_sizes / sizes[indices] - 1 > _EYELID_SPEED * step_count * timeline.interval_s
        is_in_margin = np.abs(times[indices] - times[edges, None]) <= _MARGIN_S + TIME_TOLERANCE_S
        mask[indices[np.logical_and.accumulate(is_in_margin | is_rising, axis=1)]] = True
    return mask


def _find_speed_outliers(timeline: Timeline, sizes: Array) -> Array:
    """Return True on both sides of each step whose speed is an outlier among its neighbors.

    Speeds are compared with their running median, because a real constriction is an outlier among all speeds.
    """
    indices, mask = np.flatnonzero(~np.isnan(sizes)), np.zeros(len(sizes), bool)
    if len(indices) < 5:
        return mask
    steps_s = np.diff(timeline.times[indices]).clip(min=timeline.interval_s)
    speeds = np.diff(np.log(sizes[indices])) / steps_s
    deviations = np.abs(speeds - median_filter(speeds, 5, mode="mirror"))
    median_speed = np.median(np.abs(speeds))
    threshold = median_speed + _SPEED_MAD_COUNT * np.median(np.abs(np.abs(speeds) - median_speed))
    is_outlier = (deviations > max(threshold, _MIN_OUTLIER_SPEED)) & (deviations * steps_s > _MIN_OUTLIER_STEP)
    is_outlier &= steps_s <= timeline.max_step_s
    mask[indices[:-1][is_outlier]] = mask[indices[1:][is_outlier]] = True
    return mask


def _find_islands(timeline: Timeline, sizes: Array) -> Array:
    """Return True for each run of under `_MIN_ISLAND_S` between two long gaps."""
    times, (befores, afters) = timeline.times, _find_gaps(timeline, sizes)
    is_long = times[afters] - times[befores] >= _MIN_GAP_S
    starts_s, ends_s = times[afters[is_long][:-1]], times[befores[is_long][1:]]
    is_island = ends_s - starts_s < _MIN_ISLAND_S - TIME_TOLERANCE_S
    return timeline.create_mask(starts_s[is_island], ends_s[is_island])


def _fill_gaps(timeline: Timeline, sizes: Array, max_gap_s: float) -> Array:
    times, (befores, afters), is_measured = timeline.times, _find_gaps(timeline, sizes), ~np.isnan(sizes)
    is_short = times[afters] - timeline.end_times[befores] <= max_gap_s + TIME_TOLERANCE_S
    if not is_short.any():
        return sizes
    mask = timeline.create_mask(times[befores[is_short]], times[afters[is_short]]) & ~is_measured
    return np.where(mask, np.interp(times, times[is_measured], sizes[is_measured]), sizes)
