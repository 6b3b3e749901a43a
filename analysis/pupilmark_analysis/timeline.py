"""Runs and durations on the frame times of a recording, which may be uneven, repeat, or skip missing frames."""

from functools import cached_property

import numpy as np

from pupilmark.arrays import Array

DEFAULT_MAX_GAP_S = 0.25
TIME_TOLERANCE_S = 1e-4
# A longer step between two frames is missing time, as when a camera reconnects.
_MAX_STEP_S, _MAX_STEP_IN_INTERVALS = 0.12, 1.6


class Timeline:
    def __init__(self, times: Array) -> None:
        self.times = times
        steps = np.diff(times)
        self.interval_s = float(np.median(steps[steps > 0])) if (steps > 0).any() else 1 / 30
        """The median interval between distinct times."""
        self.max_step_s = max(_MAX_STEP_S, _MAX_STEP_IN_INTERVALS * self.interval_s)
        self.precedes_missing_time = np.append(steps > self.max_step_s, False)
        self.durations_s = np.where(self.precedes_missing_time, self.interval_s, np.append(steps, self.interval_s))
        """The time that each frame stands for. Missing time belongs to no frame."""

    @cached_property
    def end_times(self) -> Array:
        return self.times + self.durations_s

    @property
    def duration_s(self) -> float:
        """The time from the start of the first frame to the end of the last, including missing time."""
        return float(self.end_times[-1] - self.times[0])

    def find_runs(self, flags: Array) -> tuple[Array, Array]:
        """Return the first and last index of each run of True in `flags`. Missing time ends a run."""
        continues = flags[:-1] & flags[1:] & ~self.precedes_missing_time[:-1]
        return np.flatnonzero(flags & ~np.append(False, continues)), np.flatnonzero(
            flags & ~np.append(continues, False)
        )

    def create_mask(self, starts_s: Array, ends_s: Array) -> Array:
        """Return True for the frames whose time is in any of the closed intervals from `starts_s` to `ends_s`."""
        size = len(self.times) + 1
        entered = np.bincount(np.searchsorted(self.times, starts_s - TIME_TOLERANCE_S), minlength=size)
        exited = np.bincount(np.searchsorted(self.times, ends_s + TIME_TOLERANCE_S), minlength=size)
        return (entered - exited).cumsum()[:-1] > 0
