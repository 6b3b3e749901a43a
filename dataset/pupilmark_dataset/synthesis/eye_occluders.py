"""Paints eyeglasses, hands and infrared lighting on gray, roughly upright face crops.

Each function takes the (2,) eye centers in pixels, the one on the image's left first, and returns a new image.
"""

import cmath
import math

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels, Points

# The offsets from an eye center, in interpupillary distances, at which `compute_coverage` samples a mask.
_EYE_OFFSETS = np.array([-0.17, -0.08, 0, 0.08, 0.17, -0.07j, 0.06j])


def _create_grid(pixels: Pixels, origin: complex, unit: complex) -> tuple[Array, Array]:
    """Return each pixel's x and y in the frame that has its origin at `origin` and (1, 0) at `origin + unit`."""
    columns, rows = np.arange(pixels.shape[1], dtype=np.float32), np.arange(len(pixels), dtype=np.float32)[:, None]
    inverse, x, y = 1 / complex(unit), columns - float(origin.real), rows - float(origin.imag)
    return x * inverse.real - y * inverse.imag, x * inverse.imag + y * inverse.real


def _to_mask(signed_distance_px: Array) -> Array:
    """Return the anti-aliased mask of the pixels whose distance is negative."""
    return (0.5 - signed_distance_px).clip(0, 1)


def _blend(pixels: Array, paint: Array | float, mask: Array) -> Array:
    return pixels + (paint - pixels) * mask


def _to_pixels(image: Array) -> Pixels:
    return image.clip(0, 255).round().astype(np.uint8)


def _sample_smooth_noise(pixels: Pixels, rng: Generator, knot_count: int) -> Array:
    knots = rng.standard_normal((knot_count, knot_count), np.float32)
    return cv2.resize(knots, pixels.shape[::-1], interpolation=cv2.INTER_CUBIC)


def paint_glasses(pixels: Pixels, eyes: Points, rng: Generator, scene: Pixels, *, opaque: bool) -> Pixels:
    """Paint glasses whose lenses are clear or, with `opaque`, dark, colored or mirrored.

    `scene` has the shape of `pixels`, and is what the lenses reflect.
    """
    axis = complex(eyes[1] - eyes[0])
    scale = abs(axis)
    x, y = _create_grid(pixels, eyes.mean() + axis * complex(rng.normal(0, 0.025), rng.uniform(-0.04, 0.1)), axis)
    half_width, half_height, exponent = rng.uniform(0.27, 0.47), rng.uniform(0.17, 0.4), rng.choice([2, 2, 3, 4])
    is_visor = opaque and rng.random() < 0.15
    lens_x = (np.abs(x) - 0.5).clip(min=0 if is_visor else -0.5)
    radius = (np.abs(lens_x / half_width) ** exponent + np.abs(y / half_height) ** exponent) ** (1 / exponent)
    distance = ((radius - 1) * min(half_width, half_height) * scale).astype(np.float32)

    if not opaque:
        lens = pixels * np.float32(rng.uniform(0.7, 1)) + scene * np.float32(0.3 * rng.random() ** 2)
    elif rng.random() < 0.3:
        lens = scene * np.float32(rng.uniform(0.3, 1))
    else:
        level = rng.uniform(0, 45) if rng.random() < 0.6 else rng.uniform(45, 235)
        gradient = y * float(rng.normal(0, 70) * (rng.random() < 0.5))
        reflection = scene * np.float32(0.3 * rng.random() ** 3) + pixels * np.float32(0.06 * rng.random() ** 2)
        lens = level + gradient + reflection
    if rng.random() < (0.4 if opaque else 0.15):
        # Both lenses reflect the same light, so the highlight repeats after one interpupillary distance.
        offset_x, offset_y = x % 1 - rng.uniform(0.2, 0.8), y - rng.uniform(-0.8, 0.8) * half_height
        width, height = rng.uniform(0.02, 0.16 if opaque else 0.06, 2).tolist()
        lens = lens + rng.uniform(40, 250) * np.exp(-(((offset_x / width) ** 2 + (offset_y / height) ** 2) ** 2))
    image = _blend(pixels.astype(np.float32), lens, _to_mask(distance))

    if rng.random() < 0.75:
        thickness = rng.uniform(0.01, 0.05) * scale
        bridge = np.where((distance > 0) & (np.abs(x) < 1.15), np.abs(y + 0.4 * half_height) * scale, np.inf)
        frame = _to_mask(np.minimum(np.abs(distance), bridge) - thickness)
        image = _blend(image, 255 * rng.random() ** 3, frame)
    return _to_pixels(image)


def paint_hand(pixels: Pixels, eyes: Points, rng: Generator) -> tuple[Pixels, Array]:
    """Paint a palm with four parallel fingers near one eye. Returns the image and the hand's mask, from 0 to 1."""
    scale = abs(complex(eyes[1] - eyes[0]))
    center = eyes[rng.integers(2)] + scale * complex(*rng.normal(0, 0.25, 2))
    finger_width = scale * rng.uniform(0.24, 0.45)
    x, y = _create_grid(pixels, center, cmath.rect(finger_width, rng.uniform(0, math.tau)))
    palm_start = rng.uniform(-2, 3)  # the fingers point along -x, and are 4 widths long
    across = y % 1 - 0.5
    tip = (palm_start - 4 + 0.4 * np.abs(np.floor(y) + 0.5) - x).clip(min=0)
    distance = np.maximum(np.abs(y) - 2, np.where(tip > 0, np.hypot(tip, across) - 0.5, -1)) * finger_width
    mask = cv2.GaussianBlur(_to_mask(distance), (0, 0), rng.uniform(0.3, 2))

    nose_x, nose_y = (round(value) for value in (eyes.mean().real, eyes.mean().imag + 0.3 * scale))
    skin = float(pixels[max(nose_y - 4, 0) : nose_y + 4, max(nose_x - 8, 0) : nose_x + 8].mean())
    grooves = rng.uniform(0.1, 0.7) * np.abs(2 * across) ** rng.uniform(2, 8) * (palm_start - x).clip(0, 1)
    shading = 1 - grooves + _sample_smooth_noise(pixels, rng, int(rng.integers(4, 24))) * rng.uniform(0.02, 0.1)
    shadow = 1 - rng.uniform(0, 0.6) * cv2.blur(mask, (9, 9))
    return _to_pixels(_blend(pixels * shadow, skin * rng.uniform(0.6, 1.35) * shading, mask)), mask


def simulate_infrared(pixels: Pixels, eyes: Points, pupils: Points, rng: Generator) -> Pixels:
    """Imitate near infrared: pale skin and irises, a gray sclera, dark or bright pupils, and a glint."""
    image = 255 * (pixels.astype(np.float32) / 255) ** rng.uniform(0.45, 0.9)
    axis = complex(eyes[1] - eyes[0])
    average, flattening = cv2.GaussianBlur(image, (0, 0), 0.1 * abs(axis)), rng.uniform(0.2, 0.65)
    level = rng.uniform(0, 50) if rng.random() < 0.7 else rng.uniform(170, 255)
    radius, glint_offset, glint_level = rng.uniform(0.025, 0.06), complex(*rng.normal(0, 0.025, 2)), rng.uniform(0, 200)
    for eye, pupil in zip(eyes, pupils, strict=True):
        x, y = _create_grid(pixels, eye, axis)
        image = _blend(image, average, flattening * np.exp(-(((x / 0.2) ** 2 + (y / 0.08) ** 2) ** 2)))
        x, y = _create_grid(pixels, pupil, axis)
        image = _blend(image, level, _to_mask((np.hypot(x, y) - radius) * abs(axis)))
        image += glint_level * np.exp(-((x - glint_offset.real) ** 2 + (y - glint_offset.imag) ** 2) / 0.02**2)
    return _to_pixels(image)


def compute_coverage(mask: Array, eyes: Points) -> Array:
    """Return the (2,) fraction of each eye's opening that `mask` covers."""
    samples = eyes[:, None] + _EYE_OFFSETS * (eyes[1] - eyes[0])
    rows = samples.imag.round().astype(int).clip(0, mask.shape[0] - 1)
    return mask[rows, samples.real.round().astype(int).clip(0, mask.shape[1] - 1)].mean(axis=1)
