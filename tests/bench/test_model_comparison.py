"""`pupilmark eval --model A --model B`: the pairing of faces, and the bootstrap interval."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark_bench.evaluation import model_comparison
from pupilmark_bench.evaluation.accuracy import FaceMatch
from pupilmark_bench.evaluation.model_comparison import compare_models
from pupilmark_bench.evaluation.paired_errors import PairedErrors, pair_face_matches
from pupilmark_dataset.labels import FaceAnnotation
from support.cli import get_error_line, invoke_pupilmark

RNG = np.random.default_rng(0)
BASELINE = RNG.lognormal(1.2, 0.5, 200)
NOISE = RNG.normal(0, 0.3, 200)
NOISE -= NOISE.mean()
SMALL_SCHEMA = LandmarkSchema.from_template({"nose_tip": 0.57j, "right_pupil": -0.5, "left_pupil": 0.5})


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(model_comparison, "_RESAMPLE_COUNT", 300)


def compare_errors(baseline, candidate, persons=None):
    persons = np.arange(len(baseline)) if persons is None else persons
    paired = PairedErrors(np.stack([baseline, candidate], axis=1), list(map(str, persons)), "the unit")
    return compare_models(["a", "b"], paired).candidates[0].metrics


def test_interval_of_the_mean_matches_the_paired_standard_error():
    metric = compare_errors(BASELINE, BASELINE + NOISE - 0.1)["mean_error_of_found"]
    half_width = 1.96 * NOISE.std() / np.sqrt(len(NOISE))
    assert metric.interval == pytest.approx((-0.1 - half_width, -0.1 + half_width), abs=0.15 * half_width)
    assert metric.verdict == "better"


def test_repeated_images_of_a_subject_do_not_narrow_the_interval():
    errors = BASELINE[:40], (BASELINE + NOISE)[:40]
    repeated = compare_errors(*(column.repeat(5) for column in errors), persons=np.arange(40).repeat(5))
    assert repeated["mean_error_of_found"].interval == pytest.approx(
        compare_errors(*errors)["mean_error_of_found"].interval
    )


def test_missed_faces_are_failures_and_do_not_improve_the_mean():
    metrics = compare_errors(BASELINE, np.where(np.percentile(BASELINE, 80) < BASELINE, np.inf, BASELINE))
    assert [metrics[name].verdict for name in ("missed_percent", "failed_percent", "p90_error")] == ["worse"] * 3
    assert metrics["mean_error_of_found"].interval == (0, 0)


def test_percentile_that_both_models_miss_has_no_interval():
    errors = np.where(np.arange(40) % 2, np.inf, BASELINE[:40])
    assert compare_errors(errors, errors)["p90_error"].verdict == "undetermined"


def test_few_subjects_give_no_interval():
    assert compare_errors(BASELINE[:9], BASELINE[:9] + 1)["median_error"].interval is None


def create_match(image, schema, shifts):
    """Return a match whose landmarks are off by `shifts`, in percent of the interpupillary distance."""
    points, mask = 100 * schema.template, np.ones(len(schema.names), bool)
    label = FaceAnnotation(image=Path(image), person=image, points=points, supervised_mask=mask, schema=schema)
    return FaceMatch(label, points + [shifts.get(name, 0) for name in schema.names])


def test_models_of_two_schemas_are_paired_on_common_landmarks_and_images():
    first = [create_match(image, DEFAULT_SCHEMA, {"nose_tip": 3, "mouth_left": 40}) for image in "abc"]
    second = [create_match("c", SMALL_SCHEMA, {"nose_tip": 9}), create_match("a", SMALL_SCHEMA, {"nose_tip": 6})]
    paired = pair_face_matches([first, second], SMALL_SCHEMA.names)
    assert paired.persons == ["a", "c"]
    np.testing.assert_allclose(paired.errors, [[1, 2], [1, 3]])


def test_faces_without_a_common_labeled_landmark_are_rejected():
    match = create_match("a", DEFAULT_SCHEMA, {})
    unlabeled = replace(match, label=replace(match.label, supervised_mask=np.arange(17) == 0))
    with pytest.raises(PupilmarkError, match="no face has a label for a landmark that all the models have: nose_tip"):
        pair_face_matches([[unlabeled], [unlabeled]], ["nose_tip"])


def run_eval(directory, output_directory, *models, options=()):
    arguments = [argument for model in models for argument in ("--model", model)]
    invoke_pupilmark("eval", directory, *arguments, *options, "--json", output_directory / "report.json", "--overwrite")
    return json.loads((output_directory / "report.json").read_text())


@pytest.mark.slow
def test_comparison_reports_the_errors_of_separate_evaluations(labeled_directory, tmp_path):
    directory = labeled_directory / "pts"
    comparison = run_eval(directory, tmp_path, "default", "fast", options=["--html", tmp_path / "page.html"])
    metric = comparison["candidates"][0]["metrics"]["median_error"]
    expected = [run_eval(directory, tmp_path, model)["median_error"] for model in ("default", "fast")]
    assert [metric["baseline"], metric["candidate"]] == pytest.approx(expected)
    assert "fast against default, on 10 faces" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_eye_networks_are_compared_on_close_ups(close_up_directory, tmp_path):
    comparison = run_eval(close_up_directory, tmp_path, "default", "fast")
    assert (comparison["label_type"], comparison["label_count"]) == ("eyes", 16)
    assert 0 < comparison["candidates"][0]["metrics"]["median_error"]["baseline"] < 10


@pytest.mark.slow
def test_box_model_does_not_differ_from_itself(labeled_directory, tmp_path):
    metric = run_eval(labeled_directory, tmp_path, "lowres", "lowres")["candidates"][0]["metrics"]["median_error"]
    assert metric["baseline"] > 0
    assert metric["interval"] == [0, 0]


def test_box_model_is_not_compared_with_a_detecting_model(labeled_directory):
    result = invoke_pupilmark("eval", labeled_directory, "--model", "default", "--model", "lowres", status=1)
    assert "is scored by another metric" in get_error_line(result)
