"""Points as complex numbers, x + iy, in image pixels."""

import numpy as np

from pupilmark.arrays import Array, Points


def xy_to_points(xy: Array) -> Points:
    """Convert (..., 2) coordinates to (...) complex points."""
    return xy[..., 0] + 1j * xy[..., 1]


def points_to_xy(points: Points) -> Array:
    return np.stack([points.real, points.imag], axis=-1)


def is_inside_image(points: Points, shape: tuple[int, ...]) -> Array:
    """Return the mask of `points` that lie inside an image of `shape` (height, width, ...). NaN is outside."""
    x, y = points.real, points.imag
    return (x >= -0.5) & (x <= shape[1] - 0.5) & (y >= -0.5) & (y <= shape[0] - 0.5)


def get_resize_offset(scale: complex) -> complex:
    """Return `offset` such that resizing by `scale` maps a point to `point * scale + offset`; 0 is a pixel center."""
    return (0.5 + 0.5j) * (scale - 1)
