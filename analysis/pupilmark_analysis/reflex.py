"""The pupillary light reflex, from one eye's sizes around a stimulus. It is independent of the sizes' unit."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from scipy.ndimage import correlate1d

from pupilmark.arrays import Array
from pupilmark_analysis.onset import fit_onset

BASELINE_S = 1.0
RECOVERY_WINDOW_S = 30.0
"""How long after the light's offset a response is followed."""
MEASURES = (
    *("baseline", "latency", "minimum", "time_to_minimum", "amplitude"),
    *("peak_speed", "mean_speed", "dilation_speed", "recovery_75", "pipr"),
)
_MIN_SAMPLES, _MIN_BASELINE_S, _MIN_RESPONSE_S = 4, 0.2, 0.6
_CONSTRICTION_WINDOW_S, _CONSTRICTION_AFTER_OFFSET_S = 3.0, 2.0
_SMOOTHING_WINDOW_S = 0.6
_MAD_TO_SIGMA = 1.48
_LATENCY_RANGE_S, _MAX_LATENCY_UNCERTAINTY_S = (0.1, 0.6), 0.12
# A reflex exceeds all of these. Fractions and speeds are relative to the baseline size.
_MIN_SNR, _MIN_FRACTION, _MIN_SPEED, _MIN_WIDTH_S = 4, 0.03, 0.08, 0.3
# With the onset hidden, a smaller constriction could be the pupil's response to the blink itself.
_MIN_FRACTION_WITHOUT_ONSET = 0.1
_MAX_BASELINE_FALL_SPEED, _MAX_DRIFT_IN_PEAK_SPEEDS = 0.1, 0.3
_FIRST_PHASE_S, _FIT_END_FRACTION = 1.2, 0.98
_MAX_GAP_AT_LEVEL_S, _MAX_GAP_FOR_SPEED_S, _MINIMUM_MARGIN_S = 0.25, 0.6, 0.15
_PIPR_DELAY_S, _PIPR_HALF_WINDOW_S = 6.0, 0.25


@dataclass
class Response:
    """Each of `MEASURES` is either in `values` or, with an explanation, in `null_reasons`."""

    values: dict[str, float] = field(default_factory=dict)
    null_reasons: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    """Why the trial as a whole shows no valid reflex."""

    def set_null(self, explanation: str, *measures: str) -> None:
        self.null_reasons = dict.fromkeys(measures, explanation) | self.null_reasons

    def invalidate(self, reason: str, explanation: str) -> "Response":
        self.reason, self.null_reasons = reason, {}
        self.values = {name: value for name, value in self.values.items() if name == "baseline"}
        self.set_null(explanation, *(name for name in MEASURES if name not in self.values))
        return self


class _InvalidTrialError(Exception):
    """The arguments are those of `Response.invalidate`."""


def measure_light_reflex(times: Array, sizes: Array, duration_s: float | None, max_step_s: float) -> Response:
    """Measure the response to a light that comes on at time 0.

    Args:
        times: Sorted seconds, from -`BASELINE_S` to the next stimulus or the end of the recovery window.
        sizes: Cleaned diameters at `times`, NaN where not measured.
        duration_s: The light's duration; None if it is unknown.
        max_step_s: A longer step between two measured sizes is a gap.
    """
    response, is_measured = Response(), ~np.isnan(sizes)
    times, sizes = times[is_measured], sizes[is_measured]
    before_s, after_s = times[times <= 0], times[(times > 0) & (times <= _CONSTRICTION_WINDOW_S)]
    if len(before_s) < _MIN_SAMPLES or np.ptp(before_s) < _MIN_BASELINE_S:
        return response.invalidate("no_baseline", "too few sizes before the stimulus")
    response.values["baseline"] = float(np.median(sizes[times <= 0]))
    if len(after_s) < _MIN_SAMPLES or after_s[-1] < _MIN_RESPONSE_S:
        return response.invalidate("no_data", "too few sizes after the stimulus")
    trial = _Trial(times, sizes, duration_s, max_step_s, response)
    try:
        trial.measure_onset()
    except _InvalidTrialError as error:
        return response.invalidate(*error.args)
    trial.measure_minimum()
    trial.measure_pipr()
    return response


def _smooth(times: Array, sizes: Array) -> Array:
    """Return a local cubic fit at each of `times`. Unlike a moving average, it preserves a trough's depth and time."""
    steps_s = np.diff(times)
    interval_s = max(float(np.median(steps_s[steps_s > 0])), 0.002)
    grid = np.arange(times[0], times[-1] + interval_s / 2, interval_s)
    window_length = min(round(_SMOOTHING_WINDOW_S / interval_s / 2), (len(grid) - 1) // 2) * 2 + 1
    if window_length < 5:
        return sizes
    resampled, weights, half = np.interp(grid, times, sizes), _create_cubic_fit(window_length), window_length // 2
    smoothed = correlate1d(resampled, weights[half])
    smoothed[:half], smoothed[-half:] = (
        weights[:half] @ resampled[:window_length],
        weights[-half:] @ resampled[-window_length:],
    )
    return np.interp(times, grid, smoothed)


@lru_cache(16)
def _create_cubic_fit(window_length: int) -> Array:
    """Return the matrix that maps a window to its least-squares cubic. scipy.signal would take a second to import."""
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, window_length), 4))[0]
    return basis @ basis.T


class _Trial:
    def __init__(
        self, times: Array, sizes: Array, duration_s: float | None, max_step_s: float, response: Response
    ) -> None:
        self.times, self.sizes, self.smoothed = times, sizes, _smooth(times, sizes)
        self.duration_s, self.max_step_s, self.response = duration_s, max_step_s, response
        self.baseline = response.values["baseline"]
        self.start = int(np.searchsorted(times, 0, "right"))

    def _find_end(self, time_s: float) -> int:
        return int(np.searchsorted(self.times, time_s, "right"))

    def _has_gap(self, start_s: float, end_s: float, max_step_s: float = 0) -> bool:
        """Whether a step of over `max_step_s` between sizes overlaps the interval."""
        times = self.times[max(self._find_end(start_s) - 1, 0) : np.searchsorted(self.times, end_s) + 1]
        return bool(np.diff(times).max(initial=0) > max(max_step_s, self.max_step_s))

    def measure_onset(self) -> None:
        """Set the latency and the peak speed. Raises _InvalidTrialError unless there is a plausible reflex."""
        start, end = self.start, self._find_end(_CONSTRICTION_WINDOW_S)
        times, baseline = self.times[:end], self.baseline
        slope, intercept = np.polyfit(times[:start], self.sizes[:start], 1)
        unstable_baseline = _InvalidTrialError("unstable_baseline", "the pupil is constricting before the stimulus")
        if slope < -_MAX_BASELINE_FALL_SPEED * baseline:
            raise unstable_baseline
        # A falling baseline is extrapolated, so that drift is no reflex. A rising one may level off at any time.
        level = intercept + slope * (times if slope < 0 else times.clip(max=_LATENCY_RANGE_S[0]))
        falls = np.where(times > 0, level - self.smoothed[:end], 0)
        noise = _MAD_TO_SIGMA * float(np.median(np.abs(self.sizes - self.smoothed)[:end]))
        min_fall = max(_MIN_SNR * noise, _MIN_FRACTION * baseline)
        first_phase_fall = falls[: self._find_end(_FIRST_PHASE_S)].max()
        fall = first_phase_fall if first_phase_fall >= max(min_fall, 0.3 * falls.max()) else falls.max()
        no_response = _InvalidTrialError("no_response", "no constriction above the noise")
        if fall < min_fall or np.ptp(times[falls >= fall / 2]) < _MIN_WIDTH_S:
            if self._has_gap(_LATENCY_RANGE_S[0], _FIRST_PHASE_S, _MAX_GAP_AT_LEVEL_S):
                raise _InvalidTrialError("no_data", "no constriction is seen, but a gap could hide one")
            raise no_response

        half_index, last_index = (int((falls >= fraction * fall).argmax()) for fraction in (0.5, _FIT_END_FRACTION))
        while last_index > half_index and self._has_gap(times[half_index], times[last_index]):
            last_index -= 1
        fit = fit_onset(times[: last_index + 1], self.sizes[: last_index + 1], times[half_index])
        is_hidden = self._has_gap(fit.onset_s - 0.05, times[half_index])
        if is_hidden:
            if fall < _MIN_FRACTION_WITHOUT_ONSET * baseline:
                raise _InvalidTrialError("no_data", "a gap hides the onset of any small constriction")
            resting_times = times[:half_index][(level - self.sizes[:end])[:half_index] < 0.05 * fall]
            if resting_times.max(initial=0) > _LATENCY_RANGE_S[1] + 0.1:
                raise _create_latency_error(f"after {resting_times.max():.2f}")
            self.response.set_null("a gap hides the onset", "latency", "peak_speed", "mean_speed")
            return
        if fit.peak_speed + min(fit.drift, 0) < _MIN_SPEED * baseline:
            raise no_response
        if not _LATENCY_RANGE_S[0] <= fit.onset_s <= _LATENCY_RANGE_S[1]:
            raise _create_latency_error(f"at {fit.onset_s:.2f}")
        if -fit.drift > _MAX_DRIFT_IN_PEAK_SPEEDS * fit.peak_speed:
            raise unstable_baseline
        if fit.uncertainty_s > _MAX_LATENCY_UNCERTAINTY_S:
            self.response.set_null("noise hides the onset", "latency", "peak_speed", "mean_speed")
        else:
            self.response.values |= {"latency": fit.onset_s, "peak_speed": fit.peak_speed}

    def measure_minimum(self) -> None:
        """Set the minimum, and the measures that start or end at it."""
        times, smoothed, values = self.times, self.smoothed, self.response.values
        end = self._find_end(max(_CONSTRICTION_WINDOW_S, (self.duration_s or 0) + _CONSTRICTION_AFTER_OFFSET_S))
        if self.duration_s is None:  # a long light holds the pupil small, so follow it until it has half recovered
            lowest = np.minimum.accumulate(smoothed[self.start :])[end - self.start - 1 :]
            has_recovered = smoothed[end - 1 :] > (self.baseline + lowest) / 2
            is_held = smoothed[end - 1] - lowest[0] < 0.1 * (self.baseline - lowest[0])
            if is_held and has_recovered.any():
                end += int(has_recovered.argmax())
        index = self.start + int(smoothed[self.start : end].argmin())
        time_s, minimum = float(times[index]), float(smoothed[index])
        amplitude = self.baseline - minimum

        is_at_end = time_s > times[end - 1] - _MINIMUM_MARGIN_S
        is_falling = np.interp(time_s - 0.5, times, smoothed) - minimum > 0.05 * amplitude
        is_at_gap = self._has_gap(time_s - _MINIMUM_MARGIN_S, time_s + _MINIMUM_MARGIN_S, _MAX_GAP_AT_LEVEL_S)
        is_plateau = _MIN_WIDTH_S + _FIRST_PHASE_S < time_s < (self.duration_s or 0) and not is_falling
        is_plateau &= not self._has_gap(time_s - 0.5, time_s + 0.5, _FIRST_PHASE_S)
        if (is_at_end and is_falling) or (is_at_gap and not is_plateau) or amplitude <= 0:
            measures = "minimum", "time_to_minimum", "amplitude", "mean_speed", "dilation_speed", "recovery_75"
            self.response.set_null("the smallest size is not seen", *measures)
            return
        values |= {"minimum": minimum, "time_to_minimum": time_s, "amplitude": amplitude}
        if "latency" in values and time_s > values["latency"]:
            values["mean_speed"] = amplitude / (time_s - values["latency"])
        else:
            self.response.set_null("the onset is not seen", "mean_speed")
        self._measure_recovery(max(time_s, self.duration_s or 0), minimum + amplitude / 2, minimum + 0.75 * amplitude)

    def _measure_recovery(self, start_s: float, half_level: float, three_quarter_level: float) -> None:
        times, smoothed, values = self.times, self.smoothed, self.response.values
        start_size = float(np.interp(start_s, times, smoothed))
        # A mean speed needs only its end points, so it tolerates a blink at the level.
        for measure, level, max_gap_s in (
            ("dilation_speed", half_level, _MAX_GAP_FOR_SPEED_S),
            ("recovery_75", three_quarter_level, _MAX_GAP_AT_LEVEL_S),
        ):
            index = int(((times > start_s) & (smoothed >= level)).argmax())
            if start_size >= level:
                self.response.set_null("the pupil recovers before the light goes off", measure)
            elif not index:
                self.response.set_null("the recovery is not seen", measure)
            elif times[index] - times[index - 1] > max(max_gap_s, self.max_step_s):
                self.response.set_null("a gap hides the recovery", measure)
            elif measure == "dilation_speed":
                values[measure] = float((smoothed[index] - start_size) / (times[index] - start_s))
            else:
                pair = slice(index - 1, index + 1)
                values[measure] = float(np.interp(level, smoothed[pair], times[pair])) - start_s

    def measure_pipr(self) -> None:
        """Set the post-illumination pupil response: the constriction that remains 6 s after the light's offset."""
        if self.duration_s is None and self.response.values.get("time_to_minimum", 0) > _CONSTRICTION_WINDOW_S:
            self.response.set_null("the light's duration is not given", "pipr")
            return
        offsets_s = self.times - (self.duration_s or 0) - _PIPR_DELAY_S
        is_near = np.abs(offsets_s) <= max(_PIPR_HALF_WINDOW_S, self.max_step_s)
        if is_near.sum() < 2 or np.abs(offsets_s).min() > _PIPR_HALF_WINDOW_S / 2 + 0.05:
            self.response.set_null("no size 6 s after the light", "pipr")
        else:
            self.response.values["pipr"] = self.baseline - float(self.sizes[is_near].mean())


def _create_latency_error(onset: str) -> _InvalidTrialError:
    low_s, high_s = _LATENCY_RANGE_S
    return _InvalidTrialError(
        "implausible_latency",
        f"the constriction starts {onset} s, outside {low_s:g} to {high_s:g} s, so check the stimulus time",
    )
