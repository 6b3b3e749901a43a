"""The onset of a constriction: a sloping line, then a falling curve (after Bos, 1991).

A single curve is biased when its shape is wrong: a parabola from a corner reads a gradual onset 60 ms late. So every
template of a family of step responses is fitted at every onset time, and the fits are averaged by their likelihood.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array

_TEMPLATE_STEP_S, _TEMPLATE_DURATION_S = 0.001, 2.0
_TIME_CONSTANTS_S = np.geomspace(0.08, 1.1, 32)
_ONSET_STEP_S, _ONSET_SEARCH_S = 0.005, 0.45
# The templates are a discrete set, so a residual under this fraction of the fall is no evidence for one of them.
_MIN_RESIDUAL_FRACTION = 0.002
_TAIL_PROBABILITY = 0.01
_LINE_STARTS_S, _LINE_END_S, _MIN_LINE_SAMPLES = (-np.inf, -0.6, -0.35, -0.15), 0.15, 6
# The Durbin-Watson statistic of the line's residuals is 2 for white noise, and near 0 for a curve.
_MIN_DURBIN_WATSON = 1.0


class OnsetFit(NamedTuple):
    """Sizes are in the unit of the fitted samples."""

    onset_s: float
    uncertainty_s: float
    """Half the width of the 98% credible interval around `onset_s`."""
    peak_speed: float
    """The fastest decrease in size, per second."""
    drift: float
    """The slope of the line, per second."""


@cache
def _create_templates() -> tuple[Array, Array, Array]:
    """Return the (time steps, templates) responses, their running maximum slopes, and their log priors."""
    x = np.arange(0, _TEMPLATE_DURATION_S, _TEMPLATE_STEP_S) / _TIME_CONSTANTS_S[:, None]
    shapes_and_priors = [
        (1 - np.exp(-x), 1.0),  # first order: starts at full speed
        (np.exp(-0.25 * x) - np.exp(-x), 0.2),  # the same, with the early recovery that follows a flash
        (1 - (10 * np.exp(-x) - np.exp(-10 * x)) / 9, 0.01),  # overdamped second order
        (1 - (4 * np.exp(-x) - np.exp(-4 * x)) / 3, 0.03),
        (1 - (1 + 2 * x) * np.exp(-2 * x), 1.0),  # critically damped second order
        (1 - np.exp(-(x**2)), 1.0),
        ((1 - np.cos(np.minimum(1.7 * x, np.pi))) / 2, 1.0),
        (1 - (1 + 3 * x + 4.5 * x**2) * np.exp(-3 * x), 0.1),  # third order
    ]
    templates = np.concatenate([shape for shape, _ in shapes_and_priors])
    peak_slopes = np.maximum.accumulate(np.gradient(templates, _TEMPLATE_STEP_S, axis=1), axis=1)
    log_priors = np.log([prior for _, prior in shapes_and_priors], dtype=np.float32).repeat(len(_TIME_CONSTANTS_S))
    return np.ascontiguousarray(templates.T, np.float32), np.ascontiguousarray(peak_slopes.T, np.float32), log_priors


def _find_line_start(times: Array, sizes: Array) -> int:
    """Return the index from which the baseline is straight. Hippus would bias a line through all of it."""
    end, first = int(np.searchsorted(times, _LINE_END_S)), 0
    for start in np.searchsorted(times, _LINE_STARTS_S).tolist():
        if end - start < _MIN_LINE_SAMPLES or times[start] == times[end - 1]:
            break
        first, line_times, line_sizes = start, times[start:end], sizes[start:end]
        residuals = line_sizes - np.polyval(np.polyfit(line_times, line_sizes, 1), line_times)
        if np.square(np.diff(residuals)).sum() >= _MIN_DURBIN_WATSON * np.square(residuals).sum():
            break
    return first


def fit_onset(times: Array, sizes: Array, latest_onset_s: float) -> OnsetFit:
    """Fit `sizes`, which run from the baseline through most of the constriction.

    `times` are sorted seconds from the stimulus, evenly spaced or not. The onset is before `latest_onset_s`.
    """
    first = _find_line_start(times, sizes)
    times, sizes = times[first:], sizes[first:]
    templates, peak_slopes, log_priors = _create_templates()
    onsets = latest_onset_s - np.arange(_ONSET_STEP_S, _ONSET_SEARCH_S, _ONSET_STEP_S)
    # Projecting out the line leaves one linear coefficient per fit, which has a closed form.
    line_basis, line_scale = np.linalg.qr(np.stack([np.ones(len(times)), times], axis=1))
    residuals = sizes - line_basis @ (line_basis.T @ sizes)
    is_after = times > onsets[-1]
    steps = np.rint((times[is_after] - onsets[:, None]) / _TEMPLATE_STEP_S).astype(int).clip(0, len(templates) - 1)
    responses = templates[steps]  # (onsets, samples, templates)
    products = np.column_stack([residuals, line_basis])[is_after].T.astype(np.float32) @ responses
    norms = np.einsum("ost,ost->ot", responses, responses) - products[:, 1] ** 2 - products[:, 2] ** 2
    amplitudes = (-products[:, 0] / norms.clip(min=1e-6)).clip(min=0)
    squared_errors = (float(residuals @ residuals) + amplitudes * products[:, 0]).clip(min=0)
    squared_errors += len(times) * (_MIN_RESIDUAL_FRACTION * float(np.ptp(sizes))) ** 2 + 1e-12

    log_weights = log_priors - (len(times) - 3) / 2 * np.log(squared_errors)
    weights = np.exp((log_weights - log_weights.max()).clip(min=-50))  # denormal numbers are slow
    weights /= weights.sum()
    onset_weights = weights.sum(axis=1, dtype=float)
    # If two shapes both fit, the middle of the credible interval has a smaller worst error than the mean.
    last_s, first_s = np.interp(
        [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], onset_weights.cumsum() - onset_weights / 2, onsets
    )
    drift = (line_basis[:, 1] @ sizes + (weights * amplitudes * products[:, 2]).sum()) / line_scale[1, 1]
    return OnsetFit(
        float(first_s + last_s) / 2,
        float(last_s - first_s) / 2,
        float((weights * amplitudes * peak_slopes[steps[:, -1]]).sum() - drift),
        float(drift),
    )
