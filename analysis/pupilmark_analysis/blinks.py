"""Blinks, long closures and PERCLOS, from an eye's state alone."""

from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array
from pupilmark_analysis.timeline import TIME_TOLERANCE_S, Timeline

_MAX_BLINK_S = 1.0
# A shorter interruption of a closure, open or unknown, is part of it.
_MAX_INTERRUPTION_S = 0.1
# The state flickers near its threshold, so a frame beside a closed one is part of the closure below this fraction of
# the eye's median openness.
_CLOSURE_OPENNESS_FRACTION = 0.5
_PERCLOS_OPENNESS_FRACTION = 0.2


class Closures(NamedTuple):
    blinks_s: Array
    """(n, 2) the time of each blink's first closed frame, and of the frame after its last."""
    long_closures_s: Array
    """Like `blinks_s`, for closures of over `_MAX_BLINK_S`."""
    visible_s: float
    """The time in which the eye was either open or closed."""
    perclos_percent: float | None


def find_closures(timeline: Timeline, states: Array, openness: Array) -> Closures:
    """`states` are 1 (open), 0 (closed) or NaN (unknown) for each frame, and `openness` is NaN where unknown."""
    is_open, is_closed = states == 1, states == 0
    open_values = openness[is_open & ~np.isnan(openness)]
    median_openness = np.median(open_values) if len(open_values) else np.nan
    is_beside_closed = np.append(is_closed[1:], False) | np.append(False, is_closed[:-1])
    is_in_closure = is_closed | (is_beside_closed & (openness < _CLOSURE_OPENNESS_FRACTION * median_openness))
    firsts, lasts = timeline.find_runs(is_in_closure)
    starts_s, ends_s = timeline.times[firsts], timeline.end_times[lasts]
    is_separate = starts_s[1:] - ends_s[:-1] >= _MAX_INTERRUPTION_S - TIME_TOLERANCE_S
    starts_s = starts_s[np.append(True, is_separate)[: len(firsts)]]
    ends_s = ends_s[np.append(is_separate, True)[: len(firsts)]]

    # A closure that the eye is not seen to enter and to leave has an unknown duration, so it is no blink.
    open_ends_s = np.append(-np.inf, timeline.end_times[is_open & ~is_in_closure])
    open_starts_s = np.append(timeline.times[is_open & ~is_in_closure], np.inf)
    lead_s = starts_s - open_ends_s[np.searchsorted(open_ends_s, starts_s + TIME_TOLERANCE_S) - 1]
    lag_s = open_starts_s[np.searchsorted(open_starts_s, ends_s - TIME_TOLERANCE_S)] - ends_s
    is_bounded = np.maximum(lead_s, lag_s) <= _MAX_INTERRUPTION_S + TIME_TOLERANCE_S
    is_long = ends_s - starts_s > _MAX_BLINK_S + TIME_TOLERANCE_S
    intervals_s = np.column_stack([starts_s, ends_s]).round(6)

    visible_s = float(timeline.durations_s[is_open | is_closed].sum())
    is_closed |= is_open & (openness <= _PERCLOS_OPENNESS_FRACTION * median_openness)
    perclos_percent = 100 * float(timeline.durations_s[is_closed].sum()) / visible_s if visible_s else None
    return Closures(intervals_s[is_bounded & ~is_long], intervals_s[is_long], visible_s, perclos_percent)
