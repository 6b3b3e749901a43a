"""The passes of the landmark network that refine a new face."""

import pytest

from pupilmark import read_image
from pupilmark.inference.face_detector import TwoStageDetector
from pupilmark.inference.tasks import run_task
from pupilmark.verification.sample_inputs import PORTRAITS


@pytest.fixture(scope="module")
def face_detector(landmarker):
    return TwoStageDetector(landmarker.networks.landmarks, landmarker.networks.search)


@pytest.fixture(scope="module")
def clear_portrait():
    """The portrait with no spectacles, whose landmarks are all confident."""
    return read_image(PORTRAITS[1].path)


@pytest.fixture(scope="module")
def face_crop(face_detector, clear_portrait):
    return run_task(face_detector.detect(clear_portrait, None))[0].predicted_crop


@pytest.fixture(scope="module")
def occluded_portrait(clear_portrait, face_crop):
    occluded = clear_portrait.copy()
    occluded[int(face_crop.center.imag + 0.15 * abs(face_crop.side)) :] = 90
    return occluded


def test_confident_face_is_final_after_one_pass(face_detector, clear_portrait, face_crop):
    crop = face_crop.transform(0.04)
    assert run_task(face_detector.refine_crop(clear_portrait, crop)).crop == crop


def test_distant_crop_is_refined(face_detector, clear_portrait, face_crop):
    assert run_task(face_detector.refine_crop(clear_portrait, face_crop.transform(0.12))).crop_error < 0.015


def test_occluded_face_is_refined_from_a_near_crop(face_detector, occluded_portrait, face_crop):
    crop = face_crop.transform(0.04)
    assert run_task(face_detector.refine_crop(occluded_portrait, crop)).crop != crop
