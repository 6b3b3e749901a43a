"""Soft-edged drawing primitives on float32 images. A grid holds each pixel's position as x + iy."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Points

# OpenCV draws at integer coordinates, with this many fractional bits.
_SUBPIXEL_BITS = 3


def create_pixel_grid(height: int, width: int) -> Points:
    return (np.arange(width) + 1j * np.arange(height)[:, None]).astype(np.complex64)


def compute_ramp(signed_distance: Array, width: float) -> Array:
    """Ramp from 0 to 1 over `width`. It is 0.5 where `signed_distance` is 0, so `width` does not shift the edge."""
    return (signed_distance * np.float32(1 / width) + 0.5).clip(0, 1)


def compute_band(distance: Array, width: float) -> Array:
    """Return 1 where `distance` is 0, falling to 0 at `width` on both sides."""
    return (1 - (distance * np.float32(1 / width)) ** 2).clip(min=0)


def blend(background: Array, foreground: Array | float, alpha: Array) -> Array:
    return background + (foreground - background) * alpha


def sample_smooth_noise(rng: Generator, shape: tuple[int, ...], knot_count: int, amplitude: float) -> Array:
    """Return a gain field of `shape` with a mean of 1 and a standard deviation of `amplitude`."""
    knots = 1 + rng.standard_normal((knot_count, knot_count), np.float32) * np.float32(amplitude)
    return _get_cubic_basis(knot_count, shape[0]) @ knots @ _get_cubic_basis(knot_count, shape[1]).T


@cache
def _get_cubic_basis(knot_count: int, length: int) -> Array:
    """Return the (length, knot_count) matrix of cubic interpolation, which is faster to apply than `cv2.resize`."""
    return cv2.resize(np.eye(knot_count, dtype=np.float32), (knot_count, length), interpolation=cv2.INTER_CUBIC)


def sample_offset(rng: Generator, sigma: float) -> complex:
    return complex(*rng.normal(0, sigma, 2))


def draw_disk(mask: Array, center: complex, radius: float, level: float) -> None:
    """Draw an antialiased disk into the uint8 `mask`, in place."""
    scale = 1 << _SUBPIXEL_BITS
    position = int(center.real * scale), int(center.imag * scale)
    cv2.circle(mask, position, int(radius * scale), (int(level),), -1, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_polylines(shape: tuple[int, ...], vertices: Points, thickness: int = 1) -> Array:
    """Return a uint8 mask of `shape` with an antialiased line through each row of `vertices`."""
    mask, scaled = np.zeros(shape, np.uint8), vertices * (1 << _SUBPIXEL_BITS)
    lines = list(np.stack([scaled.real, scaled.imag], axis=2).astype(np.int32))
    cv2.polylines(mask, lines, False, (255,), thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    return mask
