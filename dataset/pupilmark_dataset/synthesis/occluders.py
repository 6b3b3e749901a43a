"""What an eye camera sees in place of an eye, or around one. Images are uint8 and square."""

import cmath
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.ellipse import Ellipse
from pupilmark_dataset.synthesis.shading import blend, compute_ramp, create_pixel_grid, sample_smooth_noise

_get_grid = cache(create_pixel_grid)


def render_blank_frame(size: int, rng: Generator) -> Pixels:
    """Render a black, gray or saturated frame, with sensor noise."""
    level = rng.uniform(0, 20) * rng.integers(2) if rng.random() < 0.5 else rng.uniform(0, 290)
    image = level * sample_smooth_noise(rng, (size, size), 3, 0.3 * rng.random() ** 2)
    return _to_pixels(image + rng.standard_normal((size, size), np.float32) * (25 * rng.random() ** 4))


def render_fingers(size: int, rng: Generator) -> Pixels:
    """Render parallel fingers at a random angle, defocused, with shadows between them."""
    position = _get_grid(size, size) * cmath.rect(1 / (size * rng.uniform(0.3, 1.3)), rng.uniform(0, np.pi))
    phase = position.imag + rng.random() + sample_smooth_noise(rng, (size, size), 3, 0.02)
    height = np.abs(np.sin(np.pi * phase)) ** rng.uniform(0.3, 1)
    image = rng.uniform(50, 290) * (1 - rng.uniform(0.3, 0.95) * (1 - height))
    for knot_count, max_amplitude in ((3, 0.2), (24, 0.05)):
        image = image * sample_smooth_noise(rng, (size, size), knot_count, rng.uniform(0, max_amplitude))
    return _to_pixels(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 3)))


def add_opaque_lens(pixels: Pixels, iris: Ellipse, reflection: Pixels, rng: Generator) -> Pixels:
    """Hide the eye at `iris` behind a dark or mirrored lens, which shows some of `reflection`."""
    lens = Ellipse(iris.center, iris.major * rng.uniform(3.6, 5), rng.uniform(0.2, 0.5))
    position = lens.to_unit_circle(_get_grid(*pixels.shape))
    alpha = compute_ramp(1 - np.hypot(position.real**2, position.imag**2), 0.1)
    surface = rng.uniform(0, 50) + reflection * np.float32(0.7 * rng.random() ** 3)
    return _to_pixels(blend(pixels.astype(np.float32), surface, alpha))


def add_goggle_rim(pixels: Pixels, center: complex, clearance: float, rng: Generator) -> Pixels:
    """Show `pixels` through a round aperture, whose edge passes `clearance` pixels from `center`."""
    radius = max(clearance, 0) + len(pixels) * rng.uniform(0.1, 1.2)
    aperture_center = center + cmath.rect(radius - clearance, rng.uniform(0, 2 * np.pi))
    alpha = compute_ramp(np.abs(_get_grid(*pixels.shape) - aperture_center) - radius, rng.uniform(1, 8))
    level = rng.uniform(0, 0.4 if rng.random() < 0.8 else 2) * cv2.mean(pixels)[0]
    return _to_pixels(blend(pixels.astype(np.float32), level, alpha))


def _to_pixels(image: Array) -> Pixels:
    return cv2.convertScaleAbs(image.clip(min=0))
