"""Close-ups of an eye with exact sizes, drawn independently of the renderer that trains the eye network."""

import cv2
import numpy as np

IRIS_PX, PUPIL_PX = 90, 36
PUPIL_MM = 11.7 * PUPIL_PX / IRIS_PX
EYE_CENTER = 119.5 + 89.5j
_ROWS, _COLUMNS = np.mgrid[:180, :240].astype(np.float32)


def draw_eye(pupil_px=PUPIL_PX, *, iris_level=110, pupil_level=20, upper_lid=0.45, zoom=1, glint=0.06 - 0.05j, seed=0):
    """Return a 240x180 gray eye with a sclera of level 200.

    `upper_lid` is the lid's height above the eye's center and `glint` is the reflection's position, both in iris
    diameters. The lower lid is at -0.5, so that value closes the eye.
    """
    x, y = (_COLUMNS - EYE_CENTER.real) / zoom, (_ROWS - EYE_CENTER.imag) / zoom
    profile = 1 - (x / (1.15 * IRIS_PX)) ** 2
    radius, upper, lower = np.hypot(x, y), -upper_lid * IRIS_PX * profile, 0.5 * IRIS_PX * profile
    image = np.full(x.shape, 200, np.float32)
    for level, inward_distance in (
        (iris_level, IRIS_PX / 2 - radius),
        (pupil_level, pupil_px / 2 - radius),
        (255, 2.5 - np.abs(x + 1j * y - glint * IRIS_PX)),
        (165, np.maximum(np.maximum(upper - y, y - lower), -100 * profile)),
        (60, np.minimum(2 - np.abs(y - upper), 100 * profile)),
    ):
        image += (level - image) * (inward_distance * zoom + 0.5).clip(0, 1)
    noise = np.random.default_rng(seed).normal(0, 2, image.shape)
    return (cv2.GaussianBlur(image, (0, 0), 0.8) + noise).round().clip(0, 255).astype(np.uint8)
