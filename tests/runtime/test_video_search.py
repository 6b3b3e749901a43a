"""The search for new faces in a video: its run budget and its detection delay."""

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker
from pupilmark.tracking.change_detector import ChangeDetector
from pupilmark.tracking.video_search import RUNS_PER_FRAME
from support.scenes import add_sensor_noise, count_runs, draw_room, paste_head

HEIGHT, WIDTH = 1080, 1920
CAMERA_MOTIONS = ["static", "panning", "handheld"]
SHIFTS = [0, 3, -7 + 2j, 12j]


def render_room_frame(camera_motion, index, rng):
    angle, offset = 0.0, np.array([0, 0] if camera_motion == "static" else [17 * index, 3 * index])
    if camera_motion == "handheld":
        angle, offset = rng.normal(0, 0.2), rng.normal(100, 6, 2)
    matrix = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), angle, 1)
    matrix[:, 2] -= offset
    return cv2.warpAffine(draw_room(HEIGHT + 200, WIDTH + 400), matrix, (WIDTH, HEIGHT), flags=cv2.INTER_NEAREST)


@pytest.mark.parametrize("camera_motion", CAMERA_MOTIONS)
@pytest.mark.parametrize("tracked_count", [0, 1])
def test_frame_without_a_new_face_stays_within_the_run_budget(camera_motion, tracked_count):
    landmarker, rng = Landmarker(backend="cpu", max_faces=2), np.random.default_rng(0)
    run_counts = [count_runs(runner) for runner in landmarker.networks.get_runners()]
    for index in range(15):
        frame = render_room_frame(camera_motion, index, rng)
        if tracked_count:
            paste_head(frame, 0, 600 + 500j, 300)
        assert len(landmarker.track(add_sensor_noise(frame, rng), index / 30)) == tracked_count
        assert index == 0 or sum(map(sum, run_counts)) <= RUNS_PER_FRAME + tracked_count
        for counts in run_counts:
            counts.clear()


@pytest.mark.parametrize("camera_motion", CAMERA_MOTIONS)
@pytest.mark.parametrize(("seed", "side"), list(enumerate([48, 48, 70, 130, 400])))
def test_entering_face_is_detected_within_three_frames(camera_motion, seed, side):
    landmarker, rng = Landmarker(backend="cpu", max_faces=2), np.random.default_rng(seed)
    center, entry_index = complex(rng.uniform(side, WIDTH - side), rng.uniform(side, HEIGHT - side)), 5 + seed
    for index in range(entry_index + 3):
        frame = render_room_frame(camera_motion, index, rng)
        if index >= entry_index:
            paste_head(frame, seed % 2, center, side)
        faces = landmarker.track(add_sensor_noise(frame, rng), index / 30)
    assert [abs(complex(*face["nose_tip"]) - center) < side / 2 for face in faces] == [True]


def track_with_marginal_scores(is_face_present):
    """Return each frame's face count, with joint odds of 184, just over a still image's threshold of 100."""
    landmarker = Landmarker(backend="cpu")
    for runner, max_score in ((landmarker.networks.search, 0.65), (landmarker.networks.landmarks, 0.99)):

        def run_with_capped_score(pixels, run=runner.run, max_score=max_score):
            *outputs, scores = run(pixels)
            return *outputs, scores.clip(max=max_score)

        runner.run = run_with_capped_score
    frames = [draw_room(480, 640).copy() for _ in range(2)]
    paste_head(frames[1], 0, 320 + 240j, 150)
    return [len(landmarker.track(frames[flag], index / 30)) for index, flag in enumerate(is_face_present)]


def test_marginal_evidence_starts_no_track_in_a_repeated_search():
    assert track_with_marginal_scores([0, 1, 1, 1, 1]) == [0] * 5


def test_marginal_evidence_suffices_in_a_first_frame_and_for_a_lost_face():
    assert track_with_marginal_scores([1, 1, 0, 1]) == [1, 1, 0, 1]


def test_first_frame_after_reset_gets_a_full_search():
    landmarker, frame = Landmarker(backend="cpu"), draw_room(HEIGHT, WIDTH).copy()
    landmarker.track(frame, 0)
    paste_head(frame, 0, 1800 + 1000j, 48)
    landmarker.reset()
    assert len(landmarker.track(frame, 0)) == 1


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 2, 3), (37, 53, 3)])
def test_noise_of_any_shape_has_no_face(shape):
    landmarker, rng = Landmarker(backend="cpu"), np.random.default_rng(0)
    assert not any(landmarker.track(rng.integers(256, size=shape, dtype=np.uint8), index / 30) for index in range(4))


def detect_change_after_shift(shift):
    room, x, y = draw_room(260, 400), int(40 - shift.real), int(40 - shift.imag)
    return ChangeDetector(room[40:220, 40:360]).update(room[y : y + 180, x : x + 320])


@pytest.mark.parametrize("shift", SHIFTS)
def test_camera_shift_is_measured(shift):
    assert detect_change_after_shift(shift)[1] == shift


@pytest.mark.parametrize("shift", SHIFTS)
def test_camera_shift_is_not_reported_as_change(shift):
    mask, _ = detect_change_after_shift(shift)
    assert not mask[15:-15, 15:-15].any()


def test_slow_change_accumulates_until_detected():
    frame = np.full((180, 320), 100, np.uint8)
    detector, changed_counts = ChangeDetector(frame), []
    for _ in range(10):
        frame[50:60, 50:60] += 1
        changed_counts.append(detector.update(frame)[0].sum())
    assert changed_counts[0] == 0 < max(changed_counts)
