"""Draws landmarks and eye ellipses on an image."""

from collections.abc import Iterable

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.points import xy_to_points
from pupilmark.imaging.conversion import to_pixels
from pupilmark.results import Eye, Face

GREEN, YELLOW, RED = (0, 255, 120), (255, 220, 0), (255, 60, 60)
_FRACTION_BITS = 4  # OpenCV takes subpixel coordinates as fixed-point integers
_MIN_CONFIDENCE = 0.5
_DENSE_POINT_COUNT = 24  # with more landmarks, the dots shrink so that they do not merge


def draw_faces(image: Array, faces: Iterable[Face], eye: Eye | None = None) -> Pixels:
    """Draw landmarks, face ids and measured eye ellipses on a copy of `image`.

    Pupils are yellow and other landmarks green. A landmark with a confidence below 0.5 is a red ring. An iris ellipse
    is red if its pupil size was rejected.

    Args:
        image: the image that the results are from, in any format that `Landmarker.detect` accepts.
        faces: results of `Landmarker.detect` or `Landmarker.track`.
        eye: a result of `Landmarker.measure_eye`, for a close-up.

    Returns:
        A new (height, width, 3) uint8 RGB array.

    Raises:
        PupilmarkError: `image` has an unsupported type, shape or dtype.
    """
    canvas = copy_as_rgb(to_pixels(image))
    if eye:
        _draw_ellipses(canvas, eye)
    for face in faces:
        for face_eye in face.eyes.values():
            _draw_ellipses(canvas, face_eye)
        extent = float(np.ptp(face.points, axis=0).max())
        pupil_indices = face.schema.pupil_indices
        # A dot would hide a pupil's outline.
        outlined = [index for index, eye in zip(pupil_indices, face.eyes.values(), strict=False) if eye.get("pupil")]
        radius = max(1.0, extent / 70 / max(1.0, len(face.points) / _DENSE_POINT_COUNT) ** 0.5)
        for index, point in enumerate(xy_to_points(face.points).tolist()):
            if index not in outlined:
                is_confident = face.confidence[index] >= _MIN_CONFIDENCE
                color = RED if not is_confident else YELLOW if index in pupil_indices else GREEN
                draw_dot(canvas, point, radius, color, filled=is_confident)
        label_position = (face.points.min(axis=0) - (0, extent / 10)).astype(int).tolist()
        font_scale = max(0.4, extent / 250)
        cv2.putText(canvas, f"#{face.id}", label_position, cv2.FONT_HERSHEY_SIMPLEX, font_scale, GREEN, 1, cv2.LINE_AA)
    return canvas


def copy_as_rgb(pixels: Pixels) -> Pixels:
    """Return a new RGB array, even if `pixels` is already RGB."""
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels.copy()


def draw_dot(canvas: Pixels, point: complex, radius: float, color: tuple[int, int, int], filled: bool = True) -> None:
    x, y, size = (round(value * (1 << _FRACTION_BITS)) for value in (point.real, point.imag, radius))
    cv2.circle(canvas, (x, y), size, color, -1 if filled else 1, cv2.LINE_AA, _FRACTION_BITS)


def _draw_ellipses(canvas: Pixels, eye: Eye) -> None:
    for outline, color in ((eye.get("iris"), RED if eye.get("reason") else GREEN), (eye.get("pupil"), YELLOW)):
        if outline:
            shape = (outline["x"], outline["y"]), (outline["major"], outline["minor"]), outline["degrees"]
            cv2.ellipse(canvas, shape, color, 1, cv2.LINE_AA)
