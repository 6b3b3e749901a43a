"""The yaw of labeled faces, and the shapes that a face can have at any pose, against which labels are validated."""

from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.pose import fit_head_to_labels
from pupilmark.geometry.schema import DEFAULT_SCHEMA, FACE_TEMPLATE, MOUTH_INDICES, NAMES

# Depth from the pupils' plane toward the camera, in interpupillary distances, by suffix of the landmark name. These
# are anatomical, unlike those of `HEAD_TEMPLATE`, which are tuned for angles and would not reproduce a profile's shape.
_DEPTH_BY_SUFFIX = {"brow_outer": -0.15, "brow_inner": 0.2, "eye_outer": -0.13, "eye_inner": -0.03, "nose_tip": 0.5}
_LANDMARK_DEPTHS = np.array(
    [next((depth for suffix, depth in _DEPTH_BY_SUFFIX.items() if name.endswith(suffix)), 0.0) for name in NAMES]
)
_LANDMARK_DEPTHS[MOUTH_INDICES] = 0.05


class PoseGrid(NamedTuple):
    templates: Points
    """(poses, 17): orthographic projections, in frontal pupil distances."""

    @classmethod
    def create(cls, yaw_degrees: Array, pitch_degrees: Array) -> "PoseGrid":
        yaw, pitch = (np.radians(angles).reshape(-1, 1) for angles in np.meshgrid(yaw_degrees, pitch_degrees))
        x = FACE_TEMPLATE.real * np.cos(yaw) + _LANDMARK_DEPTHS * np.sin(yaw)
        depth = _LANDMARK_DEPTHS * np.cos(yaw) - FACE_TEMPLATE.real * np.sin(yaw)
        return cls(x + 1j * (FACE_TEMPLATE.imag * np.cos(pitch) + depth * np.sin(pitch)))


class PoseFit(NamedTuple):
    """The terms of each face's least-squares fit to each pose of a grid."""

    shapes: Points
    """(faces, 17): the points, centered and scaled to a norm of 1; 0 where missing."""
    correlation: Points
    """(faces, poses): its angle is the roll."""
    template_norm: Array
    """(faces, poses): the norm of the centered template, over the points that the face has."""

    @property
    def scores(self) -> Array:
        """(faces, poses): 1 for a perfect fit, whatever the template's size."""
        return np.abs(self.correlation) / self.template_norm

    @property
    def squared_residuals(self) -> Array:
        """(faces, poses): summed over the points, in squared frontal pupil distances."""
        return self.template_norm**2 - np.abs(self.correlation) ** 2


def fit_poses(points: Points, grid: PoseGrid) -> PoseFit:
    """Fit (faces, 17) points, NaN where missing. Each face needs two distinct points."""
    is_known = np.isfinite(points)
    shapes = np.where(is_known, points - np.nanmean(points, axis=1, keepdims=True), 0)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    squared_norm = (
        is_known @ np.abs(grid.templates.T) ** 2 - np.abs(is_known @ grid.templates.T) ** 2 / is_known.sum(1)[:, None]
    )
    return PoseFit(shapes, shapes @ grid.templates.conj().T, np.sqrt(squared_norm))


def estimate_yaw(points: Points) -> Array:
    """Return the absolute `Pose.yaw` of (faces, 17) points; NaN without eyes, nose tip and a mouth corner."""
    fits = [fit_head_to_labels(face_points, DEFAULT_SCHEMA) for face_points in points]
    return np.array([abs(fit.get_pose(mirror=False).yaw) if fit else np.nan for fit in fits])
