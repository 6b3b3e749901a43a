from dataclasses import replace

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker, read_image
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, LANDMARK_INDEX, PUPIL_INDICES
from pupilmark.imaging.conversion import to_gray
from pupilmark.inference.eye_state import estimate_eye_states
from pupilmark.inference.eye_visibility import extract_eye_patches
from pupilmark.inference.face_builder import create_face
from pupilmark.inference.landmark_predictor import LandmarkPredictor
from pupilmark.inference.tasks import run_task
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_dataset.schema_files import load_schema
from pupilmark_dataset.synthesis import eye_occluders
from pupilmark_dataset.synthesis.eye_warps import close_eyelid


def get_states(face):
    return [eye["open"] for eye in face.eyes.values()]


def predict_landmarks(landmarker, image, crop):
    return run_task(LandmarkPredictor(landmarker.networks.landmarks).predict(image, [crop]))[0]


def paint_lenses(image, eyes, color):
    image, distance = image.copy(), abs(eyes[1] - eyes[0])
    for eye in eyes:
        cv2.ellipse(image, ((eye.real, eye.imag), (0.8 * distance, 0.55 * distance), 0), color, -1)
    return image


@pytest.fixture(scope="module")
def image():
    """A portrait without glasses."""
    return read_image(PORTRAITS[1].path)


@pytest.fixture(scope="module")
def points(landmarker, image):
    return xy_to_points(landmarker.detect(image)[0].points)


@pytest.fixture(scope="module")
def eyes(points):
    return points[EYE_OUTLINE_INDICES].mean(axis=1)


@pytest.fixture(scope="module")
def prediction(landmarker, image, points):
    return predict_landmarks(landmarker, image, Crop.from_landmarks(points))


def close_eyes(image, points, fraction):
    image, points = image.copy(), points.copy()
    for side in range(2):
        close_eyelid(image, points, side, fraction)
    return image


def test_eyes_behind_clear_glasses_are_open(face):
    assert get_states(face) == [True, True]


def test_closed_eyes_are_false_and_not_null(landmarker, image, points):
    assert get_states(landmarker.detect(close_eyes(image, points, 1))[0]) == [False, False]


def test_openness_falls_with_the_eyelid(landmarker, image, points):
    faces = [landmarker.detect(close_eyes(image, points, fraction))[0] for fraction in (0, 0.5, 1)]
    opened, half, closed = (face.eyes["left"]["openness"] for face in faces)
    assert 1 > opened > half + 0.1 > closed + 0.2


@pytest.mark.parametrize("color", [(10, 10, 10), (30, 60, 200), (220, 220, 230)], ids=["dark", "blue", "silver"])
def test_eyes_behind_opaque_lenses_are_null(landmarker, image, eyes, color):
    (face,) = landmarker.detect(paint_lenses(image, eyes, color))
    assert list(face.eyes.values()) == [{"open": None, "openness": None}] * 2
    assert face.confidence[PUPIL_INDICES].tolist() == [0, 0]


def test_hand_makes_only_the_eye_behind_it_null(landmarker, image, points, eyes):
    checked_count = 0
    for seed in range(12):
        covered, mask = eye_occluders.paint_hand(to_gray(image), eyes, np.random.default_rng(seed))
        coverage = eye_occluders.compute_coverage(mask, eyes)
        if coverage.max() > 0.99 and coverage.min() < 0.01:
            states = estimate_eye_states(predict_landmarks(landmarker, covered, Crop.from_landmarks(points)))
            assert [state["open"] for state in states] == [None if fraction > 0.5 else True for fraction in coverage]
            checked_count += 1
    assert checked_count >= 3


@pytest.mark.parametrize("level", [0, 128, 255])
def test_flat_frame_has_null_eyes(landmarker, prediction, level):
    flat = predict_landmarks(landmarker, np.full((512, 512), level, np.uint8), prediction.crop)
    assert [state["open"] for state in estimate_eye_states(flat)] == [None, None]


def test_dim_and_infrared_eyes_are_open(landmarker, image, points, eyes):
    rng = np.random.default_rng(0)
    variants = [
        image // 10,
        *(eye_occluders.simulate_infrared(to_gray(image), eyes, points[PUPIL_INDICES], rng) for _ in range(3)),
    ]
    assert [get_states(landmarker.detect(variant)[0]) for variant in variants] == [[True, True]] * 4


def test_small_face_has_null_eyes_and_keeps_its_pupil_confidence(landmarker, image, eyes):
    scale = 17 / abs(eyes[1] - eyes[0])
    (face,) = landmarker.detect(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
    assert get_states(face) == [None, None]
    assert face.confidence[PUPIL_INDICES].min() > 0.5


@pytest.mark.parametrize(("pupil_distance", "expected"), [(26, None), (60, True)])
def test_narrow_eye_is_judged_only_with_enough_pixels(prediction, pupil_distance, expected):
    points = prediction.points
    for outer, upper, inner, lower in EYE_OUTLINE_INDICES:
        points[upper] = points[lower] - 0.17j * abs(points[outer] - points[inner])
    points *= pupil_distance / abs(np.subtract(*points[PUPIL_INDICES]))
    crop = Crop.from_landmarks(points)
    narrow = replace(prediction, point_list=points.tolist(), crop=crop, predicted_crop=crop, confidence=np.ones(17))
    assert [state["open"] for state in estimate_eye_states(narrow)] == [expected] * 2


def test_eye_state_follows_the_schema(prediction):
    schema, points = load_schema("ibug68"), np.zeros(68, complex)
    for role, indices in schema.role_indices.items():
        points[indices] = prediction.point_list[LANDMARK_INDEX[role]]
    crop = prediction.predicted_crop.transform(factor=schema.crop_side / prediction.schema.crop_side)
    dense = replace(
        prediction, point_list=points.tolist(), schema=schema, predicted_crop=crop, confidence=np.full(68, 0.9)
    )
    assert estimate_eye_states(dense) == estimate_eye_states(prediction)


def compress_horizontally(prediction, factor):
    center = prediction.crop.center
    points = [point - (1 - factor) * (point - center).real for point in prediction.point_list]
    return replace(prediction, point_list=points)


def test_profile_has_null_eyes(prediction):
    assert [state["open"] for state in estimate_eye_states(compress_horizontally(prediction, 0.4))] == [None, None]


def test_foreshortening_multiplies_the_odds_of_each_confidence(prediction):
    turned = replace(compress_horizontally(prediction, 0.5), confidence=np.full(17, 0.8, np.float32))
    face = create_face(0, 1.0, turned, turned.point_list, [], (512, 512), mirror=False)
    ratio = np.linalg.norm(face["left_pupil"] - face["right_pupil"]) * 2.6 / abs(turned.predicted_crop.side)
    assert face.confidence / (1 - face.confidence) == pytest.approx(4 * (ratio / 0.95) ** 1.5, rel=1e-3)


def test_every_mode_gives_the_same_state(image, points, eyes):
    frames = [image, close_eyes(image, points, 0.6), close_eyes(image, points, 1), paint_lenses(image, eyes, (9, 9, 9))]
    results = []
    for landmarker in (Landmarker(), Landmarker(pupils=True)):
        faces = [landmarker.track(frame, index / 30)[0] for index, frame in enumerate(frames)]
        faces += [landmarker.detect(frame)[0] for frame in frames]
        results.append([(eye["open"], eye["openness"]) for face in faces for eye in face.eyes.values()])
    assert results[0] == results[1]
    assert {state for state, _ in results[0]} == {True, False, None}


def test_hidden_eye_has_no_size(image, eyes):
    large = cv2.resize(paint_lenses(image, eyes, (9, 9, 9)), None, fx=4, fy=4)
    (face,) = Landmarker(pupils=True).detect(large)
    assert [(eye["reason"], eye["pupil_diameter_px"]) for eye in face.eyes.values()] == [("not_visible", None)] * 2


@pytest.mark.parametrize(("size", "factor"), [(128, 1), (96, 1.4j)], ids=["larger input", "rolled and zoomed out"])
def test_patches_do_not_depend_on_the_networks_input(image, prediction, size, factor):
    crop = prediction.crop.transform(factor=factor)
    other = replace(prediction, crop=crop, network_input=crop.extract(image, size))
    for patch, expected in zip(extract_eye_patches(other), extract_eye_patches(prediction), strict=True):
        assert np.corrcoef(patch.ravel(), expected.ravel())[0, 1] > 0.9
