"""Random gaze shifts and blinks for the landmark network's samples, in any schema."""

import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, NAMES, PUPIL_INDICES, LandmarkSchema
from pupilmark_dataset.schema_conversion import to_default_points
from pupilmark_dataset.synthesis import eye_warps

_MIN_EYE_WIDTH_PX = 4
# In half eye widths: the radius within which the warps move the image, and the thickness of an eyelid's edge.
_WARP_RADIUS, _MAX_LID_DISTANCE = 0.9, 0.12


class EyeAugmentation:
    """Does nothing if `schema` has no eye outlines, or has a point inside an eye whose motion is unknown."""

    def __init__(self, schema: LandmarkSchema) -> None:
        self._schema = schema
        self._motion_matrix = _build_motion_matrix(schema) if schema.eye_outline_indices else None

    def apply(self, pixels: Pixels, points: Points, supervised: Array, rng: Generator) -> None:
        """Modify `pixels` and the (n,) `points` in place."""
        if self._motion_matrix is None:
            return
        original = to_default_points(points, self._schema)
        outlines, moved = original[EYE_OUTLINE_INDICES], original.copy()
        if not np.isfinite(outlines).all() or np.abs(outlines[:, 0] - outlines[:, 2]).min() < _MIN_EYE_WIDTH_PX:
            return
        if self._schema.pupil_indices and supervised[self._schema.pupil_indices].all() and rng.random() < 0.35:
            shift = rng.uniform(-0.5, 0.5)
            for side in range(2):
                eye_warps.shift_gaze(pixels, moved, side, shift + rng.normal(0, 0.05))
        if rng.random() < 0.28:
            fraction = min(1.0, rng.uniform(0.3, 1.3))
            for side in range(2) if rng.random() < 0.8 else [int(rng.integers(2))]:
                eye_warps.close_eyelid(pixels, moved, side, fraction)
        points += self._motion_matrix @ np.where(np.isfinite(moved), moved - original, 0)


def _build_motion_matrix(schema: LandmarkSchema) -> Array | None:
    """Return the (n, 17) matrix from the displacements of the default landmarks to those of the schema's points."""
    matrix, anchors = np.zeros((len(schema.names), len(NAMES))), to_default_points(schema.template, schema)
    has_role = np.isin(np.arange(len(matrix)), [index for row in schema.role_indices.values() for index in row])
    for (outer, upper, inner, lower), pupil in zip(EYE_OUTLINE_INDICES, PUPIL_INDICES, strict=True):
        center, axis = (anchors[outer] + anchors[inner]) / 2, (anchors[inner] - anchors[outer]) / 2
        local = (schema.template - center) / axis
        arch = (1 - local.real**2).clip(min=0)
        upper_distance, lower_distance = (
            np.abs(local.imag - arch * ((anchors[lid] - center) / axis).imag) for lid in (upper, lower)
        )
        is_moved = ~has_role & (np.abs(local) < _WARP_RADIUS)
        if (is_moved & (np.minimum(upper_distance, lower_distance) > _MAX_LID_DISTANCE)).any():
            return None
        matrix[:, upper] = arch * (is_moved & (upper_distance < lower_distance))
        for index in (upper, pupil):
            matrix[schema.role_indices.get(NAMES[index], []), index] = 1
    return matrix
