"""Head pose and face box, from a scaled orthographic fit of a 3D face template to the landmarks of any schema.

The template's x points to the image's right, y down and z toward the camera, in interpupillary distances from the
midpoint of the pupils.
"""

import cmath
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.geometry.schema import LandmarkSchema, get_mirrored_name

HeadTemplate = Mapping[str, tuple[float, float, float, float]]
"""For each role on the left side or the midline: its x, y and z, and its weight in the fit."""

# `pupilmark_bench.studies.head_pose --fit` prints both constants. The template has no pupils and no eyelids, so that
# gaze and blinks do not change the pose.
HEAD_TEMPLATE: HeadTemplate = {
    "left_brow_outer": (0.933, -0.166, -0.184, 0.831),
    "left_brow_inner": (0.192, -0.278, 0.2, 1.164),
    "left_eye_outer": (0.706, 0.041, -0.088, 1.285),
    "left_eye_inner": (0.306, 0.05, 0.073, 0.955),
    "nose_tip": (0.0, 0.483, 0.776, 0.832),
    "mouth_left": (0.44, 1.011, 0.116, 0.852),
}
FACE_ELLIPSOID = (0.48, -0.59, 1.05, 1.36, 0.96)
"""The ellipsoid whose outline is the face's: its center's y and z, and its radii along x, y and z."""
_MIN_SQUARED_AREA = 1e-9  # collinear points give 0, apart from rounding


class Pose(NamedTuple):
    """The head's rotation in degrees. All three are 0 for an upright head that faces the camera.

    Attributes:
        yaw: positive when the head turns to the subject's left, from -90 to 90.
        pitch: positive when the head tilts up.
        roll: positive when the head tilts toward the subject's left shoulder, from -180 to 180.
    """

    yaw: float
    pitch: float
    roll: float


class Box(NamedTuple):
    """An axis-aligned rectangle in image pixels. (`x`, `y`) is its top-left pixel."""

    x: float
    y: float
    width: float
    height: float


class HeadFit(NamedTuple):
    """The template's origin and its three unit axes, projected to image pixels as x + iy."""

    origin: complex
    x_axis: complex
    y_axis: complex
    z_axis: complex

    def get_pose(self, mirror: bool) -> Pose:
        """Return the angles of a rotation by pitch, then yaw, then roll. `mirror` says that the image is mirrored."""
        _, x_axis, y_axis, z_axis = self
        if mirror:
            x_axis, y_axis, z_axis = -x_axis.conjugate(), -y_axis.conjugate(), -z_axis.conjugate()
        roll = cmath.phase(x_axis)
        rotation = cmath.rect(1, -roll)
        y_axis, z_axis = y_axis * rotation, z_axis * rotation
        pitch = math.atan2(-z_axis.imag, y_axis.imag)
        yaw = math.atan2(y_axis.real * math.sin(pitch) + z_axis.real * math.cos(pitch), abs(x_axis))
        return Pose(math.degrees(yaw), math.degrees(pitch), math.degrees(roll))


def list_template_points(template: HeadTemplate = HEAD_TEMPLATE) -> dict[str, Array]:
    """Return the (4,) x, y, z and weight of each role, on both sides. The eye centers lie between the corners."""
    left = {role: np.array(values) for role, values in template.items()}
    left["left_eye"] = (left["left_eye_outer"] + left["left_eye_inner"]) / 2
    return left | {get_mirrored_name(role): values * (-1, 1, 1, 1) for role, values in left.items()}


def build_solver(schema: LandmarkSchema, presence_mask: bytes, template: HeadTemplate = HEAD_TEMPLATE) -> Array | None:
    """Return the (4, n) matrix from landmarks to the origin and the axes of the least-squares affine fit.

    `presence_mask` has a byte for each landmark, which is 0 for one that is missing. Returns None unless both eyes, the
    nose tip and a corner of the mouth are present.
    """
    template_points = list_template_points(template)
    eye_centers = dict(zip(("right_eye", "left_eye"), schema.eye_center_indices, strict=False))
    indices_by_role = {
        role: indices
        for role, indices in (eye_centers | schema.role_indices).items()
        if role in template_points and all(presence_mask[index] for index in indices)
    }
    roles = indices_by_role.keys()
    for eye in ("right_eye", "left_eye"):
        if roles >= {f"{eye}_outer", f"{eye}_inner"}:
            indices_by_role.pop(eye, None)
        elif eye not in roles:
            return None
    if "nose_tip" not in roles or roles.isdisjoint({"mouth_right", "mouth_left"}):
        return None
    averaging = np.zeros((len(roles), len(schema.names)))
    for row, indices in zip(averaging, indices_by_role.values(), strict=True):
        row[indices] = 1 / len(indices)
    positions, weights = np.hsplit(np.array([template_points[role] for role in roles]), [3])
    return np.linalg.pinv(np.insert(positions, 0, 1, axis=1) * weights) @ (averaging * weights)


@lru_cache(maxsize=256)
def _get_solver(schema: LandmarkSchema, presence_mask: bytes | None = None) -> Array | None:
    return build_solver(schema, presence_mask or bytes([1] * len(schema.names)))


def fit_head(points: Array, schema: LandmarkSchema) -> HeadFit | None:
    """Fit the template to (n, 2) `points`. Returns None if `schema` determines no pose, or the points are collinear."""
    return apply_solver(_get_solver(schema), points)


def fit_head_to_labels(points: Points, schema: LandmarkSchema) -> HeadFit | None:
    """Like `fit_head`, for (n,) points that are NaN where missing."""
    return apply_solver(_get_solver(schema, np.isfinite(points).tobytes()), np.nan_to_num(points_to_xy(points)))


def apply_solver(solver: Array | None, points: Array) -> HeadFit | None:
    if solver is None:
        return None
    ((origin,), (a,), (b,), (c,)) = solver.dot(points).view(np.complex128).tolist()
    # The nearest scaled rotation to the affine fit, from its polar decomposition in closed form.
    energy = (a * a.conjugate() + b * b.conjugate() + c * c.conjugate()).real
    anisotropy = a * a + b * b + c * c
    squared_area = energy * energy - abs(anisotropy) ** 2
    if not squared_area > _MIN_SQUARED_AREA * (1 + energy * energy):
        return None
    area = math.sqrt(squared_area)
    gain, shear = (energy + area) / (2 * area), anisotropy / (2 * area)
    return HeadFit(
        origin, gain * a - shear * a.conjugate(), gain * b - shear * b.conjugate(), gain * c - shear * c.conjugate()
    )


def fit_frontal_head(points: Array, schema: LandmarkSchema, mirror: bool) -> HeadFit:
    """Fit the template to the (n, 2) `points` of any schema, with a yaw and a pitch of 0."""
    crop = Crop.from_landmarks(xy_to_points(points[schema.mirror_indices] if mirror else points), schema)
    unit = crop.side / schema.crop_side
    return HeadFit(crop.center - schema.crop_center * unit, unit, 1j * unit, 0j)


def compute_box(
    points: Array, fit: HeadFit, frame_size: tuple[int, int] | None, ellipsoid: tuple[float, ...] = FACE_ELLIPSOID
) -> Box:
    """Return the box around the face's outline and its (n, 2) `points`, clipped to `frame_size` (width, height)."""
    (origin, a, b, c), (center_y, center_z, radius_x, radius_y, radius_z) = fit, ellipsoid
    center = origin + center_y * b + center_z * c
    a, b, c = a * radius_x, b * radius_y, c * radius_z
    half_width, half_height = math.hypot(a.real, b.real, c.real), math.hypot(a.imag, b.imag, c.imag)
    xs, ys = points.T.tolist()
    left, right = min(center.real - half_width, *xs), max(center.real + half_width, *xs)
    top, bottom = min(center.imag - half_height, *ys), max(center.imag + half_height, *ys)
    if frame_size and (left < 0 or top < 0 or right > frame_size[0] - 1 or bottom > frame_size[1] - 1):
        left, right = (min(max(x, 0.0), frame_size[0] - 1.0) for x in (left, right))
        top, bottom = (min(max(y, 0.0), frame_size[1] - 1.0) for y in (top, bottom))
    return Box(left, top, right - left + 1, bottom - top + 1)
