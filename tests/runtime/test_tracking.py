import math
from types import SimpleNamespace

import numpy as np
import pytest

from pupilmark import Landmarker, PupilmarkError
from pupilmark.geometry.crop import SIDE_IN_PUPIL_DISTANCES
from pupilmark.geometry.schema import FACE_TEMPLATE, LANDMARK_INDEX, PUPIL_INDICES
from pupilmark.tracking.smoothing import smooth_points
from pupilmark_bench.baselines.subjects import PupilmarkAdapter
from pupilmark_bench.performance.steadiness import (
    BROW_INDICES,
    NOSE_INDICES,
    count_lag_frames,
    normalize_to_percent,
    render_blink_clips,
)
from pupilmark_bench.synthetic.clips import render_portrait_clip
from support.records import compute_error_percent
from support.scenes import count_runs


@pytest.fixture(scope="module")
def tracked_clip(clip_frames):
    tracker = Landmarker(backend="cpu")
    search_runs, landmark_runs = count_runs(tracker.networks.search), count_runs(tracker.networks.landmarks)
    results = [tracker.track(frame, index / 30) for index, frame in enumerate(clip_frames)]
    return SimpleNamespace(results=results, search_run_count=sum(search_runs), landmark_run_count=sum(landmark_runs))


def test_single_face_keeps_its_id(tracked_clip, clip_frames):
    assert [[face.id for face in faces] for faces in tracked_clip.results] == [[0]] * len(clip_frames)


def test_tracked_landmarks_match_detection(tracked_clip, landmarker, clip_frames):
    for (face,), frame in zip(tracked_clip.results, clip_frames, strict=True):
        assert compute_error_percent(face.points, landmarker.detect(frame)[0].points) < 3


def test_search_network_runs_only_on_the_first_frame(tracked_clip):
    assert tracked_clip.search_run_count == 1


def test_landmark_network_runs_once_per_tracked_frame(tracked_clip, clip_frames):
    assert len(clip_frames) <= tracked_clip.landmark_run_count <= len(clip_frames) + 3


def test_smoothing_halves_jitter():
    static_clip = render_portrait_clip(np.zeros(60))
    raw, smooth = (
        PupilmarkAdapter(Landmarker(smooth=is_enabled)).run_frames(static_clip).points[15:].std(axis=0).mean()
        for is_enabled in (False, True)
    )
    assert smooth < raw / 2


@pytest.mark.parametrize("step", [3, 10, 60])
def test_step_response_settles_within_one_frame(step):
    points = PupilmarkAdapter(Landmarker()).run_frames(render_portrait_clip(np.repeat([0, step], 10))).points
    assert count_lag_frames(points, 10) <= 1
    assert (points[-1] - points[9]).mean().real == pytest.approx(step, abs=0.7)


@pytest.mark.parametrize("frame_seconds", [1 / 30, 1 / 15])
@pytest.mark.parametrize("direction", [1, -1j])
def test_two_degree_saccade_is_not_delayed(direction, frame_seconds):
    pupil_distance = 70
    shift = direction * math.sin(math.radians(2)) * 10.5 / 63 * pupil_distance  # eyeball radius over pupil distance, mm
    before = FACE_TEMPLATE * pupil_distance
    measured = before + shift * np.isin(range(len(before)), PUPIL_INDICES)
    result = smooth_points(before.tolist(), measured.tolist(), frame_seconds, pupil_distance * SIDE_IN_PUPIL_DISTANCES)
    assert (result - before)[PUPIL_INDICES] == pytest.approx([shift, shift], rel=0.05)


def test_blink_moves_only_the_eyelids():
    for clip in render_blink_clips():
        points = normalize_to_percent(PupilmarkAdapter(Landmarker()).run_frames(clip).points)
        displacements = np.abs(points[-1] - points[-6])
        assert displacements[LANDMARK_INDEX["left_eye_upper"]] > 5
        assert displacements[NOSE_INDICES].mean() < 1.5
        assert displacements[BROW_INDICES].mean() < 4


def test_smoothing_is_independent_of_frame_rate():
    previous, measured = [0j] * 17, [0.01 + 0j] * 17
    after_two_steps = smooth_points(smooth_points(previous, measured, 0.02, 200), measured, 0.02, 200)
    assert after_two_steps == pytest.approx(smooth_points(previous, measured, 0.04, 200), rel=1e-3)
    assert abs(after_two_steps[0]) < 0.005


def test_smoothing_converges_after_a_long_interval():
    measured = [0.01 + 0j] * 17
    assert smooth_points([0j] * 17, measured, 10, 200) == pytest.approx(measured)


def test_ids_are_restored_only_after_a_short_absence():
    left, right = (render_portrait_clip(np.zeros(1), portrait=index)[0, :, 160:480] for index in range(2))
    blank = np.full_like(left, 100)
    tracker, times = Landmarker(max_faces=2), iter(np.arange(1000) / 30)

    def track_ids(*halves, frame_count=3):
        faces = [tracker.track(np.hstack(halves), next(times)) for _ in range(frame_count)][-1]
        return {"LR"[int(face["nose_tip"][0] > 320)]: face.id for face in faces}

    assert track_ids(blank, right) == {"R": 0}
    assert track_ids(left, right) == {"R": 0, "L": 1}
    assert track_ids(left, blank, frame_count=1) == {"L": 1}
    assert track_ids(left, right) == {"R": 0, "L": 1}
    assert track_ids(blank, blank, frame_count=10) == {}
    assert track_ids(left, right, frame_count=1) == {"R": 0, "L": 1}
    assert track_ids(left, blank, frame_count=70) == {"L": 1}
    assert track_ids(left, right) == {"R": 2, "L": 1}


def test_decreasing_timestamp_raises(clip_frames):
    tracker = Landmarker()
    tracker.track(clip_frames[0], 5.0)
    with pytest.raises(PupilmarkError, match=r"call reset\(\)"):
        tracker.track(clip_frames[0], 1.0)


def test_missing_timestamp_raises(clip_frames):
    with pytest.raises(PupilmarkError, match="time_s is None"):
        Landmarker().track(clip_frames[0], None)


def test_reset_allows_an_earlier_timestamp(clip_frames):
    tracker = Landmarker()
    tracker.track(clip_frames[0], 5.0)
    tracker.reset()
    assert len(tracker.track(clip_frames[0], 0)) == 1


def test_tracking_continues_after_a_frame_size_change(clip_frames):
    tracker = Landmarker()
    assert tracker.track(clip_frames[0], 0)
    assert tracker.track(clip_frames[0, ::3, ::3], 0.1)


def test_bit_depth_is_retained_when_a_video_darkens(clip_frames):
    bright = clip_frames[0].astype(np.uint16) * 16
    tracker, frames = Landmarker(), []
    update = tracker._pipeline._tracker.update
    tracker._pipeline._tracker.update = lambda frame, time_s: frames.append(frame) or update(frame, time_s)
    tracker.track(bright, 0)
    tracker.track(bright // 16, 0.1)
    assert frames[1].mean() == pytest.approx(frames[0].mean() / 16, abs=1)
