import cmath
import math

import cv2
import numpy as np
import pytest

from pupilmark.geometry.ellipse import Ellipse
from pupilmark_dataset.synthesis import occluders
from pupilmark_dataset.synthesis.eye_renderer import (
    EyeIntensities,
    compute_visible_pupil_fraction,
    render_eye,
    render_eyeball,
)
from pupilmark_dataset.synthesis.shading import create_pixel_grid, sample_smooth_noise


@pytest.fixture(scope="module")
def hard_truths():
    rng = np.random.default_rng(0)
    return [render_eye(rng, hard=True)[1] for _ in range(120)]


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_rendered_pupil_has_the_labeled_area(seed, hard):
    grid, iris = create_pixel_grid(96, 96), Ellipse(48 + 48j, 70, 0.2j)
    pupil = Ellipse(46 + 49j, 20 + 8 * seed, 0.2j)
    # With a black iris and sclera, the pupil's coverage is the ratio to an image that is all pupil.
    partial, full = (
        render_eyeball(grid, ellipse, iris, EyeIntensities(0, 0, 0, 1), np.random.default_rng(seed), hard=hard)
        for ellipse in (pupil, Ellipse(iris.center, 500))
    )
    assert (partial / full).sum() == pytest.approx(math.pi / 4 * pupil.major * pupil.minor, rel=0.02)


def test_hard_eyes_cover_faint_irises_oblique_views_and_extreme_pupils(hard_truths):
    ratios = [truth.pupil.major / truth.iris.major for truth in hard_truths]
    assert min(ratios) < 0.13
    assert max(ratios) > 0.75
    assert min(truth.iris.minor / truth.iris.major for truth in hard_truths) < 0.6
    assert 0.2 < np.mean([truth.has_faint_iris for truth in hard_truths]) < 0.5


def test_closed_eye_has_no_visible_pupil(hard_truths):
    assert {truth.visible_pupil_fraction for truth in hard_truths if truth.openness == 0} == {0}


@pytest.mark.parametrize(("degrees", "expected"), [(0, 1.0), (90, 0.75)])
def test_visible_fraction_uses_the_height_of_a_rotated_pupil(degrees, expected):
    pupil = Ellipse.from_axes(0j, 20, 10, math.radians(degrees))
    assert compute_visible_pupil_fraction(-5, math.inf, pupil) == pytest.approx(expected)


def test_smooth_noise_equals_cubic_resizing():
    knots = 1 + 0.2 * np.random.default_rng(0).standard_normal((5, 5), np.float32)
    expected = cv2.resize(knots, (40, 30), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(sample_smooth_noise(np.random.default_rng(0), (30, 40), 5, 0.2), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_goggle_rim_leaves_the_clearance_unchanged(seed):
    pixels, center = np.full((64, 64), 120, np.uint8), 30 + 33j
    result = occluders.add_goggle_rim(pixels, center, 14, np.random.default_rng(seed))
    assert (result[np.abs(create_pixel_grid(64, 64) - center) < 10] == 120).all()
    assert (result != 120).any()


@pytest.mark.parametrize("seed", range(5))
def test_opaque_lens_hides_the_iris(seed):
    iris = Ellipse(32 + 32j + cmath.rect(8, seed), 14)
    first, second = (
        occluders.add_opaque_lens(
            np.full((64, 64), level, np.uint8), iris, np.zeros((64, 64), np.uint8), np.random.default_rng(seed)
        )
        for level in (0, 255)
    )
    is_near_iris = np.abs(iris.to_unit_circle(create_pixel_grid(64, 64))) < 1.5
    np.testing.assert_array_equal(first[is_near_iris], second[is_near_iris])
