"""Geometric and photometric augmentations."""

import cmath
import math
from collections.abc import Sequence
from typing import TypeVar

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import Crop

_GRAY_LEVELS = np.arange(256, dtype=np.float32) / 255
# Generating noise per image would cost more than all other augmentations, so windows are sliced from one array.
_NOISE_TEXTURE = np.random.default_rng(0).standard_normal((1280, 1280), dtype=np.float32)


Item = TypeVar("Item")


def choose_random(rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def jitter_crop(crop: Crop, rng: Generator, strength: float = 1.0) -> Crop:
    """Perturb `crop`. `strength` 1 matches tracking errors, and 2 those of the search network and callers' boxes."""
    x, y, zoom, roll = rng.standard_normal(4).clip(-2.5, 2.5) * strength
    return crop.transform(complex(x, y) * 0.03, cmath.exp(complex(zoom * 0.06, roll * 0.1)))


def flip_horizontally(pixels: Pixels, points: Points) -> tuple[Pixels, Points]:
    """Mirror `pixels` and `points`. The points keep their order, so the caller must swap left and right."""
    return pixels[:, ::-1].copy(), pixels.shape[1] - 1 - points.conjugate()


def apply_pose_warp(padded: Pixels, points: Points, size: int, rng: Generator) -> tuple[Pixels, Points]:
    """Simulate a random yaw and pitch, and return the central (size, size) pixels of `padded` and the moved points.

    `points` are in pixels of that central region.
    """
    yaw, pitch = rng.uniform(-1, 1), rng.normal(0, 0.4)
    aspect_factor = math.exp(0.3 * yaw**2 - 0.3 * min(pitch**2, 1) + rng.normal(0, 0.04))
    center, margin = (size - 1) / 2, (len(padded) - size) / 2
    output_coordinates = np.arange(-size, 2 * size)
    normalized_offsets = ((output_coordinates - center) / size).clip(-0.5, 0.5)
    # The far side is compressed and the near side stretched. x and y are the source coordinates of each output pixel.
    x, y = (
        center + (output_coordinates - center) * step * (1 + curvature * normalized_offsets)
        for step, curvature in ((aspect_factor**0.6, 0.5 * yaw), (aspect_factor**-0.4, 0.3 * np.clip(pitch, -1, 1)))
    )
    maps = np.meshgrid(*((source[size : 2 * size] + margin).astype(np.float32) for source in (x, y)))
    pixels = cv2.remap(padded, maps[0], maps[1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return pixels, np.interp(points.real, x, output_coordinates) + 1j * np.interp(points.imag, y, output_coordinates)


def sample_random_crop(image: Pixels, rng: Generator, min_side: float) -> Crop:
    height, width = image.shape
    max_side = min(height, width)
    side = sample_log_uniform(rng, min(min_side, max_side), max_side)
    center = complex(rng.uniform(side / 2, width - side / 2 + 1), rng.uniform(side / 2, height - side / 2 + 1))
    return Crop(center, cmath.rect(side, rng.normal(0, 0.25)))


def apply_occlusion(pixels: Pixels, texture: Pixels, rng: Generator, center: complex, radius: float) -> Array:
    """Draw an ellipse or a rectangle of `texture` over `pixels`, in place. Return the mask of the occluded pixels."""
    mask = np.zeros_like(pixels)
    axes = (2 * radius * sample_log_uniform(rng, 0.6, 1.8), 2 * radius * sample_log_uniform(rng, 0.5, 1.2))
    shape = ((center.real, center.imag), axes, rng.uniform(0, 180))
    if rng.random() < 0.6:
        cv2.ellipse(mask, shape, (1,), thickness=-1)
    else:
        cv2.fillConvexPoly(mask, cv2.boxPoints(shape).astype(np.int32), (1,))
    contrast = rng.random() ** 2
    cv2.copyTo(cv2.convertScaleAbs(texture, alpha=contrast, beta=rng.uniform(0, 255) * (1 - contrast)), mask, pixels)
    return mask


def sample_noise(rng: Generator, size: int) -> Array:
    top, left = rng.integers(len(_NOISE_TEXTURE) - size, size=2)
    return _NOISE_TEXTURE[top : top + size, left : left + size]


def apply_gamma(pixels: Pixels, rng: Generator) -> Pixels:
    return cv2.LUT(pixels, (255 * _GRAY_LEVELS ** sample_log_uniform(rng, 0.7, 1.4)).round().astype(np.uint8))


def apply_degradation(pixels: Pixels, rng: Generator, min_scale: float) -> Pixels:
    """Apply uneven lighting, exposure, blur, downsampling by up to `min_scale`, noise and JPEG compression."""
    size = len(pixels)
    gamma, gain = sample_log_uniform(rng, 0.55, 1.8), sample_log_uniform(rng, 0.7, 1.3)
    image: Array = cv2.LUT(pixels, _GRAY_LEVELS**gamma * np.float32(255 * gain))
    if rng.random() < 0.6:
        knot_count = rng.integers(2, 6)
        illumination = np.exp(rng.normal(0, rng.uniform(0.1, 0.45), (knot_count, knot_count))).astype(np.float32)
        image *= cv2.resize(illumination, (size, size), interpolation=cv2.INTER_LINEAR)
    if rng.random() < 0.15:
        image *= sample_log_uniform(rng, 0.1, 0.6)

    random_value = rng.random()
    if random_value < 0.2:
        reduced_size = round(size * sample_log_uniform(rng, min_scale, 0.9))
        image = cv2.resize(cv2.resize(image, (reduced_size, reduced_size), interpolation=cv2.INTER_AREA), (size, size))
    elif random_value < 0.35:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 0.45 / min_scale))
    elif random_value < 0.42:
        motion_kernel = np.zeros((7, 7), np.float32)
        x, y = rng.integers(-3, 4, size=2).tolist()
        cv2.line(motion_kernel, (3 - x, 3 - y), (3 + x, 3 + y), (1,))
        image = cv2.filter2D(image, -1, motion_kernel / motion_kernel.sum())
    if rng.random() < 0.5:
        image += sample_noise(rng, size) * sample_log_uniform(rng, 0.5, 7)

    result = image.clip(0, 255).round().astype(np.uint8)
    if rng.random() < 0.1:
        encoded = cv2.imencode(".jpg", result, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 80))])[1]
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
    return result
