"""An adaptive low-pass filter: it removes the jitter of static landmarks without delaying moving ones."""

from math import exp
from operator import sub

from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema

_STATIC_TIME_CONSTANT_S = 0.2
# Noise levels, in interpupillary distances. A much larger change is treated as motion and passes unfiltered.
_POINT_NOISE = 0.012
_HEAD_NOISE = 0.005
# A saccade of 2 degrees moves both pupils by 0.006 interpupillary distances.
_GAZE_NOISE = 0.0015


def smooth_points(
    previous: list[complex],
    measured: list[complex],
    elapsed_s: float,
    crop_side: float,
    schema: LandmarkSchema = DEFAULT_SCHEMA,
) -> list[complex]:
    """Blend `measured` with `previous`, whose weight falls steeply with point, head and gaze displacement."""
    displacements = list(map(sub, measured, previous))
    scale, exponent = schema.crop_side / crop_side, -elapsed_s / _STATIC_TIME_CONSTANT_S
    head_exponent = exponent * (1 + (abs(sum(displacements)) * scale / (len(displacements) * _HEAD_NOISE)) ** 4)
    point_gain = exponent * (scale / _POINT_NOISE) ** 4
    lag_offsets = [
        displacement * exp(head_exponent + point_gain * abs(displacement) ** 4) for displacement in displacements
    ]
    if schema.pupil_indices:
        # The eyes move together, so their mean change separates a saccade from noise better than either alone.
        right, left = schema.pupil_indices
        gaze_factor = exp(exponent * (abs(displacements[right] + displacements[left]) * scale / (2 * _GAZE_NOISE)) ** 4)
        lag_offsets[right] *= gaze_factor
        lag_offsets[left] *= gaze_factor
    return list(map(sub, measured, lag_offsets))
