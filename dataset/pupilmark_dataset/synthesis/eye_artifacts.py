"""Reflections, eyelashes and lenses in front of an eye. Images are float32, from 0 to 1."""

import cmath

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Points
from pupilmark.geometry.ellipse import Ellipse
from pupilmark_dataset.synthesis.shading import (
    blend,
    compute_band,
    compute_ramp,
    draw_disk,
    draw_polylines,
    sample_offset,
)


def add_glints(image: Array, iris: Ellipse, rng: Generator) -> Array:
    """Return `image` with corneal reflections of point lights and, with probability 0.3, of a window."""
    reflections = np.zeros(image.shape, np.uint8)
    if rng.random() < 0.3:
        position = iris.center + iris.major * sample_offset(rng, 0.17)
        box = cv2.boxPoints(
            ((position.real, position.imag), tuple(iris.major * rng.uniform(0.08, 0.45, 2)), rng.normal(0, 15))
        )
        cv2.fillConvexPoly(reflections, (box * 8).astype(np.int32), (int(rng.uniform(8, 130)),), cv2.LINE_AA, 3)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 4, 6])):
        position = iris.center + iris.major * sample_offset(rng, 0.17)
        draw_disk(reflections, position, iris.major * rng.uniform(0.01, 0.06), rng.uniform(120, 255))
    return image + cv2.GaussianBlur(reflections, (0, 0), rng.uniform(0.3, 1.0)) * np.float32(1 / 255)


def add_lamp_glints(image: Array, pupil: Ellipse, iris: Ellipse, rng: Generator) -> Array:
    """Return `image` with saturated glints and their halos: on the pupil's edge, or from a ring of LEDs."""
    if rng.random() < 0.8:
        angles = rng.uniform(0, 2 * np.pi, rng.integers(1, 4))
        outline = np.cos(angles) * pupil.major / 2 + 1j * np.sin(angles) * pupil.minor / 2
        positions = pupil.center + outline * cmath.rect(rng.uniform(0.75, 1.2), pupil.radians)
        radius = iris.major * rng.uniform(0.015, 0.07)
    else:
        angles = np.linspace(0, 2 * np.pi, rng.integers(4, 13), endpoint=False) + rng.uniform(0, 1)
        positions = iris.center + iris.major * (sample_offset(rng, 0.08) + rng.uniform(0.1, 0.36) * np.exp(1j * angles))
        radius = iris.major * rng.uniform(0.008, 0.03)
    mask = np.zeros(image.shape, np.uint8)
    for position in positions.tolist():
        draw_disk(mask, position, radius, 255)
    glints = mask * np.float32(1 / 255)
    halo = cv2.GaussianBlur(glints, (0, 0), 0.5 + radius * rng.uniform(0.3, 1.2))
    return image + glints + halo * rng.uniform(0, 1)


def add_lashes(image: Array, roots: Points, length: float, direction: float, rng: Generator) -> Array:
    """Return `image` with eyelashes of up to `length` pixels from `roots`. `direction` is -1 for up, 1 for down."""
    starts, vectors = _sample_lashes(roots, length, direction, rng)
    mask = draw_polylines(image.shape, np.stack([starts, starts + vectors], axis=1))
    return image * (1 - mask * np.float32(rng.uniform(0.1, 0.75) / 255))


def add_curved_lashes(image: Array, roots: Points, length: float, direction: float, rng: Generator) -> Array:
    """Like `add_lashes`, as a near camera sees them: curved, defocused, and black with mascara or lit by a lamp."""
    lash_count = rng.integers(6, 45)
    starts, vectors = (values[:lash_count, None] for values in _sample_lashes(roots, length, direction, rng))
    steps = np.linspace(0, 1, 4)
    curls = rng.normal(rng.normal(0, 0.35), 0.2, starts.shape)
    mask = draw_polylines(image.shape, starts + vectors * steps * np.exp(1j * curls * steps), 1 + (rng.random() < 0.2))
    alpha = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.3, 1.3)) * np.float32(rng.uniform(0.3, 1) / 255)
    return blend(image, rng.uniform(0.4, 1) if rng.random() < 0.25 else rng.uniform(0, 0.15), alpha)


def _sample_lashes(roots: Points, length: float, direction: float, rng: Generator) -> tuple[Points, Points]:
    """Return the start and the vector of each eyelash."""
    indices = rng.integers(len(roots), size=rng.integers(10, 70))
    directions = indices / len(roots) - 0.5 + rng.normal(0, 0.25, len(indices)) + 1j * direction
    return roots[indices], directions * length * rng.uniform(0.4, 1, len(indices))


def add_glasses(image: Array, grid: Points, iris_diameter: float, rng: Generator) -> Array:
    """Return `image` with an eyeglass rim around its center, and glare on the lens."""
    center = complex(*grid.shape[::-1]) / 2
    rim = Ellipse(center + iris_diameter * sample_offset(rng, 0.25), iris_diameter * rng.uniform(3.2, 4.5), 0.45)
    image = blend(
        image, rng.uniform(0, 0.5), compute_band(np.abs(rim.to_unit_circle(grid)) - 1, rng.uniform(0.04, 0.14))
    )
    glare = Ellipse(
        center + iris_diameter * sample_offset(rng, 0.6),
        iris_diameter * rng.uniform(0.15, 1.5),
        sample_offset(rng, 0.4),
    )
    strength = rng.uniform(0.03, 0.3) if glare.major > 0.4 * iris_diameter else 1
    return image + np.float32(strength) * compute_ramp(1 - np.abs(glare.to_unit_circle(grid)), rng.uniform(0.1, 0.8))


def add_specular_spots(image: Array, positions: Points, rng: Generator) -> Array:
    """Return `image` with small highlights near some of `positions`, as on the tear film at an eyelid's margin."""
    mask = np.zeros(image.shape, np.uint8)
    for position in rng.choice(positions, rng.integers(1, 9)).tolist():
        draw_disk(mask, position + sample_offset(rng, 1), rng.uniform(0.2, 1.6), rng.uniform(60, 255))
    return image + mask * np.float32(1 / 255)
