"""Detect keypoints under the wrong names, in faces at any roll, yaw and pitch."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.schema import FACE_TEMPLATE, MIRROR_INDICES, NAMES
from pupilmark_dataset.pose import PoseGrid, fit_poses

_POSE_GRID = PoseGrid.create(np.arange(-80, 81, 20), np.arange(-60, 61, 20))
_FRONTAL_POSE_GRID = PoseGrid.create(np.zeros(1), np.zeros(1))
_MIN_POINTS = 4  # some pose fits any three points
_MAX_SAMPLED_FACES = 100
# The minimum reduction of the median squared residual by a swap, in squared interpupillary distances. One real face
# can be far from the template, but many do not deviate in the same way, so the threshold falls with their number.
_MIN_DATASET_GAIN, _MIN_SINGLE_FACE_GAIN = 0.01, 0.12
_ROLL_PENALTY = 0.1  # per radian
_CHUNK_SIZE = 200


def find_permuted_landmarks(points: Points) -> list[str]:
    """Return the names of the landmarks that are swapped in most of (faces, 17) `points`, by greedy pair swaps."""
    points = points[np.isfinite(points).sum(axis=1) >= _MIN_POINTS]
    if not len(points):
        return []
    points = points[:: -(-len(points) // _MAX_SAMPLED_FACES)]
    min_gain = _MIN_DATASET_GAIN + _MIN_SINGLE_FACE_GAIN / len(points)
    order = np.arange(len(NAMES))
    for _ in NAMES:
        swaps = _evaluate_swaps(points[:, order])
        is_improvement = np.median(swaps.gains, axis=0) > min_gain
        if not is_improvement.any():
            break
        # Five points are nearly a square and its center, so several swaps fit equally: select the smallest roll.
        pair = swaps.pairs[np.where(is_improvement, np.median(swaps.costs, axis=0), np.inf).argmin()]
        order[pair] = order[pair[::-1]]
    return [name for index, name in enumerate(NAMES) if order[index] != index]


def find_permuted_faces(points: Points) -> dict[int, list[str]]:
    """Map the index of each face whose own landmarks are exchanged to their names."""
    indices = np.flatnonzero(np.isfinite(points).sum(axis=1) >= _MIN_POINTS)
    permuted: dict[int, list[str]] = {}
    for start in range(0, len(indices), _CHUNK_SIZE):
        chunk = indices[start : start + _CHUNK_SIZE]
        # No swap can gain more than the whole residual.
        chunk = chunk[fit_poses(points[chunk], _POSE_GRID).squared_residuals.min(axis=1) > _MIN_SINGLE_FACE_GAIN]
        if len(chunk):
            candidates = chunk[_evaluate_swaps(points[chunk]).gains.max(axis=1) > _MIN_SINGLE_FACE_GAIN]
            permuted |= {index: find_permuted_landmarks(points[[index]]) for index in candidates.tolist()}
    return {index: names for index, names in permuted.items() if names}


def is_mirrored(points: Points) -> Array:
    """Return a (faces,) mask of swapped left and right. Three points distinguish that from an upside-down face."""
    template_x = np.where(np.isfinite(points), FACE_TEMPLATE.real, np.nan)
    template_x -= np.nanmean(template_x, axis=1, keepdims=True)
    is_reversed = (np.nanmax(template_x, axis=1) > 0.15) & (np.nansum(template_x * points.real, axis=1) < 0)
    direct, mirrored = (
        fit_poses(candidate, _FRONTAL_POSE_GRID).scores[:, 0] for candidate in (points, points[:, MIRROR_INDICES])
    )
    return is_reversed & (direct < mirrored + 0.05)


class _SwapScores(NamedTuple):
    pairs: Array
    """(swaps, 2) landmark indices."""
    gains: Array
    """(faces, swaps): how much the swap lowers the squared residual at the best pose."""
    costs: Array
    """(faces, swaps): the squared residual after the swap, plus a penalty for roll."""


def _evaluate_swaps(points: Points) -> _SwapScores:
    fit, is_known = fit_poses(points, _POSE_GRID), np.isfinite(points)
    pairs = np.array(list(combinations(np.flatnonzero(is_known.any(axis=0)), 2)))
    first, second = pairs.T
    # A swap changes two terms of the correlation, and neither norm.
    template_steps = (_POSE_GRID.templates[:, first] - _POSE_GRID.templates[:, second]).conj()
    steps = (fit.shapes[:, first] - fit.shapes[:, second]) * (is_known[:, first] & is_known[:, second])
    correlation = fit.correlation[..., None] - steps[:, None] * template_steps  # (faces, poses, swaps)
    residuals = fit.template_norm[..., None] ** 2 - correlation.real**2 - correlation.imag**2
    best_poses = residuals.argmin(axis=1, keepdims=True)
    residuals, correlation = (np.take_along_axis(array, best_poses, axis=1)[:, 0] for array in (residuals, correlation))
    gains = fit.squared_residuals.min(axis=1, keepdims=True) - residuals
    return _SwapScores(pairs, gains, residuals + _ROLL_PENALTY * np.abs(np.angle(correlation)))
