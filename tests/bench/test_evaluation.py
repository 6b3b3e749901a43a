"""The landmark metrics, and `pupilmark eval`."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from pupilmark.geometry.schema import FACE_TEMPLATE, PUPIL_INDICES
from pupilmark.imaging.image_io import write_image
from pupilmark_bench.evaluation.accuracy import FaceMatch, score_matches
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_faces
from pupilmark_dataset.metrics import compute_landmark_errors, compute_percentile, find_nearest_face
from support.cli import get_error_line, invoke_pupilmark
from support.paths import PORTRAIT

LABEL = FaceAnnotation(image=PORTRAIT, points=FACE_TEMPLATE * 50, supervised_mask=np.arange(17) != 3, person="someone")


def test_nearest_face_is_scored_on_supervised_points():
    errors = compute_landmark_errors(LABEL, find_nearest_face(LABEL, [LABEL.points + 20, LABEL.points + 2j]))
    assert np.isnan(errors[3])
    assert errors[LABEL.supervised_mask] == pytest.approx(4)


@pytest.mark.parametrize("detections", [[], [LABEL.points + 26]], ids=["none", "distant"])
def test_face_without_a_near_detection_has_infinite_error(detections):
    assert np.isinf(compute_landmark_errors(LABEL, find_nearest_face(LABEL, detections))[LABEL.supervised_mask]).all()


def test_percentiles_include_missed_faces():
    errors = np.array([1, 2, 3, np.inf, np.inf])
    assert (compute_percentile(errors, 50), compute_percentile(errors, 90)) == (3, np.inf)


def test_gaze_table_detects_a_model_that_predicts_the_eye_center():
    labels = [
        FaceAnnotation(
            image=PORTRAIT,
            points=50 * FACE_TEMPLATE + shift * np.isin(range(17), PUPIL_INDICES),
            supervised_mask=np.ones(17, bool),
            person="",
        )
        for shift in [0] * 16 + [4] * 4
    ]
    all_eyes, averted = score_matches([FaceMatch(label, 50 * FACE_TEMPLATE) for label in labels], 1).pupils_by_gaze.rows
    assert all_eyes[1:3] == [40, 0]
    assert averted[1:4] == [8, pytest.approx(8), 0]


def test_eval_counts_a_missed_face_as_a_failure(labeled_directory, tmp_path):
    directory = shutil.copytree(labeled_directory / "london", tmp_path / "set")
    write_image(directory / "000.png", np.zeros((240, 240), np.uint8))
    stdout = invoke_pupilmark("eval", directory, "--json", tmp_path / "a.json").stdout
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["faces"], report["missed_percent"], report["failed_percent"]) == (10, 10, 10)
    assert report["median_error"] < 2
    assert report["worse_pupil_within_percent"]["10"] == 90
    assert "median error" in stdout


def test_eval_with_a_malformed_label_writes_no_report(labeled_directory, tmp_path):
    directory = shutil.copytree(labeled_directory / "london", tmp_path / "set")
    (directory / "003.tem").write_text("189\n1 x\n")
    result = invoke_pupilmark("eval", directory, "--json", tmp_path / "a.json", status=1)
    assert "003.tem, line 2" in get_error_line(result)
    assert not (tmp_path / "a.json").exists()


def run_eval(data_directory, output_directory):
    result = invoke_pupilmark("eval", data_directory, "--json", "a.json", "--html", "a.html", cwd=output_directory)
    report, page = ((output_directory / name).read_text() for name in ("a.json", "a.html"))
    return SimpleNamespace(stdout=result.stdout, report=json.loads(report), page=page)


@pytest.fixture(scope="module")
def helen_outputs(labeled_directory, tmp_path_factory):
    """The outputs for a `helen` test split in which one file name contains HTML and mathtext."""
    root = tmp_path_factory.mktemp("helen")
    directory = shutil.copytree(labeled_directory / "pts", root / "set/helen/testset")
    for suffix in (".png", ".pts"):
        (directory / f"001{suffix}").rename(directory / f"<script>$x$&{suffix}")
    return run_eval(root / "set", root)


def test_eval_reports_subsets(helen_outputs):
    assert helen_outputs.report["subsets"]["helen"]["faces"] == 10


def test_eval_reports_a_cumulative_error_curve(helen_outputs):
    report = helen_outputs.report
    curve = report["cumulative_percent"]["face"]
    assert (curve[0], curve[-1]) == (0, 100)
    assert curve == sorted(curve)
    assert np.interp(report["median_error"], report["curve_errors"], curve) == pytest.approx(50, abs=20)


def test_html_report_escapes_file_names(helen_outputs):
    assert "&lt;script&gt;" in helen_outputs.page
    assert "<script" not in helen_outputs.page


def test_html_report_embeds_every_image(helen_outputs):
    assert re.findall(r'(?:src|href)="([^"]{5})', helen_outputs.page) == ["data:"] * 12


@pytest.fixture(scope="module")
def training_outputs(labeled_directory, tmp_path_factory):
    return run_eval(labeled_directory / "pts", tmp_path_factory.mktemp("eval"))


def test_eval_reports_reliability_in_every_format(training_outputs, labeled_directory):
    point_count = sum(face.supervised_mask.sum() for face in read_faces(labeled_directory / "pts"))
    assert (
        sum(curve_bin["count"] for curve_bin in training_outputs.report["reliability"]["confidence"]["bins"])
        == point_count
    )
    assert "stated minus true" in training_outputs.stdout
    assert 'alt="Reliability"' in training_outputs.page


def test_eval_counts_training_faces(training_outputs):
    assert training_outputs.report["training_faces"] == 10


def test_eval_assigns_every_face_to_a_yaw_bin(training_outputs):
    assert sum(yaw_bin["faces"] for yaw_bin in training_outputs.report["by_yaw"].values()) == 10
