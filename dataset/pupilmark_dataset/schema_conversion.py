"""Converts points and labels between landmark schemas, by the points' names and roles."""

from dataclasses import replace
from functools import cache

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, NAMES, PUPIL_INDICES, SIDES, LandmarkSchema
from pupilmark_dataset.five_points import to_five_points
from pupilmark_dataset.labels import MISSING_POINT, FaceAnnotation
from pupilmark_dataset.schema_files import load_schema

_SCHEMA_NAME_BY_DATASET = {"300w": "ibug68", "wflw": "wflw98"}
_EYE_CENTER_NAMES = tuple(f"{side}_eye" for side in SIDES)


@cache
def get_role_matrix(schema: LandmarkSchema) -> Array:
    """Return the (17, n) matrix from the points of `schema` to the default landmarks. A missing role's row is 0.

    As in a default label, a pupil's row gives the eye center if there is no pupil.
    """
    rows = [schema.role_indices.get(name, []) for name in NAMES]
    for index, center_indices in zip(PUPIL_INDICES, schema.eye_center_indices, strict=False):
        rows[index] = center_indices
    return np.array([np.bincount(np.array(row, int), minlength=len(schema.names)) / max(len(row), 1) for row in rows])


def to_default_points(points: Points, schema: LandmarkSchema) -> Points:
    """Convert (..., n) points of `schema` to (..., 17), with NaN for each landmark that they do not determine."""
    if schema is DEFAULT_SCHEMA:
        return points
    matrix, is_missing = get_role_matrix(schema), np.isnan(points)
    is_known = matrix.any(axis=1) & (is_missing @ matrix.T == 0)
    return np.where(is_known, np.where(is_missing, 0, points) @ matrix.T, MISSING_POINT)


def get_point_index(schema: LandmarkSchema) -> dict[str, int]:
    """Map each name that denotes one point of `schema` to its index: its own name, and any role that it has alone."""
    role_index = {role: indices[0] for role, indices in schema.role_indices.items() if len(indices) == 1}
    return role_index | {name: index for index, name in enumerate(schema.names)}


def convert_public_label(face: FaceAnnotation, schema: LandmarkSchema) -> FaceAnnotation:
    """Convert a public dataset's label from the default schema to `schema`. Points that it lacks are NaN."""
    eye_centers = to_five_points(face.points)[:2]
    original_points = np.empty(0) if face.original_points is None else face.original_points
    indices = _get_source_indices(schema, face.dataset)
    points = np.r_[face.points, eye_centers, original_points, MISSING_POINT][indices]
    supervised = np.r_[face.supervised_mask, np.isfinite(eye_centers), np.isfinite(original_points), False][indices]
    return replace(face, points=points, supervised_mask=supervised, schema=schema, original_points=None)


@cache
def _get_source_indices(schema: LandmarkSchema, dataset: str) -> Array:
    """Index the default landmarks, the two eye centers and the dataset's original points. -1 is no source."""
    default_names = (*NAMES, *_EYE_CENTER_NAMES)
    original_names = load_schema(name).names if (name := _SCHEMA_NAME_BY_DATASET.get(dataset)) else ()
    if len(schema.names) == len(original_names) and set(schema.names) != set(original_names):
        return len(default_names) + np.arange(len(original_names))  # the same points under a user's own names
    source_index = {name: index for index, name in enumerate((*default_names, *original_names))}
    indices = np.full(len(schema.names), -1)
    for name, index in get_point_index(schema).items():
        indices[index] = source_index.get(name, indices[index])
    return indices
