"""Estimates one eye's iris diameter in pixels over time.

An iris has a constant size, so only a change of distance changes its pixels. The estimate is a slow average of the
limbus fits, which stays within a tolerance of their recent median. Noise and outliers therefore do not move it, and an
approaching camera does. Diameters are handled as logarithms, relative to a reference length that scales with distance:
the size of the face, or 1 for a close-up.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

from pupilmark.inference.iris_edge import IrisFit

_MIN_PROBABILITY = 0.85
_MEDIAN_WINDOW, _MIN_SETTLED_COUNT = 5, 3
_TIME_CONSTANT_S = 2.0
_TOLERANCE_IN_ERRORS = 1.5
# A limbus that fewer of the recent fits find is more likely a chance alignment of the eyelids.
_MIN_DETECTION_RATE = 0.4
_MAX_GAP_S = 1.5
# No pupil changes by this log ratio between frames, so it indicates a cut or another eye.
_MAX_PUPIL_LOG_CHANGE, _MAX_FRAME_INTERVAL_S = 0.3, 0.1
# The reported log diameter changes by at most this per second, plus any change of the pupil's in the same direction.
_MAX_LOG_RATE = 0.3
# The standard deviation of the log diameter between a fit and a person's label of the limbus, which is a soft edge.
_LIMBUS_ERROR, _CONFIDENCE_TOLERANCE = 0.03, 0.1


class IrisScale:
    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_MEDIAN_WINDOW)
        self._log_ratio = self._error = self._probability = self._detection_rate = 0.0
        self._fit_count = self._accepted_count = 0
        self.fit_time_s = -math.inf
        """The timestamp of the last fit, accepted or not."""
        self.is_settled = False
        """Whether enough fits agree with the estimate that they can be less frequent."""
        # The timestamp, log pupil diameter and reported log iris diameter of the last estimate.
        self._last_report: tuple[float, float, float] | None = None

    def add_fit(self, fit: IrisFit, reference_px: float, time_s: float) -> bool:
        """Update the estimate with `fit`. Return whether `fit` is evidence of the limbus."""
        elapsed_s, self.fit_time_s = time_s - self.fit_time_s, time_s
        if elapsed_s > _MAX_GAP_S:
            self._samples.clear()
            self._fit_count = self._accepted_count = 0
        is_accepted = fit.probability >= _MIN_PROBABILITY
        min_gain = min(elapsed_s / _TIME_CONSTANT_S, 0.2)
        self._fit_count += 1
        self._detection_rate += max(1 / self._fit_count, min_gain) * (is_accepted - self._detection_rate)
        if not is_accepted:
            # An eye that shows no limbus need not be searched at the highest rate.
            self.is_settled = self._fit_count >= _MEDIAN_WINDOW and self._detection_rate < _MIN_DETECTION_RATE
            return False

        sample = math.log(fit.ellipse.major / reference_px)
        self._samples.append(sample)
        median = statistics.median(self._samples)
        self._error = max(fit.error, _estimate_noise(self._samples))
        tolerance = _TOLERANCE_IN_ERRORS * self._error
        self._accepted_count += 1
        gain = max(1 / self._accepted_count, min_gain)
        average = self._log_ratio + gain * (min(max(sample, median - tolerance), median + tolerance) - self._log_ratio)
        self._log_ratio = min(max(average, median - tolerance), median + tolerance)
        self._probability += gain * (fit.probability - self._probability)
        self.is_settled = len(self._samples) >= _MIN_SETTLED_COUNT and abs(sample - self._log_ratio) < 2 * tolerance
        return True

    def observe_pupil(self, pupil_px: float, time_s: float) -> None:
        """Make the next fit restart the estimate if `pupil_px` indicates a cut."""
        if self._last_report:
            last_time_s, last_log_pupil, _ = self._last_report
            is_jump = abs(math.log(pupil_px) - last_log_pupil) > _MAX_PUPIL_LOG_CHANGE
            if is_jump and time_s - last_time_s <= _MAX_FRAME_INTERVAL_S:
                self.fit_time_s = -math.inf

    def estimate_diameter(self, reference_px: float, pupil_px: float, time_s: float) -> tuple[float, float] | None:
        """Return the iris diameter in pixels and the probability that it is within 10%; None without evidence."""
        if not self._samples or self._detection_rate < _MIN_DETECTION_RATE:
            return None
        log_diameter = target = self._log_ratio + math.log(reference_px)
        log_pupil = math.log(pupil_px)
        if self._last_report and time_s - self._last_report[0] <= _MAX_GAP_S:
            last_time_s, last_log_pupil, last_log_diameter = self._last_report
            limit = _MAX_LOG_RATE * min(time_s - last_time_s, _MAX_FRAME_INTERVAL_S)
            pupil_change = log_pupil - last_log_pupil
            low, high = min(pupil_change, 0) - limit, max(pupil_change, 0) + limit
            log_diameter = last_log_diameter + min(max(target - last_log_diameter, low), high)
        self._last_report = time_s, log_pupil, log_diameter
        error = math.hypot(_LIMBUS_ERROR, self._error, target - log_diameter)
        probability = math.erf(_CONFIDENCE_TOLERANCE / (math.sqrt(2) * error))
        return (math.exp(log_diameter), probability * self._probability) if probability >= _MIN_PROBABILITY else None


def _estimate_noise(samples: Sequence[float]) -> float:
    """Return a robust standard deviation of `samples` about their trend, since a steady approach is not noise."""
    slope = statistics.median([later - earlier for earlier, later in pairwise(samples)]) if len(samples) > 3 else 0
    residuals = [value - slope * index for index, value in enumerate(samples)]
    median = statistics.median(residuals)
    return 1.5 * statistics.median([abs(residual - median) for residual in residuals])
