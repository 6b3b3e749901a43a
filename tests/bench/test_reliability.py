"""The reliability curves, the errors by yaw, and faces with nothing to score."""

import numpy as np
import pytest

from pupilmark import NAMES, PupilmarkError
from pupilmark.geometry.schema import PUPIL_INDICES
from pupilmark_bench.evaluation.accuracy import FaceMatch, match_landmarker_faces, score_matches
from pupilmark_bench.evaluation.box_accuracy import extract_boxed_faces
from pupilmark_bench.evaluation.reliability import Reliability, ReliabilityCurve
from pupilmark_dataset.labels import MISSING_POINT, FaceAnnotation
from pupilmark_dataset.pose import estimate_yaw
from support.heads import project_head
from support.label_files import FACE_POINTS
from support.paths import PORTRAIT


def create_label(points=FACE_POINTS, is_supervised=True):
    return FaceAnnotation(image=PORTRAIT, person="", points=points, supervised_mask=np.full(len(NAMES), is_supervised))


def project_template(yaw_degrees):
    return 80 * project_head(yaw_degrees, 0, 0)


@pytest.mark.parametrize("overconfidence", [0, 0.2])
def test_curve_recovers_a_known_overconfidence(overconfidence):
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.3, 1, 100_000)
    curve = ReliabilityCurve.measure(probabilities, rng.random(len(probabilities)) < probabilities - overconfidence)
    assert curve.stated_minus_true == pytest.approx(overconfidence, abs=0.01)
    assert [curve_bin.stated - curve_bin.observed for curve_bin in curve.bins] == pytest.approx(
        [overconfidence] * 6, abs=0.02
    )


def test_probabilities_of_zero_and_one_are_counted():
    curve = ReliabilityCurve.measure(np.array([0.0, 1.0]), np.array([True, True]))
    assert [(curve_bin.lower, curve_bin.count) for curve_bin in curve.bins] == [(0, 1), (0.95, 1)]
    assert curve.stated_minus_true == 0


def test_filters_count_dropped_failures_and_good_faces():
    errors = np.array([[2.0, np.nan], [3, 4], [30, 5], [20, 20]])
    reliability = Reliability.measure(errors, np.full((4, 2), 0.75), np.array([0.99, 0.85, 0.65, 0.99]))
    dropped = {
        (result.measure, result.threshold): (result.failed_dropped, result.good_dropped)
        for result in reliability.filters
    }
    assert (dropped["score", 0.7], dropped["score", 0.9], dropped["mean confidence", 0.8]) == ((1, 0), (1, 1), (2, 2))
    assert reliability.confidence.bins[0].observed == pytest.approx(4 / 7)


def test_reliability_excludes_missed_faces():
    matches = [FaceMatch(create_label(), FACE_POINTS, np.ones(len(NAMES)), 1.0), FaceMatch(create_label(), None)]
    reliability = score_matches(matches, 1).reliability
    assert (reliability.good_faces, reliability.failed_faces) == (1, 0)


@pytest.mark.parametrize("yaw", [-80, -35, 0, 20, 50])
def test_yaw_does_not_depend_on_roll_or_position(yaw):
    assert estimate_yaw(project_template(yaw)[None] * np.exp(2j) + 300)[0] == pytest.approx(abs(yaw), abs=0.01)


def test_yaw_is_unknown_without_a_nose_tip():
    points = np.full((1, len(NAMES)), MISSING_POINT)
    points[0, PUPIL_INDICES] = FACE_POINTS[PUPIL_INDICES]
    assert np.isnan(estimate_yaw(points)).all()


def test_errors_are_grouped_by_yaw():
    frontal, profile = project_template(0), project_template(70)
    by_yaw = score_matches(
        [FaceMatch(create_label(frontal), frontal), FaceMatch(create_label(profile), None)], 1
    ).by_yaw
    assert {name: scores.missed_percent for name, scores in by_yaw.items()} == {"0 to 15": 0, "45 to 90": 100}


def test_faces_with_nothing_to_score_are_skipped_and_counted(landmarker, caplog):
    labels = [create_label(), create_label(is_supervised=False), create_label(FACE_POINTS + 5000)]
    assert [match.label is labels[0] for match in match_landmarker_faces(landmarker, labels)] == [True]
    assert "skipped 2 of 3 faces" in caplog.text


def test_boxes_with_nothing_to_score_are_skipped():
    assert len(extract_boxed_faces([create_label(), create_label(FACE_POINTS + 5000)])) == 1


def test_no_face_to_score_is_an_error(landmarker):
    with pytest.raises(PupilmarkError, match="all 1 faces have none of the model's landmarks"):
        match_landmarker_faces(landmarker, [create_label(is_supervised=False)])
