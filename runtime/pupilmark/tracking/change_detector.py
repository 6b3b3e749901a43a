"""Finds the pixels of a video that changed for a reason other than sensor noise or the camera's movement."""

import cv2
import numpy as np

from pupilmark.arrays import Pixels

_MIN_CHANGE_LEVELS = 5
# Below this fraction of changed pixels, the camera is assumed to be static.
_MIN_MOVING_FRACTION = 0.01
_MAX_SHIFT_FRACTION = 0.25
_SHIFT_STEPS_PX = (6, 2, 1)
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


class ChangeDetector:
    """Compares small gray frames with a reference.

    While the camera is static, the reference is updated only where it changed, so that slow changes accumulate.
    """

    def __init__(self, first_frame: Pixels) -> None:
        self._reference = _denoise(first_frame)

    def update(self, frame: Pixels) -> tuple[Pixels, complex]:
        """Return the mask of changed pixels (0 or 1), and how far the whole scene moved, in pixels."""
        frame, shift_x, shift_y = _denoise(frame), 0, 0
        mask = _compare_images(self._reference, frame)
        if cv2.countNonZero(mask) > _MIN_MOVING_FRACTION * mask.size:
            shift_x, shift_y = _estimate_shift(self._reference, frame)
        if shift_x or shift_y:
            overlap = _crop_to_overlap(self._reference, shift_x, shift_y)
            borders = max(shift_y, 0), max(-shift_y, 0), max(shift_x, 0), max(-shift_x, 0)
            mask = _compare_images(cv2.copyMakeBorder(overlap, *borders, cv2.BORDER_REPLICATE), frame)
            self._reference = frame  # an older reference would accumulate uncompensated rotation and zoom
        else:
            cv2.copyTo(frame, cv2.dilate(mask, _NEIGHBORHOOD), self._reference)
        return mask, complex(shift_x, shift_y)


def _denoise(frame: Pixels) -> Pixels:
    return cv2.GaussianBlur(frame, (3, 3), 0)


def _compare_images(first: Pixels, second: Pixels) -> Pixels:
    """Return 1 where either image is outside the other's 3x3 intensity range; this tolerates a 1-pixel misalignment."""
    excesses = [
        cv2.max(
            cv2.subtract(image, cv2.dilate(other, _NEIGHBORHOOD)), cv2.subtract(cv2.erode(other, _NEIGHBORHOOD), image)
        )
        for image, other in ((first, second), (second, first))
    ]
    return cv2.threshold(cv2.max(excesses[0], excesses[1]), _MIN_CHANGE_LEVELS, 1, cv2.THRESH_BINARY)[1]


def _estimate_shift(previous: Pixels, current: Pixels) -> tuple[int, int]:
    """Return the integer translation (x, y) that minimizes the mean absolute difference, by diamond search."""
    height, width = previous.shape
    costs: dict[tuple[int, int], float] = {}

    def compute_cost(shift: tuple[int, int]) -> float:
        x, y = shift
        if abs(x) > width * _MAX_SHIFT_FRACTION or abs(y) > height * _MAX_SHIFT_FRACTION:
            return np.inf
        if shift not in costs:
            first, second = _crop_to_overlap(previous, x, y)[::2], _crop_to_overlap(current, -x, -y)[::2]
            costs[shift] = cv2.norm(first, second, cv2.NORM_L1) / first.size
        return costs[shift]

    best = 0, 0
    for step in _SHIFT_STEPS_PX:
        while True:
            x, y = best
            best = min((best, (x - step, y), (x + step, y), (x, y - step), (x, y + step)), key=compute_cost)
            if best == (x, y):
                break
    return best


def _crop_to_overlap(image: Pixels, shift_x: int, shift_y: int) -> Pixels:
    """Return the part of `image` that stays in the frame when it is shifted."""
    height, width = image.shape
    return image[max(-shift_y, 0) : height - max(shift_y, 0), max(-shift_x, 0) : width - max(shift_x, 0)]
