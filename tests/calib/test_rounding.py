"""Rounding of convolution kernels to integers."""

import cv2
import numpy as np
import pytest

from pupilmark_calib.rounding import round_kernels


@pytest.mark.parametrize("size", [3, 8])
def test_output_error_on_an_image_is_below_that_of_nearest_rounding(portrait, size):
    weights = np.random.default_rng(0).uniform(-60, 60, (16, 4, size, size))
    image = cv2.resize(portrait[..., 0], (96, 96), interpolation=cv2.INTER_AREA).astype(float)
    patches = np.lib.stride_tricks.sliding_window_view(image - image.mean(), (size, size))
    error, nearest_error = (
        np.tensordot(rounded - weights, patches, ((2, 3), (2, 3))).std()
        for rounded in (round_kernels(weights, 64), weights.round())
    )
    assert error < 0.8 * nearest_error


@pytest.mark.parametrize("max_weight", [64, 127])
def test_result_stays_within_the_limit(max_weight):
    weights = max_weight - np.random.default_rng(1).uniform(0, 0.6, (64, 16, 3, 3))
    for sign in (1, -1):
        assert np.abs(round_kernels(sign * weights, max_weight).astype(int) - sign * weights).max() < 2
        assert np.abs(round_kernels(sign * weights, max_weight).astype(int)).max() == max_weight


def test_integers_are_unchanged():
    weights = np.random.default_rng(2).integers(-64, 65, (4, 3, 3, 5))
    np.testing.assert_array_equal(round_kernels(weights.astype(np.float32), 64), weights)
