"""The limbus search, the patches that edge fits sample, and the choice of channel."""

import numpy as np
import pytest

from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.inference.edge_fit import Patch
from pupilmark.inference.eye_channel import select_channel
from pupilmark.inference.iris_edge import fit_iris_edge
from support.eyes import EYE_CENTER, IRIS_PX, PUPIL_PX, draw_eye

PUPIL = Ellipse(EYE_CENTER, PUPIL_PX)


def fit_from_guess(image, guess_px, offset=0j):
    return fit_iris_edge(image, 0, PUPIL, Ellipse(EYE_CENTER + offset, guess_px), iris_confidence=0.3)


@pytest.mark.parametrize("iris_level", [60, 150, 180])
def test_limbus_is_found_from_a_wrong_guess(iris_level):
    rng, image = np.random.default_rng(0), draw_eye(iris_level=iris_level)
    for _ in range(10):
        fit = fit_from_guess(image, IRIS_PX * rng.uniform(0.6, 1.15), complex(*rng.normal(0, 4, 2)))
        assert fit.ellipse.major == pytest.approx(IRIS_PX, rel=0.02)
        assert fit.probability > 0.9


@pytest.mark.parametrize("upper_lid", [0.3, 0.45])
def test_eyelids_are_not_taken_for_a_limbus(upper_lid):
    image = draw_eye(iris_level=200, upper_lid=upper_lid)
    assert max(fit_from_guess(image, guess_px).probability for guess_px in (55, 70, 90, 110)) < 0.5


def test_collarette_is_not_taken_for_a_limbus():
    rows, columns = np.mgrid[:180, :240]
    is_inside = np.abs(columns + 1j * rows - EYE_CENTER) < 0.3 * IRIS_PX
    image = (draw_eye(iris_level=200) * np.where(is_inside, 0.9, 1)).astype(np.uint8)
    assert fit_from_guess(image, 0.65 * IRIS_PX).probability < 0.5


def test_faint_outline_that_contradicts_a_confident_network_is_not_evidence():
    image, guess = draw_eye(iris_level=180), Ellipse(EYE_CENTER, 0.75 * IRIS_PX)
    unsure, confident = (fit_iris_edge(image, 0, PUPIL, guess, confidence).probability for confidence in (0.3, 0.99))
    assert confident < 0.85 < unsure


def test_one_side_of_the_limbus_is_not_evidence():
    assert fit_from_guess(draw_eye(upper_lid=0.3)[:, :140], IRIS_PX).probability < 0.5


def test_patch_pixels_lie_at_their_stated_image_positions():
    rng, ramp = np.random.default_rng(0), np.add.outer(np.arange(70), 2 * np.arange(90)).astype(np.uint8)
    for _ in range(100):
        patch = Patch.extract(ramp, 0, complex(*rng.uniform(-50, 150, 2)), rng.uniform(1, 60), rng.uniform(0, 9))
        row, column = (rng.integers(length) for length in patch.levels.shape)
        position = complex(column, row) * patch.step + patch.origin
        assert patch.levels[row, column] == pytest.approx(position.imag + 2 * position.real, abs=0.01)


@pytest.mark.parametrize(
    ("gains", "offsets", "expected_channel"),
    [
        pytest.param((1, 1, 1), (0, 0, 0), 0, id="gray"),
        pytest.param((0.7, 0.4, 0.3), (0, 10, 10), 0, id="brown iris"),
        pytest.param((0.15, 0.7, 0.5), (225, 20, 110), 1, id="red near saturation"),
        pytest.param((3, 0.8, 0.5), (0, 0, 60), 1, id="red clipped"),
        pytest.param((0.1, 0.1, 1), (0, 0, 0), 2, id="blue light"),
    ],
)
def test_channel_has_the_most_usable_contrast(gains, offsets, expected_channel):
    image = (draw_eye()[..., None] * np.array(gains, float) + offsets).clip(0, 255).astype(np.uint8)
    assert select_channel(image, Crop(EYE_CENTER, 1.6 * IRIS_PX)) == expected_channel
