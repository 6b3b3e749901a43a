"""The estimate of an iris's diameter over time."""

import numpy as np
import pytest

from pupilmark.geometry.ellipse import Ellipse
from pupilmark.inference.iris_edge import IrisFit
from pupilmark.inference.iris_scale import IrisScale

FRAME_COUNT = 150


def estimate_diameters(fitted_px, pupil_px=40.0, reference_px=1.0):
    """Return the estimate in each frame at 30 fps, or NaN. A NaN in `fitted_px` is a fit that found no limbus."""
    scale, estimates = IrisScale(), []
    for index, (fitted, pupil, reference) in enumerate(np.broadcast(fitted_px, pupil_px, reference_px)):
        scale.observe_pupil(pupil, index / 30)
        scale.add_fit(IrisFit(Ellipse(0j, fitted), float(np.isfinite(fitted)), 0.01), reference, index / 30)
        estimate = scale.estimate_diameter(reference, pupil, index / 30)
        estimates.append(estimate[0] if estimate else np.nan)
    return np.array(estimates)


@pytest.mark.parametrize("seed", range(10))
def test_estimate_never_jumps_while_the_pupil_is_steady(seed):
    rng = np.random.default_rng(seed)
    levels = np.repeat(rng.choice([60, 100, 100, 140, np.nan], FRAME_COUNT), rng.integers(1, 9, FRAME_COUNT))
    estimates = estimate_diameters(levels * rng.normal(1, 0.02, len(levels)))
    assert np.nanmax(np.abs(np.diff(np.log(estimates)))) <= 0.0101


def test_isolated_outliers_do_not_move_the_estimate():
    fitted = np.where(np.arange(FRAME_COUNT) % 4 == 3, 60.0, 100.0)
    assert estimate_diameters(fitted) == pytest.approx(100, rel=0.01)


def test_constriction_does_not_move_the_estimate():
    assert estimate_diameters(100.0, np.linspace(60, 30, 20)) == pytest.approx(100)


def test_estimate_follows_a_change_of_distance():
    zoom = np.geomspace(1, 1.6, FRAME_COUNT)
    assert estimate_diameters(100 * zoom, 40 * zoom) == pytest.approx(100 * zoom, rel=0.025)


def test_estimate_follows_the_reference_between_fits():
    zoom = np.geomspace(1, 1.1, 20)
    fitted = np.where(np.arange(20) < 10, 100 * zoom, np.nan)
    assert estimate_diameters(fitted, 40 * zoom, 90 * zoom) == pytest.approx(100 * zoom)


def test_estimate_restarts_at_a_cut():
    zoom = np.repeat([1, 1.5], 10)
    assert estimate_diameters(100 * zoom, 40 * zoom) == pytest.approx(100 * zoom)


def test_estimate_expires_without_evidence():
    estimates = estimate_diameters(np.where(np.arange(2 * FRAME_COUNT) < FRAME_COUNT, 100, np.nan))
    assert estimates[FRAME_COUNT + 30] == pytest.approx(100)
    assert np.isnan(estimates[FRAME_COUNT + 75 :]).all()


def test_rare_detections_give_no_estimate():
    assert np.isnan(estimate_diameters(np.where(np.arange(FRAME_COUNT) % 10 == 9, 70, np.nan))).all()
