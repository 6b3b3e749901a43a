"""Stimuli from the brightness of a video."""

import numpy as np
import pytest

from pupilmark_analysis.flash import find_flashes
from support.cli import get_error_line, invoke_pupilmark
from support.traces import TIMES, run_trace, write_close_up
from support.videos import write_video


def find_intervals(*changes, closed_frames=slice(0)):
    """Each change adds gray levels to some frames and tiles of a noisy scene."""
    tiles, is_closed = np.random.default_rng(0).normal(100, 0.3, (len(TIMES), 64)), np.zeros(len(TIMES), bool)
    for frames, tile_indices, levels in changes:
        tiles[frames, tile_indices] += levels
    is_closed[closed_frames] = True
    return [(round(flash.time_s, 2), flash.duration_s) for flash in find_flashes(TIMES, tiles, is_closed)]


ALL = slice(None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([(slice(45, 75), ALL, 10), (slice(240, 243), ALL, 60)], [(1.5, 1), (8, 0.1)]),
        ([(slice(45, 46), ALL, 40)], [(1.5, pytest.approx(1 / 30, abs=1e-3))]),
        ([(slice(45, 75), slice(1), 100)], [(1.5, 1)]),
        ([(slice(45, None), ALL, 30)], [(1.5, None)]),
        ([(slice(45, 50), ALL, -100)], []),
        ([(slice(45, 75), slice(40), 30), (slice(45, 75), slice(40, 64), -30)], []),
        ([(ALL, ALL, 4 * TIMES[:, None])], []),
    ],
    ids=["two flashes", "one frame", "lamp in view", "stays on", "black frames", "motion", "slow brightening"],
)
def test_only_a_sudden_light_is_a_flash(changes, expected):
    assert find_intervals(*changes) == expected


def test_eyelid_is_no_flash():
    assert find_intervals((slice(45, 51), ALL, 30), closed_frames=slice(46, 50)) == []


def test_flash_in_the_video_is_the_stimulus(tmp_path):
    frames = [np.full((32, 32, 3), 150 if 45 <= index < 51 else 90, np.uint8) for index in range(len(TIMES))]
    write_video(tmp_path / "a.mp4", frames)
    (trial,) = run_trace(tmp_path, write_close_up(tmp_path / "a.jsonl"), "--flash")["reflexes"]
    assert [trial[key] for key in ("stimulus_s", "duration_s", "latency_s")] == pytest.approx(
        [1.5, 0.2, 0.25], abs=0.01
    )


def test_missing_video_is_named(tmp_path):
    result = invoke_pupilmark("trace", write_close_up(tmp_path / "a.jsonl"), "--flash", status=1)
    assert "needs the video file a.mp4" in get_error_line(result)
