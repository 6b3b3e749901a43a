"""Image augmentations."""

import numpy as np
import pytest

from pupilmark_dataset.labels import MISSING_POINT
from pupilmark_dataset.synthesis.eye_renderer import create_pixel_grid
from pupilmark_train.data.augment import apply_pose_warp


@pytest.mark.parametrize("seed", range(20))
def test_pose_warp_moves_labels_with_the_pixels(seed):
    rng = np.random.default_rng(seed)
    point = complex(*rng.uniform(25, 70, 2))
    blob = 255 * np.exp(-(np.abs(create_pixel_grid(144, 144) - (point + 24 + 24j)) ** 2) / 4)
    pixels, (moved, missing) = apply_pose_warp(blob.round().astype(np.uint8), np.array([point, MISSING_POINT]), 96, rng)
    assert abs(np.average(create_pixel_grid(96, 96), weights=pixels) - moved) < 0.1
    assert np.isnan(missing)
