"""Cleaning, blinks, lost time and subjects."""

import numpy as np
import pytest

from pupilmark_bench.synthetic.rendered_reflex import SyntheticReflex
from support.traces import DIAMETERS, TIMES, analyze, close_eye, create_face, write_close_up, write_frames

STEADY = np.full(len(TIMES), 5.0)


def list_missing_indices(path, diameters):
    (series,) = analyze(write_close_up(path / "a.jsonl", diameters)).series
    return np.flatnonzero(np.isnan(series.millimeters.measured)).tolist()


def replace_sizes(start, sizes):
    diameters = STEADY.copy()
    diameters[start : start + len(sizes)] = sizes
    return diameters


@pytest.mark.parametrize(
    ("sizes", "expected_range"),
    [
        ([np.nan] * 4, (98, 106)),
        ([np.nan, np.nan, 4, 4.2, 4.4, 4.6, 4.8], (98, 107)),
        ([4], (99, 102)),
        ([4, 4, 4, 4], (99, 105)),
        ([12], (100, 101)),
    ],
    ids=["blink margin", "slowly rising lid", "spike", "island", "out of range"],
)
def test_artifact_is_rejected(sizes, expected_range, tmp_path):
    assert list_missing_indices(tmp_path, replace_sizes(100, sizes)) == list(range(*expected_range))


def test_fast_noise_free_reflex_is_not_a_speed_outlier(tmp_path):
    assert list_missing_indices(tmp_path, SyntheticReflex(7, 3.5).compute_diameter_mm(TIMES)) == []


def summarize_states(path, states):
    """`states` are the plain records' `open`, as 1, 0 or NaN."""
    eyes = [{"open": None if np.isnan(state) else bool(state)} for state in states]
    frames = [{"faces": [{"id": 0, "eyes": {"right": eye}}]} for eye in eyes]
    (summary,) = analyze(write_frames(path / "a.jsonl", frames)).report.eyes
    return summary


def test_plain_records_give_blink_statistics(tmp_path):
    states = np.ones(len(TIMES))
    states[30:36] = states[90:93] = states[120:165] = 0
    states[300:] = np.nan
    summary = summarize_states(tmp_path, states)
    assert (summary.blinks_s, summary.long_closures_s) == ([(1, 1.2), (3, 3.1)], [(4, 5.5)])
    assert (summary.blinks_per_minute, summary.blink_duration_s) == pytest.approx((12, 0.15))
    assert summary.perclos_percent == pytest.approx(18)


@pytest.mark.parametrize(
    ("pattern", "expected_count"),
    [([np.nan] * 12, 0), ([0, 0, 1, 0, 0], 1), ([0, np.nan, 0], 1), ([0, 0] + [np.nan] * 30, 0)],
    ids=["hidden eye", "brief opening", "brief unknown", "end unseen"],
)
def test_blink_count(pattern, expected_count, tmp_path):
    states = np.ones(len(TIMES))
    states[100 : 100 + len(pattern)] = pattern
    assert len(summarize_states(tmp_path, states).blinks_s) == expected_count


@pytest.mark.parametrize(("openness", "expected_end_s"), [(0.3, 1.2), (0.5, 1.167)])
def test_blink_includes_an_adjacent_half_closed_frame(openness, expected_end_s, tmp_path):
    eyes = [{"open": True, "openness": 0.8} for _ in TIMES]
    eyes[30:35] = [{"open": False, "openness": 0.2}] * 5
    eyes[35] = eyes[100] = {"open": True, "openness": openness}
    (summary,) = analyze(write_frames(tmp_path / "a.jsonl", [{"eye": eye} for eye in eyes])).report.eyes
    assert summary.blinks_s == [pytest.approx((1, expected_end_s), abs=0.001)]


def test_missing_frames_are_lost_time(tmp_path):
    is_kept = (TIMES < 4) | (TIMES >= 7)
    (summary,) = analyze(write_close_up(tmp_path / "a.jsonl", STEADY[is_kept], TIMES[is_kept])).report.eyes
    assert summary.measured_percent == pytest.approx(74, abs=0.5)
    assert summary.lost_percent["missing_frames"] == pytest.approx(25)


def write_tracks(path, *tracks):
    """Each track is a face id, a start and an end in seconds, and an x position."""
    frames = [
        {
            "faces": [
                create_face(face_id, 5.0, x=x) for face_id, start_s, end_s, x in tracks if start_s <= time_s < end_s
            ]
        }
        for time_s in TIMES
    ]
    return write_frames(path / "a.jsonl", frames)


def test_subject_who_leaves_stays_one_subject(tmp_path):
    report = analyze(write_tracks(tmp_path, (0, 0, 5, 100), (1, 7.2, 12, 300)), stimuli=[6]).report
    assert [(eye.face_ids, round(eye.measured_percent)) for eye in report.eyes] == [([0, 1], 81)] * 2
    assert [(trial.reason, trial.note[-9:]) for trial in report.reflexes] == [("no_baseline", "(no_face)")] * 2


@pytest.mark.parametrize(
    ("tracks", "expected_ids"),
    [
        ([(0, 0, 4, 100), (1, 0, 3, 600), (2, 6, 12, 110), (3, 7, 12, 590)], [[0, 2], [1, 3]]),
        ([(0, 0, 4, 100), (1, 4, 6, 600), (2, 7, 12, 100)], [[0, 2], [1]]),
    ],
    ids=["both return", "bystander takes over"],
)
def test_two_people_are_not_joined(tracks, expected_ids, tmp_path):
    eyes = analyze(write_tracks(tmp_path, *tracks)).report.eyes[::2]
    assert [eye.face_ids for eye in eyes] == expected_ids
    assert [eye.participant for eye in eyes] == ["a", "a (face 1)"]


def test_small_iris_gets_advice_on_distance(tmp_path):
    frames = [{"eye": {"open": True, "reason": "too_small", "iris_diameter_px": 12}}] * len(TIMES)
    (summary,) = analyze(write_frames(tmp_path / "a.jsonl", frames)).report.eyes
    assert summary.advice[0].startswith("the iris is 12 pixels wide, and a pupil size needs 24: sit at 50% of the")


def test_good_recording_gets_no_advice(tmp_path):
    assert analyze(write_close_up(tmp_path / "a.jsonl", close_eye(DIAMETERS, 4, 4.2))).report.eyes[0].advice == []
