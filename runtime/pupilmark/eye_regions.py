"""Upright, stabilized crops of each eye."""

from numbers import Integral
from typing import NamedTuple

from pupilmark.arrays import Array, Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import SIDES
from pupilmark.imaging.conversion import to_pixels
from pupilmark.results import Face

DEFAULT_EYE_REGION_SIZE = 128
_MAX_SIZE = 16384
_SIDE_IN_EYE_DISTANCES = 0.65


class EyeRegion(NamedTuple):
    """The result of `eye_region`."""

    pixels: Pixels
    """uint8, (size, size) for a gray frame or (size, size, 3) for an RGB frame."""
    to_frame: Array
    """The (2, 3) affine matrix from region to frame pixels: `to_frame @ (x, y, 1)`."""


def eye_region(frame: Array, face: Face, side: str, size: int = DEFAULT_EYE_REGION_SIZE) -> EyeRegion:
    """Extract a square, upright crop of one eye at the frame's full resolution.

    The crop is centered between the eye corners, so gaze and blinks do not move it; if the model has no eye outline,
    it is centered on the eye's landmarks. Its side is 0.65 times the distance between the eyes.

    Args:
        frame: the image that `face` is from, in any format that `Landmarker.detect` accepts.
        face: a result of `Landmarker.detect` or `Landmarker.track`.
        side: "right" or "left", from the subject's point of view.
        size: the output's width and height in pixels, from 1 to 16384.

    Returns:
        The named tuple `(pixels, to_frame)`: the crop, and the affine matrix from its pixels to the frame's.

    Raises:
        PupilmarkError: `side` or `size` is invalid, `frame` has an unsupported type, shape or dtype, or the model has
            no landmarks on the eyes.
    """
    if side not in SIDES:
        raise PupilmarkError(f"side is {side!r}; expected 'right' or 'left'")
    if not (isinstance(size, Integral) and 1 <= size <= _MAX_SIZE):
        raise PupilmarkError(f"size is {size!r}; expected an integer pixel count from 1 to {_MAX_SIZE}")
    schema, points = face.schema, xy_to_points(face.points)
    if not schema.eye_center_indices:
        schema.require_roles(("right_eye", "left_eye"), "eye_region")
    center_indices = [outline[::2] for outline in schema.eye_outline_indices] or schema.eye_center_indices
    centers = [complex(points[indices].mean()) for indices in center_indices]
    # In a mirrored image, the right eye is on the right.
    eye_axis = centers[0] - centers[1] if face.mirror else centers[1] - centers[0]
    crop = Crop(centers[SIDES.index(side)], eye_axis * _SIDE_IN_EYE_DISTANCES)
    return EyeRegion(crop.extract(to_pixels(frame), size, keep_color=True), crop.get_affine_matrix(size))
