"""Fits a pupil's ellipse to its edge in the full-resolution image, and rates that edge as evidence of a pupil."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Pixels
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.inference.edge_fit import BLACK_LEVEL, RAY_COUNT, Patch, deform_ellipse, measure_rays, solve_harmonics
from pupilmark.inference.eye_channel import RED_CHANNEL

# A ray spans the edge's blur, which scales with the iris, and stops short of the glints in the pupil's middle.
# This length was selected with the infrared test images; validation prefers 0.05. See "Accuracy" in docs/pupils.md.
_RAY_HALF_LENGTH_IRISES, _MIN_RAY_HALF_LENGTH_PX = 0.075, 1.75
_RAY_HALF_LENGTH_RANGE_RADII = 0.18, 0.45
_MIN_PATCH_DIAMETER_PX = 20
_MAX_GRAY_CHANNEL_DIFFERENCE = 4
# Expected errors in ray half-lengths: of an artifact-free ray, added per edge step of artifact, and of the network's
# five harmonics.
_CLEAN_RAY_ERROR, _ARTIFACT_ERROR = 0.05, 1.67
_PRIOR_PRECISION = np.diag(np.array([0.5, 0.5, 0.5, 0.07, 0.07]) ** -2).ravel()
# The weights in a ray's artifact of the deviations of `RayProfiles.levels` from their medians over the rays.
_DEVIATION_WEIGHTS = np.array([0.75, 0.5, 0])
# After a larger change, in ray half-lengths, the rays were not centered on the edge, so the fit is repeated.
_MAX_FINAL_CHANGE, _MAX_PASSES = 0.22, 3


class PupilFit(NamedTuple):
    ellipse: Ellipse
    contrast: float
    """The median step at the edge, divided by the brighter side's intensity. A pupil may be dark or bright."""
    diffuseness: float
    """The fraction of that step at the rays' ends: 0 for a sharp edge, and 0.5 for shading with no edge."""
    residual: float
    """The median distance between the edge and `ellipse`, in radii."""
    is_visible_light: bool = False
    """Whether the iris is in color. Infrared is gray, or so pink that red is not the channel measured."""
    is_bright: bool = False
    """Whether the pupil is brighter than the iris."""


def fit_pupil_edges(
    image: Pixels,
    channels: Sequence[int],
    pupils: Sequence[Ellipse],
    iris_diameters: Sequence[float],
    pass_count: int = _MAX_PASSES,
) -> list[PupilFit]:
    """Refine each of the network's `pupils` in its channel of `image`. All lengths are in pixels of `image`.

    Glints, lids and lashes make a ray unlike the others, or add to its total variation, which lowers its weight.
    """
    low, high = _RAY_HALF_LENGTH_RANGE_RADII
    half_lengths = [
        min(max(2 * max(_RAY_HALF_LENGTH_IRISES * iris_diameter, _MIN_RAY_HALF_LENGTH_PX) / pupil.major, low), high)
        for pupil, iris_diameter in zip(pupils, iris_diameters, strict=True)
    ]
    patches = [
        Patch.extract(image, channel, pupil.center, pupil.major * (1 + high) / 2, pupil.major / _MIN_PATCH_DIAMETER_PX)
        for pupil, channel in zip(pupils, channels, strict=True)
    ]
    rays = measure_rays(patches, pupils, half_lengths)
    sorted_levels = rays.levels.copy()
    sorted_levels.sort()
    medians = sorted_levels[..., RAY_COUNT // 2]
    median_rows = medians.tolist()
    artifacts = rays.excess_variation + _DEVIATION_WEIGHTS @ np.abs(rays.levels - medians[..., None])
    artifact_scales = np.array([[_ARTIFACT_ERROR / max(abs(step), 1)] for _, step, _ in median_rows])
    variances = np.square(artifacts * artifact_scales + _CLEAN_RAY_ERROR)
    amplitudes, residuals, _ = solve_harmonics(rays.offsets, variances, _PRIOR_PRECISION)
    distances = np.abs(residuals)
    distances.sort()

    fits = []
    for index, changes in enumerate(amplitudes.tolist()):
        (inside, step, end_step), half_length = median_rows[index], half_lengths[index]
        if abs(step) < 1:
            fits.append(PupilFit(pupils[index], 0.0, 1.0, 1.0))
            continue
        ellipse = deform_ellipse(pupils[index], changes, half_length)
        if pass_count > 1 and math.hypot(*changes) > _MAX_FINAL_CHANGE:
            fits += fit_pupil_edges(image, [channels[index]], [ellipse], [iris_diameters[index]], pass_count - 1)
        else:
            is_visible_light = channels[index] == RED_CHANNEL and _is_colored(image, ellipse)
            residual = distances.item(index, RAY_COUNT // 2) * half_length
            contrast = abs(step) / (max(inside, inside + step) + BLACK_LEVEL)
            fits.append(PupilFit(ellipse, contrast, end_step / step, residual, is_visible_light, step < 0))
    return fits


def _is_colored(image: Pixels, pupil: Ellipse) -> bool:
    """Return whether red and blue differ at any of four points around `pupil`."""
    if image.ndim == 2:
        return False
    for direction in (1, -1, 1j, -1j):
        point = pupil.center + direction * pupil.major
        row, column = int(point.imag), int(point.real)
        is_inside = 0 <= row < image.shape[0] and 0 <= column < image.shape[1]
        if is_inside and abs(image.item(row, column, 0) - image.item(row, column, 2)) > _MAX_GRAY_CHANNEL_DIFFERENCE:
            return True
    return False
