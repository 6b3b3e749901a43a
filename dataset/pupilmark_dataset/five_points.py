"""Five-point labels and face boxes, as in Wang, Zhang and Zhao's low-resolution report (section 5.1)."""

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.schema import (
    EYE_OUTLINE_INDICES,
    LANDMARK_INDEX,
    MOUTH_INDICES,
    PUPIL_INDICES,
)
from pupilmark_dataset.labels import FaceAnnotation

BOX_MARGIN, BOX_MARGIN_JITTER = 0.10, 0.02
_NOSE_AND_MOUTH = [LANDMARK_INDEX["nose_tip"], *MOUTH_INDICES]
# An ibug eye has two points on each eyelid, so these weights give the mean of its six points.
_OUTLINE_WEIGHTS = np.array([1, 2, 1, 2]) / 6
# The bounding square of the 68 points, in crop sides and in the crop's frame, averaged over 300W's training faces.
_TYPICAL_SHIFT, _TYPICAL_SIDE = 0.109j, 0.909


def get_five_point_labels(face: FaceAnnotation) -> tuple[Points, Array]:
    """Return the (5,) points in the order of `FIVE_POINT_SCHEMA.names`, and their (5,) supervision mask."""
    points = to_five_points(face.points)
    return points, np.r_[np.isfinite(points[:2]), face.supervised_mask[_NOSE_AND_MOUTH]]


def to_five_points(points: Points) -> Points:
    """Convert (17,) landmarks to (5,). An eye is the center of its outline, or its pupil if it has no outline."""
    eye_centers = points[EYE_OUTLINE_INDICES] @ _OUTLINE_WEIGHTS
    return np.r_[np.where(np.isfinite(eye_centers), eye_centers, points[PUPIL_INDICES]), points[_NOSE_AND_MOUTH]]


def compute_face_box(face: FaceAnnotation, margin: float = BOX_MARGIN) -> Crop:
    """Return the upright bounding square of the landmarks, padded on each edge by `margin` of its side."""
    if not face.extent:
        return estimate_face_box(face.crop, margin)
    top_left, bottom_right = face.extent
    return Crop(
        (top_left + bottom_right) / 2,
        max((bottom_right - top_left).real, (bottom_right - top_left).imag) * (1 + 2 * margin),
    )


def estimate_face_box(crop: Crop, margin: float = BOX_MARGIN) -> Crop:
    """Return the typical face box for `crop`, padded on each edge by `margin` of its side."""
    return Crop(crop.transform(_TYPICAL_SHIFT).center, abs(crop.side) * _TYPICAL_SIDE * (1 + 2 * margin))
