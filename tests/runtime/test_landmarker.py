import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from pupilmark import NAMES, Landmarker, PupilmarkError, eye_region, read_image
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import LANDMARK_INDEX, PUPIL_INDICES
from pupilmark.model import SHIPPED_MODELS_DIRECTORY
from pupilmark.verification.sample_inputs import PORTRAITS, generate_extreme_inputs
from pupilmark_dataset.synthesis.eye_warps import close_eyelid, shift_gaze
from support.records import compute_error_percent


def test_face_arrays_have_one_row_per_landmark(face):
    assert face.points.shape == (17, 2)
    assert face.confidence.shape == (17,)


def test_right_eye_is_on_the_image_left(face):
    assert face["right_pupil"][0] < face["nose_tip"][0] < face["left_pupil"][0]


def test_open_eyes_are_reported_as_open(face):
    assert {side: eye["open"] for side, eye in face.eyes.items()} == {"right": True, "left": True}


def test_pupil_landmarks_are_on_dark_pixels(face, portrait):
    for x, y in face.points[PUPIL_INDICES].round().astype(int):
        pupil, surroundings = portrait[y - 3 : y + 4, x - 3 : x + 4], portrait[y - 20 : y + 20, x - 20 : x + 20]
        assert np.median(pupil) < 0.6 * np.median(surroundings)


@pytest.mark.parametrize(("degrees", "scale"), [(0, 0.3), (0, 4), (45, 1), (-40, 0.7)])
def test_landmarks_are_equivariant_to_rotation_and_scale(landmarker, portrait, face, degrees, scale):
    matrix = cv2.getRotationMatrix2D((0, 0), degrees, scale)
    matrix[:, 2] = 400 * scale - matrix[:, :2] @ (256, 300)
    source = cv2.GaussianBlur(portrait, (0, 0), 0.4 / scale)
    (detected,) = landmarker.detect(cv2.warpAffine(source, matrix, (int(800 * scale),) * 2))
    assert compute_error_percent(detected.points, face.points @ matrix[:, :2].T + matrix[:, 2]) < 2.5


def test_image_without_a_face_returns_an_empty_list(landmarker, portrait):
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    for image in (
        *generate_extreme_inputs(InputSpec("frame", 300, 300)),
        noise,
        portrait[380:],
        np.zeros((1, 1), np.uint8),
        np.zeros((2, 3000), np.uint8),
    ):
        assert landmarker.detect(image) == []


@pytest.fixture(scope="module")
def multiscale_faces(portrait):
    """Detections in a 1080p frame with three faces: 40 pixels wide, the largest, and a medium one, from the left."""
    frame = np.full((1080, 1920, 3), 110, np.uint8)
    for left, scale in ((100, 0.22), (600, 1.5), (1400, 0.6)):
        resized = cv2.resize(portrait, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        frame[100 : 100 + resized.shape[0], left : left + resized.shape[1]] = resized
    return Landmarker(max_faces=5).detect(frame)


def test_faces_are_sorted_by_descending_size(multiscale_faces):
    assert [int(face["nose_tip"][0] // 450) for face in multiscale_faces] == [2, 3, 0]


def test_detected_face_ids_are_list_indices(multiscale_faces):
    assert [face.id for face in multiscale_faces] == [0, 1, 2]


@pytest.mark.parametrize("box", [(680, 50, 110, 130), (640, 10, 200, 220), (700, 80, 75, 80)])
def test_tight_or_loose_box_selects_its_face(landmarker, portrait, box):
    second_portrait = read_image(PORTRAITS[1].path)
    (detected,) = landmarker.detect(np.hstack([portrait[:512], second_portrait]), box=box)
    assert compute_error_percent(detected.points - (512, 0), landmarker.detect(second_portrait)[0].points) < 2


def test_box_without_a_face_returns_an_empty_list(landmarker, portrait):
    assert landmarker.detect(portrait, box=(20, 420, 150, 150)) == []


def test_mirror_swaps_names_but_not_coordinates(portrait, face):
    (detected,) = Landmarker(mirror=True).detect(portrait[:, ::-1])
    assert compute_error_percent(detected.points * (-1, 1) + (portrait.shape[1] - 1, 0), face.points) < 3


def test_only_the_occluded_landmark_has_low_confidence(landmarker, portrait, face):
    occluded = portrait.copy()
    cv2.circle(occluded, face["mouth_left"].astype(int).tolist(), 32, (190, 140, 120), -1)
    (detected,) = landmarker.detect(occluded)
    assert detected.confidence[LANDMARK_INDEX["mouth_left"]] < 0.3
    assert detected.confidence[PUPIL_INDICES].min() > 0.8


def test_only_the_landmark_outside_the_image_has_low_confidence(landmarker, portrait, face):
    (detected,) = landmarker.detect(portrait[:, : int(face["left_eye_outer"][0]) + 4])
    assert detected.confidence[LANDMARK_INDEX["left_brow_outer"]] < 0.3
    assert detected.confidence[LANDMARK_INDEX["right_pupil"]] > 0.8


@pytest.fixture(scope="module", params=[(False, "right"), (True, "left")], ids=["unmirrored", "mirrored"])
def closed_eye_case(request, landmarker):
    """(face, side): a detected face with one closed eye, and the expected name of that eye's side."""
    mirror, side = request.param
    image = read_image(PORTRAITS[1].path).copy()
    close_eyelid(image, xy_to_points(landmarker.detect(image)[0].points), side=0, fraction=1.0)
    (detected,) = Landmarker(mirror=mirror).detect(image)
    return detected, side


def test_closed_eye_is_reported_on_the_correct_side(closed_eye_case):
    face, closed_side = closed_eye_case
    assert {side for side, eye in face.eyes.items() if eye["open"] is False} == {closed_side}


def test_only_the_closed_eye_has_zero_pupil_confidence(closed_eye_case):
    face, closed_side = closed_eye_case
    assert face.confidence[LANDMARK_INDEX[f"{closed_side}_pupil"]] == 0
    assert face.confidence[PUPIL_INDICES].max() > 0.8


@pytest.fixture(scope="module", params=[-0.35, 0.35])
def shifted_gaze(request, landmarker, portrait, face):
    """(image, detected face, true pupil shift in pixels) for the portrait with its gaze shifted horizontally."""
    image, points = portrait.copy(), xy_to_points(face.points)
    for side in range(2):
        shift_gaze(image, points, side, request.param)
    (detected,) = landmarker.detect(image)
    return image, detected, (points.real - face.points[:, 0])[PUPIL_INDICES].mean()


def test_pupil_landmarks_move_with_gaze(shifted_gaze, face):
    _, detected, shift_px = shifted_gaze
    assert (detected.points - face.points)[PUPIL_INDICES, 0].mean() / shift_px > 0.6


def test_eye_region_does_not_move_with_gaze(shifted_gaze, face):
    image, detected, shift_px = shifted_gaze
    before, after = (eye_region(image, result, "left").to_frame @ (64, 64, 1) for result in (face, detected))
    assert abs(after[0] - before[0]) < abs(shift_px) / 2


@pytest.fixture(scope="module", params=product([False, True], ["right", "left"]), ids=str)
def rotated_eye(request, portrait):
    """An eye region of the portrait rotated by 25 degrees. `points` are the landmarks in the region's pixels."""
    mirror, side = request.param
    frame = cv2.warpAffine(portrait, cv2.getRotationMatrix2D((256, 250), 25, 1), (512, 600))
    (detected,) = Landmarker(mirror=mirror).detect(frame)
    region = eye_region(frame, detected, side, size=100)
    to_region = cv2.invertAffineTransform(region.to_frame)
    points = detected.points @ to_region[:, :2].T + to_region[:, 2]
    return SimpleNamespace(frame=frame, side=side, region=region, points=points)


def test_eye_region_is_centered_on_its_eye(rotated_eye):
    assert np.abs(rotated_eye.points[LANDMARK_INDEX[f"{rotated_eye.side}_pupil"]] - 49.5).max() < 12


def test_eye_region_is_upright(rotated_eye):
    assert rotated_eye.points[LANDMARK_INDEX["nose_tip"], 1] > 100
    assert abs(np.subtract(*rotated_eye.points[PUPIL_INDICES, 1])) < 6


def test_eye_region_matrix_maps_pixels_to_the_frame(rotated_eye):
    pixels, to_frame = rotated_eye.region
    x, y = (to_frame @ (20, 85, 1)).round().astype(int)
    assert np.abs(pixels[85, 20] - rotated_eye.frame[y, x].astype(int)).max() < 25


@pytest.mark.parametrize(("side", "size", "message"), [("both", 64, "side is 'both'"), ("left", 0, "size is 0")])
def test_invalid_eye_region_argument_raises(portrait, face, side, size, message):
    with pytest.raises(PupilmarkError, match=message):
        eye_region(portrait, face, side, size)


def test_detect_is_thread_safe(landmarker, clip_frames):
    expected = [landmarker.detect(frame)[0].points for frame in clip_frames]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal([faces[0].points for faces in pool.map(landmarker.detect, clip_frames)], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_faces": 0}, "max_faces is 0"),
        ({"threads": 1.5}, "threads is 1.5"),
        ({"backend": "gpu"}, "choose auto, cpu"),
        ({"box": (1, 2, 3)}, "expected x, y, width and height"),
        ({"box": (1, 2, 30, float("nan"))}, "expected x, y, width and height"),
        ({"model": "missing"}, "missing: not a model"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(PupilmarkError, match=message):
        Landmarker(**options)


def test_unknown_landmark_name_error_lists_valid_names(face):
    with pytest.raises(KeyError, match=NAMES[0]):
        face["chin"]


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.json", lambda content: content[:100], "model.json: is damaged"),
        ("model.json", lambda content: json.dumps(json.loads(content) | {"format_version": 9}).encode(), "version 9"),
        ("landmarks.cpu.onnx", lambda content: content[:-1], "landmarks.cpu.onnx: not the graph"),
    ],
)
def test_corrupt_model_error_names_the_file(tmp_path, name, corrupt, message):
    directory = shutil.copytree(SHIPPED_MODELS_DIRECTORY / "default", tmp_path / "model")
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(PupilmarkError, match=message):
        Landmarker(directory, "cpu")


@pytest.mark.parametrize("rotation_count", [1, 2, 3])
def test_face_is_detected_at_multiples_of_90_degrees(landmarker, portrait, face, rotation_count):
    expected, rotated = face.points, portrait
    for _ in range(rotation_count):
        expected, rotated = np.c_[expected[:, 1], rotated.shape[1] - 1 - expected[:, 0]], np.rot90(rotated)
    assert compute_error_percent(landmarker.detect(rotated)[0].points, expected) < 4


@pytest.fixture(scope="module")
def occluded_portrait(portrait, face):
    image = portrait.copy()
    image[round(face["nose_tip"][1]) - 15 :] = 90
    return image


@pytest.fixture(scope="module")
def occluded_face(landmarker, occluded_portrait):
    (detected,) = landmarker.detect(occluded_portrait)
    return detected


@pytest.fixture
def filtering_landmarker(face, occluded_face):
    return Landmarker(backend="cpu", min_score=(occluded_face.score + face.score) / 2)


def test_occlusion_lowers_the_score(face, occluded_face):
    assert occluded_face.score < face.score


def test_min_score_filters_detected_faces(filtering_landmarker, portrait, occluded_portrait):
    assert [len(filtering_landmarker.detect(image)) for image in (portrait, occluded_portrait)] == [1, 0]


def test_min_score_filters_tracked_faces(filtering_landmarker, portrait, occluded_portrait):
    frames = portrait, occluded_portrait
    assert [len(filtering_landmarker.track(frame, time_s)) for time_s, frame in enumerate(frames)] == [1, 0]
