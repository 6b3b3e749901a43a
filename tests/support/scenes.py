"""Synthetic video for the tracking tests: heads cropped from the portraits, over a generated background."""

from functools import cache

import cv2
import numpy as np

from pupilmark import read_image
from pupilmark.verification.sample_inputs import PORTRAITS

_NOISE_MARGIN_PX = 32


def count_runs(runner):
    """Return a list to which the row count of each call of `runner.run` is appended."""
    row_counts, run = [], runner.run
    runner.run = lambda pixels: row_counts.append(len(pixels)) or run(pixels)
    return row_counts


@cache
def draw_room(height, width):
    """Gray rectangles of many sizes, which give a moving camera edges everywhere."""
    rng, room = np.random.default_rng(0), np.full((height, width), 120, np.uint8)
    for size in np.geomspace(width / 3, 12, 300):
        x, y, box_width, box_height = (rng.random(4) * (width, height, size, size)).astype(int)
        room[y : y + box_height, x : x + box_width] = rng.integers(60, 190)
    return cv2.GaussianBlur(room, (0, 0), 1.5)


@cache
def _extract_head(person, side):
    portrait, size = PORTRAITS[person % len(PORTRAITS)], 2 * side
    head, mask = (
        portrait.crop.transform(factor=2).extract(read_image(portrait.path), size),
        np.zeros((size, size), np.uint8),
    )
    cv2.ellipse(mask, (side, side), (round(0.6 * side), round(0.8 * side)), 0, 0, 360, 1, -1)
    return (head if person < len(PORTRAITS) else head[:, ::-1].copy()), mask


def paste_head(frame, person, center, side):
    """Persons 0 and 1 are the portraits, and 2 and 3 their mirror images. `side` is the face crop's, in pixels."""
    left, top = round(center.real) - side, round(center.imag) - side
    cv2.copyTo(*_extract_head(person, side), frame[top : top + 2 * side, left : left + 2 * side])


@cache
def _generate_noise(height, width):
    shape = height + _NOISE_MARGIN_PX, width + _NOISE_MARGIN_PX
    return np.random.default_rng(0).normal(0, 3, shape).round().astype(np.int8)


def add_sensor_noise(frame, rng):
    (height, width), (top, left) = frame.shape, rng.integers(_NOISE_MARGIN_PX, size=2)
    return cv2.add(frame, _generate_noise(height, width)[top : top + height, left : left + width], dtype=cv2.CV_8U)
