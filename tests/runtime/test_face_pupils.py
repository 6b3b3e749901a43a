"""Pupils in faces: the scale across frames, the eye state, and frames that are not a face."""

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker
from pupilmark.backends.ort.cpu import CpuBackend
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.inference.goggle_frames import GoggleFilter
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.inference.pupil_estimator import PupilEstimator
from pupilmark.inference.tasks import run_task
from pupilmark.model import Model
from pupilmark_bench.synthetic.rendered_reflex import SyntheticReflex, render_reflex_frames
from support.eyes import draw_eye


@pytest.fixture(scope="module")
def pupil_landmarker():
    return Landmarker(pupils=True)


@pytest.fixture(scope="module")
def face_image():
    return next(render_reflex_frames(SyntheticReflex(baseline_mm=5), iris_px=36))


@pytest.fixture(scope="module")
def face_points(pupil_landmarker, face_image):
    (face,) = pupil_landmarker.detect(face_image)
    return {name: face[name].round().astype(int) for name in face.names}


def crop_face(image, points, bottom):
    """Return `image` from above the brows to the row `bottom`, and as wide as the brows."""
    left, right = points["right_brow_outer"][0] - 15, points["left_brow_outer"][0] + 15
    return image[points["right_brow_inner"][1] - 50 : bottom, left:right]


def test_millimeters_are_steady_while_the_face_approaches(pupil_landmarker, face_image):
    pupil_landmarker.reset()
    whole_image, millimeters = Crop.from_box(0, 0, *face_image.shape), []
    for index in range(20):
        frame = whole_image.transform(factor=0.6 * 0.992**index).extract(face_image, round(0.6 * len(face_image)))
        (face,) = pupil_landmarker.track(frame, index / 30)
        millimeters.append(face.eyes["right"]["pupil_diameter_mm"])
    assert millimeters == pytest.approx([5] * 20, rel=0.04)


def test_face_in_pink_infrared_is_measured(pupil_landmarker, face_image):
    pink = (face_image[..., None] * [0.15, 0.8, 0.6] + [225, 10, 60]).clip(0, 255).astype(np.uint8)
    (face,) = pupil_landmarker.detect(pink)
    assert [eye["pupil_diameter_mm"] for eye in face.eyes.values()] == pytest.approx([5, 5], rel=0.05)


def test_small_face_reports_its_iris_size_and_no_pupil(pupil_landmarker, face_image):
    (face,) = pupil_landmarker.detect(cv2.resize(face_image, None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA))
    eye = face.eyes["left"]
    assert (eye["reason"], eye["mm_reason"], eye["pupil_diameter_px"]) == ("too_small", "too_small", None)
    assert eye["iris_diameter_px"] == pytest.approx(0.4 * 36, rel=0.15)


def test_close_face_without_its_mouth_is_kept(pupil_landmarker, face_image, face_points):
    assert pupil_landmarker.detect(crop_face(face_image, face_points, face_points["nose_tip"][1] + 50))


def test_close_masked_face_is_kept(pupil_landmarker, face_image, face_points):
    masked = face_image.copy()
    masked[face_points["nose_tip"][1] - 35 :] = 210
    assert pupil_landmarker.detect(crop_face(masked, face_points, face_points["mouth_left"][1] + 80))


def test_strip_of_two_eyes_gives_no_face(pupil_landmarker, face_image, face_points):
    assert pupil_landmarker.detect(crop_face(face_image, face_points, face_points["nose_tip"][1] - 45)) == []


@pytest.mark.parametrize("bottom_margin", [0, 300], ids=["nose outside the frame", "oversized irises"])
def test_face_predicted_around_a_goggles_eyes_is_rejected_with_one_warning(bottom_margin, caplog):
    frame = np.pad(np.hstack([draw_eye(), draw_eye()]), ((0, bottom_margin), (0, 0)))
    points = 239.5 + 89.5j + 240 * DEFAULT_SCHEMA.template
    crop, confidence = Crop.from_landmarks(points), np.where(DEFAULT_SCHEMA.template.imag < 0.3, 0.9, 0.3)
    prediction = LandmarkPrediction(points.tolist(), confidence, 1.0, crop, crop, frame, DEFAULT_SCHEMA)
    goggle_filter = GoggleFilter(PupilEstimator(CpuBackend().load(Model.open().load_graph("eye", "cpu"))))
    assert [run_task(goggle_filter.should_reject(frame, prediction)) for _ in range(2)] == [True, True]
    assert caplog.text.count("--eye") == 1
