"""Subpixel fit of an ellipse to an edge, from intensity profiles along rays that cross it. Serves pupil and iris.

The arrays are so small that the cost is the number of NumPy calls. So the linear steps are precomputed matrices, and
both eyes go through each call together.
"""

import cmath
import math
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.ellipse import Ellipse

RAY_COUNT, _SAMPLES_PER_RAY = 32, 10
RAY_DIRECTIONS = np.exp(2j * np.pi * np.arange(RAY_COUNT) / RAY_COUNT)
"""(rays,) unit vectors, measured from the ellipse's major axis."""
BLACK_LEVEL = 8
"""Added to an intensity before dividing by it, since sensor noise does not vanish in the dark."""
OUTSIDE_IMAGE_LEVEL = 1e4
"""The value of samples outside the image. It is so large that a ray with one gets no weight."""

_COS, _SIN, _RAY_OFFSETS = np.broadcast_arrays(
    RAY_DIRECTIONS.real, RAY_DIRECTIONS.imag, np.linspace(-1, 1, _SAMPLES_PER_RAY)[:, None]
)
# (5, samples * rays): maps the two semi-axes, the two scaled by the ray half-length, and the center to sample
# positions.
_SAMPLE_GRID = np.stack(
    [_COS, _SIN, _COS * _RAY_OFFSETS, _SIN * _RAY_OFFSETS, np.ones_like(_COS)], dtype=np.float32
).reshape(5, -1)

# A small change of an ellipse moves its outline by five harmonics: one for the radius, and two each for the center and
# the flattening.
_HARMONICS = np.stack(
    [np.ones(RAY_COUNT), _COS[0], _SIN[0], (RAY_DIRECTIONS**2).real, (RAY_DIRECTIONS**2).imag], axis=1
)
_HARMONIC_PRODUCTS = (_HARMONICS[:, :, None] * _HARMONICS[:, None]).reshape(RAY_COUNT, -1)


def _build_ray_features() -> Array:
    """Return the (features, samples) matrix of a ray's linear features."""
    samples = np.eye(_SAMPLES_PER_RAY)
    inside, outside = samples[:2].mean(axis=0), samples[-2:].mean(axis=0)
    end_slopes = samples[2] - samples[0] + samples[-1] - samples[-3]
    imbalance = (outside + inside - 2 / _SAMPLES_PER_RAY) * _SAMPLES_PER_RAY / (_SAMPLES_PER_RAY - 1)
    return np.array([inside, outside - inside, end_slopes, imbalance, *np.diff(samples, axis=0)])


_RAY_FEATURES = _build_ray_features()
_EXCESS_VARIATION_WEIGHTS = np.array([0.0, -1, 0, 0] + [1] * (_SAMPLES_PER_RAY - 1))
_EPSILON = 1e-9


class Patch(NamedTuple):
    """One channel of an image region. Its pixel `z` is at `z * step + origin` in the image."""

    levels: Array
    origin: complex
    step: int

    @classmethod
    def extract(cls, image: Pixels, channel: int, center: complex, radius: float, max_step: float) -> "Patch":
        """Extract `center` ± `radius`, clipped to `image`, averaging blocks of at most `max_step` pixels a side."""
        height, width = image.shape[:2]
        step = max(min(int(max_step), height, width), 1)
        left, top = int((center.real - radius) / step) - 1, int((center.imag - radius) / step) - 1
        count = int(2 * radius / step) + 4
        right, bottom = min(max(left + count, 1), width // step), min(max(top + count, 1), height // step)
        left, top = min(max(left, 0), right - 1), min(max(top, 0), bottom - 1)
        region = image[top * step : bottom * step, left * step : right * step]
        levels: Array = (region if image.ndim == 2 else region[..., channel]).astype(np.float32)
        if step > 1:
            levels = cv2.resize(levels, (right - left, bottom - top), interpolation=cv2.INTER_AREA)
        return cls(levels, complex(left, top) * step + (step - 1) * (0.5 + 0.5j), step)

    def sample(self, ellipse: Ellipse, scale: float, grid: Array) -> Array:
        """Return the (1, n) intensities at a `grid` of the form of `_SAMPLE_GRID`, whose offsets `scale` multiplies."""
        major = cmath.rect(ellipse.major / (2 * self.step), ellipse.radians)
        minor = major * (1j * math.exp(-abs(ellipse.flattening)))
        center = (ellipse.center - self.origin) / self.step
        xy = np.array(
            (
                (major.real, minor.real, major.real * scale, minor.real * scale, center.real),
                (major.imag, minor.imag, major.imag * scale, minor.imag * scale, center.imag),
            ),
            np.float32,
        ).dot(grid)
        return cv2.remap(
            self.levels, xy[:1], xy[1:], cv2.INTER_LINEAR, None, cv2.BORDER_CONSTANT, (OUTSIDE_IMAGE_LEVEL,)
        )


class RayProfiles(NamedTuple):
    """The rays across the outlines of several ellipses. Each array is (ellipses, rays)."""

    levels: Array
    """(ellipses, 3, rays): the intensity inside; the step from inside to outside; and the part of that step which
    lies in the outer fifth of the ray at either end, which is 0 for a sharp edge."""
    offsets: Array
    """The edge's distance outside the outline, in ray half-lengths."""
    excess_variation: Array
    """The total variation beyond that of one monotonic step. Glints, lashes and noise cause it."""


def measure_rays(patches: Sequence[Patch], ellipses: Sequence[Ellipse], half_lengths: Sequence[float]) -> RayProfiles:
    """Measure rays that run from `half_lengths` radii inside each ellipse's outline to as far outside it."""
    samples = np.array(list(map(Patch.sample, patches, ellipses, half_lengths, repeat(_SAMPLE_GRID))), np.float64)
    features = _RAY_FEATURES @ samples.reshape(-1, _SAMPLES_PER_RAY, RAY_COUNT)
    steps = features[:, 1]
    # A ray's mean intensity gives the fraction of it that is inside the edge, regardless of blur.
    offsets = np.minimum(np.maximum(features[:, 3] / (steps + _EPSILON), -1.0), 1.0)
    return RayProfiles(features[:, :3], offsets, _EXCESS_VARIATION_WEIGHTS @ np.abs(features))


def solve_harmonics(offsets: Array, variances: Array, prior_precision: Array) -> tuple[Array, Array, Array]:
    """Fit the five harmonics to (ellipses, rays) `offsets` with `variances`, by weighted least squares.

    Lengths are in ray half-lengths. `prior_precision` is (25,), for a prior of no change.
    Returns (ellipses, 5) amplitudes, (ellipses, rays) residuals and (ellipses, 5, 5) precision matrices.
    """
    weights = np.reciprocal(variances)
    precisions = (weights.dot(_HARMONIC_PRODUCTS) + prior_precision).reshape(-1, 5, 5)
    amplitudes = (weights * offsets).dot(_HARMONICS)
    for precision, column in zip(precisions, amplitudes[..., None], strict=True):
        cv2.solve(precision, column, column, cv2.DECOMP_CHOLESKY)
    return amplitudes, offsets - amplitudes.dot(_HARMONICS.T), precisions


def deform_ellipse(ellipse: Ellipse, amplitudes: Sequence[float], half_length: float) -> Ellipse:
    """Apply the five harmonics' `amplitudes`, given in ray half-lengths along the ellipse's own axes."""
    log_scale, x, y, flattening_x, flattening_y = amplitudes
    rotation = cmath.rect(1, ellipse.radians)
    flattening = ellipse.flattening + 2 * half_length * complex(flattening_x, flattening_y) * rotation * rotation
    major = ellipse.major * math.exp(log_scale * half_length + (abs(flattening) - abs(ellipse.flattening)) / 2)
    return Ellipse(ellipse.center + complex(x, y) * rotation * (half_length * ellipse.major / 2), major, flattening)
