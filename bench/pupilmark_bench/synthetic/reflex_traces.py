"""Synthetic pupil traces with a known reflex, noise, drift and blinks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array
from pupilmark.outputs.record_schema import FORMAT_VERSION, FrameRecord

STIMULUS_S, DURATION_S = 2.0, 10.0
ONSET_SHAPES: dict[str, Callable[[Array], Array]] = {
    "corner": lambda x: 1 - np.exp(-x),
    "Gaussian": lambda x: 1 - np.exp(-(x**2)),
    "critically damped": lambda x: 1 - (1 + 2 * x) * np.exp(-2 * x),
}
"""Step responses over time in time constants. The onset fit has templates of these shapes."""
UNSEEN_ONSET_SHAPES: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "smoothstep": lambda x: (unit := (x / 2).clip(max=1)) ** 2 * (3 - 2 * unit),
    "Hill": lambda x: x**2 / (0.7 + x**2),
}
"""Shapes that the onset fit has no template for, and that none of its settings was chosen on."""


class ReflexTrace(NamedTuple):
    times: Array
    diameters_mm: Array
    latency_s: float
    amplitude_mm: float
    peak_speed_mm_s: float


def create_reflex_trace(
    shape: Callable[[Array], Array], seed: int, noise_mm: float = 0.02, fps: float = 30
) -> ReflexTrace:
    """Return a reflex of 20 to 40% to a flash at `STIMULUS_S`, on a baseline that drifts by up to 0.15 mm/s."""
    rng = np.random.default_rng(seed)
    baseline_mm, fraction, latency_s, time_constant_s, recovery_s, drift_mm_s = rng.uniform(
        (4, 0.2, 0.2, 0.25, 1.5, -0.15), (7, 0.4, 0.32, 0.45, 3, 0.15)
    )
    fine_times = np.arange(0, DURATION_S + 1, 0.001)
    elapsed_s = (fine_times - STIMULUS_S - latency_s).clip(min=0)
    response = shape(elapsed_s / time_constant_s) * np.exp(-elapsed_s / recovery_s)
    drift_mm = drift_mm_s * (fine_times - STIMULUS_S).clip(max=3)
    curve = baseline_mm * (1 - fraction * response / response.max()) + drift_mm
    times = (np.arange(round(DURATION_S * fps)) + rng.uniform()) / fps
    return ReflexTrace(
        times,
        np.interp(times, fine_times, curve) + rng.normal(0, noise_mm, len(times)),
        float(latency_s),
        float(np.interp(STIMULUS_S - 0.5, fine_times, curve) - curve[fine_times < STIMULUS_S + 3].min()),
        float(-np.diff(curve).min() / 0.001),
    )


def create_steady_trace(seed: int, fps: float = 30) -> tuple[Array, Array]:
    """Return the times and diameters (mm) of a pupil that does not react, with one blink (NaN) near `STIMULUS_S`.

    The blink lasts 2 to 8 frames, and 1 to 3 frames on each side of it are 5 to 20% too small.
    """
    rng = np.random.default_rng(seed)
    baseline_mm, noise_mm, drift_mm_s, blink_s, edge_error = rng.uniform(
        (3, 0.005, -0.15, -0.5, 0.05), (7, 0.06, 0.15, 2.5, 0.2)
    )
    times = np.arange(round(DURATION_S * fps)) / fps
    diameters = baseline_mm + drift_mm_s * (times - STIMULUS_S) + rng.normal(0, noise_mm, len(times))
    start = round((STIMULUS_S + blink_s) * fps)
    end, edge_count = start + rng.integers(2, 9), rng.integers(1, 4)
    diameters[start - edge_count : end + edge_count] *= 1 - edge_error
    diameters[start:end] = np.nan
    return times, diameters


def create_records(source: str, times: Array, diameters_mm: Array) -> list[FrameRecord]:
    """Return the records of a close-up, in which a NaN diameter is a closed eye."""
    closed_eye = {"open": False, "reason": "closed"}
    return [
        FrameRecord(
            FORMAT_VERSION,
            source,
            index,
            time_s,
            eye=closed_eye if math.isnan(size) else {"open": True, "reason": None, "pupil_diameter_mm": size},
        )
        for index, (time_s, size) in enumerate(zip(times.tolist(), diameters_mm.tolist(), strict=True))
    ]
