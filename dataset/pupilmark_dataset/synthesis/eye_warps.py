"""Image warps that shift the gaze and close the eyelids.

The faces with pupil labels look into the camera with open eyes. Without these warps, a network could predict the eye
center for every pupil at no loss.
"""

from collections.abc import Callable

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, PUPIL_INDICES

# Lengths are in the eye's own frame: the corners are at -1 and 1, and y points down.
_IRIS_RADIUS = 0.36
_MAX_GAZE_OFFSET = 0.55
_LASH_HEIGHT = 0.15
_LID_FOLD_HEIGHT = 0.6


class _EyeFrame:
    def __init__(self, points: Points, side: int) -> None:
        outer, self.upper, inner, self.lower = EYE_OUTLINE_INDICES[side]
        self.center = (points[outer] + points[inner]) / 2
        self.axis = (points[inner] - points[outer]) / 2 * (-1 if side else 1)
        self.local_points = (points - self.center) / self.axis
        self.top, self.bottom = self.local_points[self.upper].imag, self.local_points[self.lower].imag

    def warp(self, pixels: Pixels, get_source: Callable[[Array, Array], Points]) -> None:
        """Resample the pixels around the eye in place. `get_source(x, y)` is the inverse map, in the eye's frame."""
        radius = abs(self.axis) * 1.5
        left, right = np.clip([self.center.real - radius, self.center.real + radius + 1], 0, pixels.shape[1]).astype(
            int
        )
        top, bottom = np.clip([self.center.imag - radius, self.center.imag + radius + 1], 0, pixels.shape[0]).astype(
            int
        )
        if left == right or top == bottom:
            return
        grid = (np.arange(left, right) + 1j * np.arange(top, bottom)[:, None] - self.center) / self.axis
        source = (get_source(grid.real, grid.imag) * self.axis + self.center).astype(np.complex64)
        pixels[top:bottom, left:right] = cv2.remap(
            pixels, source.real.copy(), source.imag.copy(), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )


def shift_gaze(pixels: Pixels, points: Points, side: int, shift: float) -> None:
    """Move an iris to the image's right by `shift` half eye widths. Modifies `pixels` and `points` in place."""
    eye = _EyeFrame(points, side)
    start = eye.local_points[PUPIL_INDICES[side]].real
    if abs(start) > _MAX_GAZE_OFFSET:
        return
    end = float(np.clip(start + shift, -_MAX_GAZE_OFFSET, _MAX_GAZE_OFFSET))

    def get_source(x: Array, y: Array) -> Points:
        x_weight = np.interp(x, [-1, end - _IRIS_RADIUS, end + _IRIS_RADIUS, 1], [0, 1, 1, 0])
        y_weight = np.interp(y, [eye.top - 0.25, eye.top, eye.bottom, eye.bottom + 0.2], [0, 1, 1, 0])
        return x - (end - start) * x_weight * y_weight + 1j * y

    eye.warp(pixels, get_source)
    points[PUPIL_INDICES[side]] += (end - start) * eye.axis


def close_eyelid(pixels: Pixels, points: Points, side: int, fraction: float) -> None:
    """Lower the upper eyelid over `fraction` of the opening. Modifies `pixels` and `points` in place."""
    eye = _EyeFrame(points, side)
    drop = fraction * max(eye.bottom - eye.top, 0)

    def get_source(x: Array, y: Array) -> Points:
        arch = (1 - x**2).clip(min=0)
        edge = (eye.top + drop) * arch
        # The lashes move rigidly, the skin above them stretches, and the eyeball is occluded, not compressed.
        stretch = ((y - (eye.top * arch - _LID_FOLD_HEIGHT)) / (_LID_FOLD_HEIGHT + drop * arch - _LASH_HEIGHT)).clip(
            0, 1
        )
        covered = ((edge - y) * abs(eye.axis) + 0.5).clip(0, 1)
        return x + 1j * (y - drop * arch * stretch * covered)

    eye.warp(pixels, get_source)
    points[eye.upper] += 1j * drop * eye.axis
