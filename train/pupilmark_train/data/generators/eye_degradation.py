"""Simulates the exposure, optics, noise and compression of eye cameras."""

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels
from pupilmark_train.data.augment import apply_gamma, sample_log_uniform, sample_noise


def apply_camera_effects(pixels: Pixels, rng: Generator, *, overexposed: bool = False) -> Pixels:
    """Degrade less than for faces: the pupil of a dim infrared eye is only a few gray levels darker than its iris."""
    size = len(pixels)
    image = _apply_exposure(pixels, rng, overexposed=overexposed)
    is_downsampled = rng.random() < 0.35
    if is_downsampled:
        reduced_size = round(size * sample_log_uniform(rng, 0.22, 0.9))
        image = cv2.resize(image, (reduced_size, reduced_size), interpolation=cv2.INTER_AREA)
    image = _apply_optics(image, rng, max_sigma=0.8 if is_downsampled else 1.8)
    if rng.random() < 0.7:
        sigma = sample_log_uniform(rng, 0.004, 0.05) * min(cv2.mean(image)[0], 130)
        image += sample_noise(rng, len(image)) * np.float32(sigma + 4 * rng.random() ** 8)
    result = cv2.convertScaleAbs(cv2.max(image, np.zeros(1)))
    if rng.random() < 0.15:
        encoded = cv2.imencode(".jpg", result, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 95))])[1]
        result = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
    return cv2.resize(result, (size, size))


def _apply_exposure(pixels: Pixels, rng: Generator, *, overexposed: bool) -> Array:
    """Return float32 gray levels, which exceed 255 where the sensor saturates."""
    image = apply_gamma(pixels, rng).astype(np.float32)
    mean = cv2.mean(image)[0] + 1
    if overexposed:
        target_mean = rng.uniform(150, 270)
    elif rng.random() < 0.05:
        target_mean = rng.uniform(12, 40)
    else:
        target_mean = sample_log_uniform(rng, min(0.8 * mean, 45), max(1.2 * mean, 130))
    # Veiling glare raises the black level, as does a color sensor's response to infrared.
    random_value = rng.random()
    black_fraction = rng.uniform(0.2, 0.6) if random_value < 0.1 else rng.uniform(-0.1, 0.2) * (random_value < 0.45)
    illumination = np.exp(rng.standard_normal((3, 3), np.float32) * np.float32(rng.uniform(0, 0.22)))
    image *= cv2.resize(illumination * np.float32((1 - black_fraction) * target_mean / mean), image.shape)
    return image + np.float32(black_fraction * target_mean)


def _apply_optics(image: Array, rng: Generator, max_sigma: float) -> Array:
    """Apply defocus, motion blur, or a camera's sharpening. Each is symmetric, so that no edge moves."""
    random_value = rng.random()
    if random_value < 0.25:
        return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, max_sigma))
    if random_value < 0.3:
        kernel = np.zeros((5, 5), np.float32)
        x, y = np.round(rng.uniform(-1.3, 1.3, 2) * max_sigma).astype(int).tolist()
        cv2.line(kernel, (2 - x, 2 - y), (2 + x, 2 + y), (1,))
        kernel += kernel[::-1, ::-1]
        return cv2.filter2D(image, -1, kernel / kernel.sum())
    if random_value < 0.38:
        amount = rng.uniform(0.3, 1.2)
        return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), rng.uniform(0.7, 1.5)), -amount, 0)
    return image
