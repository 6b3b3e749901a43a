"""Renders eyes with exact sizes and centers, in one channel: infrared, or one channel of a color image.

A typical eye is seen from the front, with a distinct iris. A hard one also has the conditions of head-mounted cameras.
"""

import cmath
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.ellipse import Ellipse
from pupilmark_dataset.synthesis import eye_artifacts
from pupilmark_dataset.synthesis.shading import (
    blend,
    compute_band,
    compute_ramp,
    create_pixel_grid,
    sample_offset,
    sample_smooth_noise,
)

_IMAGE_SIZE = 128
_IMAGE_CENTER = complex(_IMAGE_SIZE, _IMAGE_SIZE) / 2
_GRID = create_pixel_grid(_IMAGE_SIZE, _IMAGE_SIZE)
_COLUMNS = np.arange(_IMAGE_SIZE, dtype=np.float32)
_ROWS = _COLUMNS[:, None]
# The ratios of the iris's intensity to the sclera's above which the limbus is faint, and invisible.
_FAINT_IRIS_RATIO, _INVISIBLE_IRIS_RATIO = 0.8, 0.9


@dataclass(frozen=True)
class EyeGroundTruth:
    """The known geometry of an eye, in image pixels."""

    pupil: Ellipse
    iris: Ellipse
    has_pupil_size: bool = True
    """If False, only the pupil's center is known."""
    has_iris: bool = True
    """If False, `iris` is an estimate that only positions crops."""
    openness: float | None = None
    """The distance between the eyelids at the pupil, in iris diameters."""
    visible_pupil_fraction: float = 1.0
    """The fraction of the pupil's height that the eyelids do not cover."""
    has_faint_iris: bool = False
    """The limbus has little or no contrast."""


@dataclass(frozen=True)
class EyeIntensities:
    """Intensities from 0 to 1."""

    skin: float
    sclera: float
    iris: float
    pupil: float

    @classmethod
    def sample(cls, rng: Generator) -> "EyeIntensities":
        skin = rng.uniform(0.25, 0.9)
        if rng.random() < 0.5:  # in infrared every iris is light, and the sclera is darker
            iris = skin * rng.uniform(0.3, 0.95)
            # On-axis illumination gives a bright pupil.
            pupil = min(1, iris * rng.uniform(1.4, 2.2)) if rng.random() < 0.05 else iris * rng.uniform(0.15, 0.8)
            return cls(skin, max(iris * 1.12, skin * rng.uniform(0.6, 1.15)), iris, pupil)
        sclera = min(1, skin * rng.uniform(0.75, 1.7))
        iris = sclera * math.exp(rng.uniform(-2.6, -0.3))
        return cls(skin, sclera, iris, min(iris * rng.uniform(0.3, 1.0), rng.uniform(0.02, 0.2)))

    @classmethod
    def sample_hard(cls, rng: Generator) -> "EyeIntensities":
        """Mostly infrared, in which the iris may be as bright as the sclera; otherwise dark irises and red-eye."""
        skin, random_value = rng.uniform(0.3, 0.95), rng.random()
        sclera = min(0.95, skin * rng.uniform(0.5, 1.3))
        if random_value < 0.14:  # a bright pupil
            iris = sclera * rng.uniform(0.2, 0.95)
            return cls(skin, sclera, iris, min(1, iris * rng.uniform(1.25, 2.2) + rng.uniform(0, 0.3)))
        if random_value < 0.34:  # a brown iris in visible light, in which the pupil is faint or invisible
            iris = sclera * (0.07 + 0.5 * rng.random() ** 2)
            return cls(skin, sclera, iris, iris * min(1, rng.uniform(0.5, 1.35)))
        iris = sclera * (rng.uniform(_FAINT_IRIS_RATIO, 1.06) if random_value < 0.66 else rng.uniform(0.4, 0.8))
        return cls(skin, sclera, iris, iris * rng.uniform(0.04, 0.7))


class _Eyelids(NamedTuple):
    """Each array has one value for each image column."""

    profile: Array
    """1 in the middle of the eye, 0 at its corners, and negative beyond them."""
    corner_line_y: Array
    upper_y: Array
    lower_y: Array
    gap: float
    """The largest distance between the eyelids, in pixels."""

    def get_margin(self, y: Array) -> Points:
        """Return the points of the curve `y` between the eye's corners."""
        return (_COLUMNS + 1j * y)[self.profile > 0]


def render_eyeball(
    grid: Points, pupil: Ellipse, iris: Ellipse, intensities: EyeIntensities, rng: Generator, *, hard: bool = False
) -> Array:
    """Render sclera, iris and pupil, from 0 to 1. Equal `rng` states give the same eye at any pupil size."""
    iris_coordinates, pupil_radius = iris.to_unit_circle(grid), np.abs(pupil.to_unit_circle(grid))
    radius, angle = np.abs(iris_coordinates), np.angle(iris_coordinates)
    radial_noise = cv2.GaussianBlur(rng.standard_normal((1, 96), np.float32), (0, 0), rng.uniform(0.4, 2))[0]
    texture = 1 + rng.uniform(0, 0.25) * radial_noise[(angle * (47.9 / np.pi) + 48).astype(int)]
    # The collarette and the limbal ring, which the network must not confuse with the pupil's edge.
    texture *= 1 + rng.uniform(-0.25, 0.25) * compute_ramp(rng.uniform(0.45, 0.75) - radius, 0.25)
    texture *= 1 - rng.uniform(0, 0.45) * compute_ramp(radius - 0.88, 0.25)
    texture *= sample_smooth_noise(rng, grid.shape, 24, rng.uniform(0, 0.12))
    sclera = intensities.sclera * sample_smooth_noise(rng, grid.shape, 12, 0.05)
    sclera *= 1 - rng.uniform(0, 0.1) * radius.clip(1, 4)
    limbus_width = max(2 / iris.major, rng.uniform(0.04, 0.2))
    edge_width = max(2 / pupil.major, rng.uniform(0, 0.09) * iris.major / pupil.major)
    pupil_intensity: Array | float = intensities.pupil
    if hard:
        texture = 1 + (texture - 1) * rng.random() ** 2
        texture *= _sample_stroma(rng, radius, angle, pupil.major / iris.major)
        sclera = blend(sclera, intensities.sclera, np.array(rng.random(), np.float32))
        limbus_width *= rng.uniform(1, 2.5)
        pupil_intensity = intensities.pupil * sample_smooth_noise(rng, grid.shape, 8, rng.uniform(0, 0.15))
    image = blend(sclera, intensities.iris * texture, compute_ramp(1 - radius, limbus_width))
    if hard and rng.random() < 0.1:  # the edge of a contact lens
        image *= 1 + rng.uniform(-0.2, 0.15) * compute_band(radius - rng.uniform(1.1, 1.3), 0.06)
    return blend(image, pupil_intensity, compute_ramp(1 - pupil_radius, edge_width))


def _sample_stroma(rng: Generator, radius: Array, angle: Array, pupil_ratio: float) -> Array:
    """Return a gain for crypts, furrows and a ragged collarette. `radius` is in iris radii, and `angle` in radians."""
    angular_count, radial_count = int(rng.integers(12, 64)), int(rng.integers(3, 12))
    noise = cv2.remap(
        rng.standard_normal((radial_count + 2, angular_count), np.float32),
        ((angle + np.pi) * (angular_count / (2 * np.pi))).astype(np.float32),
        (radius.clip(max=1) * radial_count).astype(np.float32),
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_WRAP,
    )
    collarette_radius = pupil_ratio + (1 - pupil_ratio) * rng.uniform(0.15, 0.6)
    pupillary_zone = compute_ramp(collarette_radius + 0.03 * noise - radius, rng.uniform(0.06, 0.4))
    # The cornea focuses a lamp on the opposite side of the iris.
    caustic = radius.clip(max=1) * np.cos(angle - np.float32(rng.uniform(0, 2 * np.pi)))
    strength = rng.random()
    return 1 + strength * (
        rng.uniform(0, 0.2) * noise + rng.uniform(-0.4, 0.3) * pupillary_zone + rng.uniform(0, 0.3) * caustic
    )


def compute_visible_pupil_fraction(top: float, bottom: float, pupil: Ellipse) -> float:
    """Return the fraction of the pupil's height between the edges at y = `top` and y = `bottom`."""
    center_y = pupil.center.imag
    radius = math.hypot(pupil.major * math.sin(pupil.radians), pupil.minor * math.cos(pupil.radians)) / 2
    return max(0.0, min(bottom, center_y + radius) - max(top, center_y - radius)) / (2 * radius)


def render_eye(rng: Generator, *, hard: bool = False) -> tuple[Pixels, EyeGroundTruth]:
    """Render an upright 128x128 close-up with random gaze, pupil size and openness. 14% of the eyes are closed.

    `hard` adds oblique views, faint and dark irises, bright and extreme pupils, glints on the edge and long eyelashes.
    """
    intensities = EyeIntensities.sample_hard(rng) if hard else EyeIntensities.sample(rng)
    # A larger pupil in an invisible iris would look like a dark iris with an invisible pupil.
    max_pupil_ratio = 0.6 if intensities.iris > _INVISIBLE_IRIS_RATIO * intensities.sclera else 0.8
    pupil, iris = _sample_oblique_ellipses(rng, max_pupil_ratio) if hard else _sample_frontal_ellipses(rng)
    lids = _sample_eyelids(rng, iris.major, hard=hard)

    drawn_pupil = replace(pupil, major=0.1) if intensities.pupil == intensities.iris else pupil
    eyeball = render_eyeball(_GRID, drawn_pupil, iris, intensities, rng, hard=hard)
    if hard and rng.random() < 0.4:
        eyeball = eye_artifacts.add_lamp_glints(eyeball, pupil, iris, rng)
    elif not hard or rng.random() < 0.85:
        eyeball = eye_artifacts.add_glints(eyeball, iris, rng)
    eyeball *= 1 - rng.uniform(0, 0.65) * compute_ramp(lids.upper_y + iris.major * 0.12 - _ROWS, iris.major * 0.35)
    if hard:  # the eyeball turns away from the lamp toward the corners
        eyeball *= 1 - rng.uniform(0, 0.7) * (1 - lids.profile).clip(0, 1) ** 2
    lid_distance = np.minimum(_ROWS - lids.upper_y, lids.lower_y - _ROWS)
    opening_mask = compute_ramp(lid_distance - 0.5, rng.uniform(1.5, 4) if hard else 1.5) * (lids.profile > 0)
    skin = _render_skin(rng, lids, intensities.skin, iris.major, hard=hard)
    image = _add_eyelashes(blend(skin, eyeball, opening_mask * (lids.gap > 0)), lids, iris.major, rng, hard=hard)
    if rng.random() < 0.2:
        image = eye_artifacts.add_glasses(image, _GRID, iris.major, rng)

    column = int(np.clip(pupil.center.real, 0, _IMAGE_SIZE - 1))
    top, bottom = float(lids.upper_y[column]), float(lids.lower_y[column])
    ground_truth = EyeGroundTruth(
        pupil,
        iris,
        openness=max(0, bottom - top) / iris.major,
        visible_pupil_fraction=compute_visible_pupil_fraction(top, bottom, pupil),
        has_faint_iris=intensities.iris > _FAINT_IRIS_RATIO * intensities.sclera,
    )
    return cv2.convertScaleAbs(image.clip(min=0), alpha=255), ground_truth


def _sample_frontal_ellipses(rng: Generator) -> tuple[Ellipse, Ellipse]:
    """Return the pupil and the iris."""
    diameter = rng.uniform(38, 60)
    gaze = complex(rng.normal(0, 0.22), rng.normal(-0.03, 0.08))
    flattening = cmath.rect(min(0.55, abs(rng.normal(0, 0.16))), 2 * rng.normal(np.pi / 2, 0.7))
    iris = Ellipse(_IMAGE_CENTER + gaze * diameter, diameter, flattening)
    center, pupil_flattening = iris.center + sample_offset(rng, 0.017) * diameter, flattening + sample_offset(rng, 0.02)
    return Ellipse(center, diameter * rng.uniform(0.15, 0.72), pupil_flattening), iris


def _sample_oblique_ellipses(rng: Generator, max_pupil_ratio: float) -> tuple[Ellipse, Ellipse]:
    """Return the pupil and the iris, seen from up to 60 degrees off the eye's axis."""
    diameter = rng.uniform(34, 58)
    gaze = complex(np.clip(rng.normal(0, 0.3), -0.6, 0.6), rng.normal(0, 0.11))
    tilt, direction = min(abs(rng.normal(0, 0.55)), math.radians(60)), cmath.rect(1, rng.uniform(0, 2 * np.pi))
    flattening = math.log(math.cos(tilt)) * direction**2
    iris = Ellipse(_IMAGE_CENTER + gaze * diameter, diameter, flattening)
    ratio = rng.uniform(0.08, max_pupil_ratio) if rng.random() < 0.45 else rng.uniform(0.18, 0.55)
    # Refraction at the cornea moves the pupil along the gaze, and makes it rounder than the iris.
    offset = (1 - ratio) * (direction * math.sin(tilt) * rng.uniform(0, 0.13) + sample_offset(rng, 0.025))
    pupil_flattening = flattening * rng.uniform(0.75, 1) + sample_offset(rng, 0.03)
    return Ellipse(iris.center + offset * diameter, diameter * ratio, pupil_flattening), iris


def _sample_eyelids(rng: Generator, iris_diameter: float, *, hard: bool) -> _Eyelids:
    random_value, max_gap = rng.random(), 1.45 if hard else 1.25
    gap = iris_diameter * (
        0 if random_value < 0.14 else rng.uniform(0.05, 0.6) if random_value < 0.3 else rng.uniform(0.6, max_gap)
    )
    x = (_COLUMNS - _IMAGE_CENTER.real) / (iris_diameter * rng.uniform(1.0, 1.5))
    profile = 1 - (x + rng.normal(0, 0.1) * (1 - x**2).clip(min=0)) ** 2
    corner_line_y = _IMAGE_CENTER.imag + iris_diameter * (rng.uniform(0, 0.25) + rng.normal(0, 0.07) * x)
    lower_depth = iris_diameter * rng.uniform(0.15, 0.35)
    if hard:  # a camera below the eye sees both eyelids arch upward, and one above it downward
        arch = iris_diameter * rng.uniform(-0.35, 0.25)
        corner_line_y = corner_line_y + arch * (profile - 1) + 0.2 * max(gap - 0.9 * iris_diameter, 0)
    lower_y = corner_line_y + lower_depth * profile
    return _Eyelids(profile, corner_line_y, lower_y - gap * profile, lower_y, gap)


def _render_skin(rng: Generator, lids: _Eyelids, intensity: float, iris_diameter: float, *, hard: bool) -> Array:
    """Render the skin with the eyelid's crease, the fold below the eye, the eyebrow and the lash line."""
    skin = intensity * sample_smooth_noise(rng, _GRID.shape, 4, 0.15)
    skin *= sample_smooth_noise(rng, _GRID.shape, 48, rng.uniform(0, 0.07))
    crease_y = lids.corner_line_y - iris_diameter * (rng.uniform(0.5, 0.9) * lids.profile + 0.15)
    bands = [
        (crease_y, 0.1, 0.45),
        (lids.lower_y + iris_diameter * 0.3, 0.15, 0.2),
        (crease_y - iris_diameter * 0.8, 0.35, 0.6),
    ]
    if hard:  # wrinkles, and the lit margins of the eyelids
        bands += [(lids.upper_y - iris_diameter * rng.uniform(0.1, 0.7), rng.uniform(0.03, 0.12), 0.3)]
        bands += [(lids.lower_y + iris_diameter * 0.06, 0.09, -0.3), (lids.lower_y, 0.04, 0.4)]
        skin *= sample_smooth_noise(rng, _GRID.shape, 12, rng.uniform(0, 0.08))
    for line, thickness, amplitude in bands:
        skin *= 1 - amplitude * rng.random() * compute_band(_ROWS - line, iris_diameter * thickness)
    lash_line = compute_band(_ROWS - lids.upper_y, iris_diameter * rng.uniform(0.04, 0.16))
    lash_line *= compute_ramp(lids.profile + 0.1, 0.3)
    # In infrared, eyelashes without mascara are about as bright as skin.
    return skin * (1 - rng.uniform(0.2 if hard else 0.3, 0.9) * lash_line)


def _add_eyelashes(image: Array, lids: _Eyelids, iris_diameter: float, rng: Generator, *, hard: bool) -> Array:
    direction = 1 if lids.gap < 0.35 * iris_diameter or rng.random() < 0.2 else -1
    upper_length, lower_length = iris_diameter * rng.uniform(0.1, 0.5), iris_diameter * rng.uniform(0.03, 0.2)
    upper_margin, lower_margin = lids.get_margin(lids.upper_y), lids.get_margin(lids.lower_y + 2)
    if hard and rng.random() < 0.6:
        direction = direction if rng.random() < 0.75 else -direction
        image = eye_artifacts.add_curved_lashes(image, upper_margin, 1.5 * upper_length, direction, rng)
    else:
        image = eye_artifacts.add_lashes(image, upper_margin, upper_length, direction, rng)
    if hard and rng.random() < 0.4:
        return eye_artifacts.add_specular_spots(image, lower_margin - 2j, rng)
    return eye_artifacts.add_lashes(image, lower_margin, lower_length, 1, rng)
