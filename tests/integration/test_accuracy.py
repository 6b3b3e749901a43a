"""Accuracy bounds of the shipped model on the labeled datasets."""

import json

import numpy as np
import pytest

from pupilmark import Landmarker, read_image
from pupilmark.sources.video import VideoFile
from pupilmark_bench.evaluation.accuracy import evaluate_landmarker
from pupilmark_bench.evaluation.evaluator import evaluate_model, read_evaluation_labels
from pupilmark_bench.studies.hard_conditions import CONDITIONS, score_condition
from pupilmark_dataset.loading import read_faces
from support.cli import run_pupilmark
from support.records import parse_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faces_300w(data_directory):
    return [face for face in read_faces(data_directory / "300w") if face.is_test]


@pytest.fixture(scope="module")
def int8_accuracy(faces_300w):
    return evaluate_landmarker(Landmarker(backend="cpu", max_faces=10), faces_300w, 10)


def test_300w_common_accuracy(int8_accuracy):
    assert int8_accuracy.faces == 554
    assert int8_accuracy.median_error <= 3.5
    assert int8_accuracy.missed_percent <= 1


def test_int8_matches_fp32_accuracy(int8_accuracy, faces_300w):
    fp32_accuracy = evaluate_landmarker(Landmarker("fp32", "cpu", max_faces=10), faces_300w, 10)
    assert int8_accuracy.median_error - fp32_accuracy.median_error <= 0.05


def test_bioid_pupils_are_within_5_percent(data_directory, landmarker):
    assert (
        evaluate_landmarker(landmarker, read_faces(data_directory / "bioid"), 1).worse_pupil_within_percent["5"] >= 90
    )


def test_false_positive_rate_on_images_without_faces(data_directory, landmarker):
    held_out = [path for path in (data_directory / "no_faces").iterdir() if int(path.name.split("_")[0]) % 2 == 0]
    assert np.mean([bool(landmarker.detect(read_image(path))) for path in held_out]) <= 0.02


@pytest.fixture(scope="module")
def talking_face_results(data_directory):
    tracker, video = Landmarker(backend="cpu"), VideoFile(data_directory / "videos/talking_face.mp4")
    return [tracker.track(frame.pixels, frame.time_s) for frame in video.read_frames()]


def test_talking_face_is_tracked_with_one_id(talking_face_results):
    ids = [faces[0].id for faces in talking_face_results if faces]
    assert len(ids) >= 0.99 * len(talking_face_results)
    assert set(ids) == {0}


def test_talking_face_has_a_plausible_closed_eye_rate(talking_face_results):
    assert 0.005 < np.mean([not faces[0].eyes["left"]["open"] for faces in talking_face_results if faces]) < 0.15


@pytest.mark.parametrize("condition", CONDITIONS)
def test_faces_are_detected_under_hard_conditions(faces_300w, condition):
    scores = score_condition(condition, faces_300w[::14])
    assert scores.missed_percent <= 5
    assert scores.median_error <= 5


@pytest.fixture(scope="module")
def eye_scores(data_directory):
    labels = read_evaluation_labels([data_directory / "eyes_ir", data_directory / "eyes_visible"])
    return evaluate_model(labels).report.by_light


def test_infrared_pupil_accuracy_on_held_out_people(eye_scores):
    assert eye_scores["infrared"].median_pupil_error <= 3
    assert eye_scores["infrared"].within_10_percent >= 95


def test_color_pupil_accuracy_on_held_out_people(eye_scores):
    color = eye_scores["colour"]
    assert color.accepted_percent >= 70
    assert color.median_pupil_error <= 7
    assert color.median_iris_error <= 3


@pytest.fixture(scope="module")
def blink_recording(data_directory, tmp_path_factory):
    """The records of an infrared eye video with three blinks, and the eye's `trace` summary."""
    directory = tmp_path_factory.mktemp("blinks")
    run_pupilmark("run", data_directory / "videos/ir_eye_three_blinks.mp4", "--eye", "--out", directory / "a.jsonl")
    run_pupilmark("trace", directory / "a.jsonl", "--json", directory / "a.json")
    (eye,) = json.loads((directory / "a.json").read_text())["eyes"]
    return parse_records((directory / "a.jsonl").read_text()), eye


def test_trace_detects_three_blinks(blink_recording):
    _, eye = blink_recording
    assert len(eye["blinks_s"]) == 3
    assert eye["measured_percent"] > 70


def test_pupil_is_not_measured_during_a_blink(blink_recording):
    records, eye = blink_recording
    for record in records:
        if any(start <= record["time_s"] < end for start, end in eye["blinks_s"]):
            assert record["eye"]["pupil_diameter_px"] is None
