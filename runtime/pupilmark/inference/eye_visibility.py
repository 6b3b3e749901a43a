"""The classifier that decides whether an eye is visible, or hidden as by sunglasses or a hand.

It is a three-layer convolutional network on a patch of the landmark network's input. It runs in NumPy, since a launch
on any backend would take longer than its arithmetic. `pupilmark_train.eye_visibility` trains it.
"""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.schema import SIDE_IN_PUPIL_DISTANCES
from pupilmark.inference.landmark_predictor import LandmarkPrediction

WEIGHTS_PATH = Path(__file__).parents[1] / "assets" / "eye_visibility.npy"
PATCH_SIZE = 24
PUPIL_DISTANCE_PX = 96 / SIDE_IN_PUPIL_DISTANCES
"""The scale of a patch, which is that of the shipped landmark networks' input."""
CONVOLUTIONS = ((4, 16), (3, 24), (3, 32))
"""The kernel size and the channel count of each layer. Each has a stride of 2, no padding and a ReLU."""
MAX_CONFIDENCE = 0.999
"""Confidences are clipped to this and to its complement, so that their logits are finite."""
# An input within this relative difference of the patch's scale and roll is sliced, which is faster than resampling.
_MAX_SLICE_DISTORTION = 0.15
_AVERAGING_WEIGHTS = np.full(PATCH_SIZE**2, PATCH_SIZE**-2, np.float32)
_EYE_OPENING = np.s_[8:16, 5:19]
# A logistic regression of 64 validation faces with real sunglasses against 2,227 with visible eyes. The threshold
# rejects about 1% of the latter, most of which are mislabeled.
_LOGIT_WEIGHT, _CONTRAST_WEIGHT, _CENTER_LEVEL_WEIGHT, _CENTER_CONTRAST_WEIGHT = 1.29, -2.6, -1.61, 3.17
_MAX_LENS_SCORE = 2.9
_MAX_LENS_LOGIT = 6  # above this in both eyes, the test for lenses is skipped


class _Layer(NamedTuple):
    window_indices: Array
    """(2 * output positions, kernel positions) rows of the layer's input, which holds both eyes."""
    weights: Array
    floor: Array
    """The negated bias: relu(x + bias) is maximum(x, -bias) + bias, and the next layer absorbs that last term."""


def extract_eye_patches(prediction: LandmarkPrediction) -> list[Pixels]:
    """Return an upright (PATCH_SIZE, PATCH_SIZE) patch around each eye. The second is flipped to resemble the first."""
    pixels, points, schema = prediction.network_input, prediction.point_list, prediction.schema
    height, width = pixels.shape[:2]
    step = prediction.crop.side / max(height, width)
    patch_step = prediction.predicted_crop.side / (schema.crop_side * PUPIL_DISTANCE_PX * step)
    is_aligned = abs(patch_step - 1) < _MAX_SLICE_DISTORTION
    patches = []
    for outer, _, inner, _ in schema.eye_outline_indices:
        center = ((points[outer] + points[inner]) / 2 - prediction.crop.center) / step
        center += complex(width - 1, height - 1) / 2
        left, top = math.floor(center.real) + 1 - PATCH_SIZE // 2, math.floor(center.imag) + 1 - PATCH_SIZE // 2
        if is_aligned and 0 <= left <= width - PATCH_SIZE and 0 <= top <= height - PATCH_SIZE:
            patches.append(pixels[top : top + PATCH_SIZE, left : left + PATCH_SIZE])
        else:
            patches.append(Crop(center, patch_step * PATCH_SIZE).extract(pixels, PATCH_SIZE))
    return [patches[0], patches[1][:, ::-1]]


def find_visible_eyes(patches: Sequence[Pixels], confidences: Sequence[Sequence[float]]) -> list[bool]:
    """Return whether each of two eyes is visible. The arguments are those of `compute_visibility_logits`."""
    right, left = logits = compute_visibility_logits(patches, confidences)
    if min(logits) < _MAX_LENS_LOGIT and _has_dark_lenses(patches, logits):
        return [False, False]
    return [right > 0, left > 0]


def _has_dark_lenses(patches: Sequence[Pixels], logits: Sequence[float]) -> bool:
    """Detect the real sunglasses that the network, which has seen only painted ones, passes with a low logit.

    They give both patches a high contrast, and a center that is flat compared with that of an eye.
    """
    score = 0.0
    for patch, logit in zip(patches, logits, strict=True):
        (mean, deviation), (center_mean, center_deviation) = map(_compute_moments, (patch, patch[_EYE_OPENING]))
        score += (
            _LOGIT_WEIGHT * max(logit, 0)
            + _CONTRAST_WEIGHT * math.log(deviation / mean)
            + _CENTER_LEVEL_WEIGHT * math.log(center_mean / mean)
            + _CENTER_CONTRAST_WEIGHT * math.log(center_deviation / deviation)
        )
    return score / 2 < _MAX_LENS_SCORE


def _compute_moments(pixels: Pixels) -> tuple[float, float]:
    """Return the mean and the standard deviation, with offsets that keep their ratios finite on a black image."""
    mean, deviation = cv2.meanStdDev(pixels)
    return mean.item() + 4, deviation.item() + 1


def compute_visibility_logits(
    patches: Sequence[Pixels], confidences: Sequence[Sequence[float]], weights_path: Path = WEIGHTS_PATH
) -> list[float]:
    """Return the network's logit for each of two eyes, which is positive if the eye is visible.

    `confidences` has those of each eye's outer corner, upper lid, inner corner and lower lid.
    """
    layers, patch_weights, confidence_weights, bias = _load_weights(weights_path)
    features: Array = np.concatenate(patches, dtype=np.float32).reshape(2, -1)
    for patch in features:
        patch -= float(patch.dot(_AVERAGING_WEIGHTS))
        patch *= 1 / (math.sqrt(patch.dot(patch)) / PATCH_SIZE + 1)
    features = features.ravel()
    for window_indices, weights, floor in layers:
        windows = features.take(window_indices, axis=0, mode="clip")  # the default mode's bounds check is slower
        features = np.maximum(windows.reshape(len(windows), -1).dot(weights), floor)
    logits = features.reshape(2, -1).dot(patch_weights).tolist()
    for side, values in enumerate(confidences):
        for weight, confidence in zip(confidence_weights, values, strict=True):
            clipped = min(max(confidence, 1 - MAX_CONFIDENCE), MAX_CONFIDENCE)
            logits[side] += weight * math.log(clipped / (1 - clipped))
    return [logits[0] + bias, logits[1] + bias]


@cache
def _load_weights(path: Path) -> tuple[list[_Layer], Array, list[float], float]:
    """Return the convolutions, the output's weights of their features, and its confidence weights and bias.

    The file is one vector of these in order. A convolution is its (row, column, input, output) kernel, then its bias.
    """
    values = np.load(path).astype(np.float32)
    layers, size = [], PATCH_SIZE
    input_bias: Array = np.zeros(1, np.float32)
    for kernel_size, output_count in CONVOLUTIONS:
        positions = np.arange(2 * size * size).reshape(2, size, size)
        windows = np.lib.stride_tricks.sliding_window_view(positions, (1, kernel_size, kernel_size))[:, ::2, ::2]
        weight_count = kernel_size**2 * len(input_bias) * output_count
        weights, bias, values = np.split(values, [weight_count, weight_count + output_count])
        weights = weights.reshape(-1, output_count)
        size, input_bias = windows.shape[1], bias + np.tile(input_bias, kernel_size**2) @ weights
        layers.append(_Layer(windows.reshape(-1, kernel_size**2), weights, np.tile(-input_bias, (2 * size**2, 1))))
    patch_weights, confidence_weights, bias = np.split(values, [-5, -1])
    output_bias = bias.item() + float(np.tile(input_bias, size**2) @ patch_weights)
    return layers, patch_weights, confidence_weights.tolist(), output_bias
