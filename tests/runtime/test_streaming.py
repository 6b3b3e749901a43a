"""`pupilmark.stream` and its results."""

import shutil
import threading

import numpy as np
import pytest

import pupilmark
from pupilmark import PupilmarkError
from pupilmark.imaging.image_io import write_image
from pupilmark.sources import gstreamer
from support.cli import invoke_pupilmark
from support.paths import LIVE_PORTRAIT, PORTRAIT
from support.records import parse_records
from support.requirements import skip_unless
from support.videos import write_video


@pytest.mark.parametrize("option", ["mirror", "pupils", "eye"])
def test_to_dict_equals_the_record_of_run(video_path, option):
    results = pupilmark.stream([PORTRAIT, video_path], max_frames=3, **{option: True})
    records = parse_records(invoke_pupilmark("run", PORTRAIT, video_path, "--max-frames", 3, f"--{option}").stdout)
    assert len(records) == 4
    assert [result.to_dict() for result in results] == records


def test_retained_results_keep_their_own_frames(video_path, clip_frames):
    results = list(pupilmark.stream(video_path, max_frames=20))
    for result in results[::6]:
        errors = np.abs(clip_frames[:20:6, ::4, ::4].astype(int) - result.image[::4, ::4]).mean(axis=(1, 2, 3))
        assert 6 * errors.argmin() == result.frame_index


def test_gray_source_gives_rgb_image(tmp_path):
    write_image(tmp_path / "a.png", np.full((20, 30), 7, np.uint8))
    (result,) = pupilmark.stream(tmp_path)
    assert result.frame_size == (30, 20)
    assert np.array_equal(result.image, np.full((20, 30, 3), 7))


def test_image_of_rotated_video_can_be_drawn_on(clip_frames, tmp_path):
    (result,) = pupilmark.stream(write_video(tmp_path / "a.mp4", clip_frames[:1], rotation=90))
    assert result.image.flags.c_contiguous
    assert result.image.flags.writeable


def test_draw_equals_draw_faces(portrait):
    (result,) = pupilmark.stream(PORTRAIT)
    assert np.array_equal(result.draw(), pupilmark.draw_faces(portrait, result.faces))


def test_fps_joins_numbered_images(tmp_path):
    for index in range(2):
        shutil.copy(PORTRAIT, tmp_path / f"{index}.jpg")
    assert [result.time_s for result in pupilmark.stream(tmp_path, fps=4)] == [0, 0.25]


def test_failed_source_raises_after_the_other_results(tmp_path, caplog):
    results = pupilmark.stream([tmp_path / "missing.jpg", PORTRAIT])
    assert next(results).source == str(PORTRAIT)
    assert "missing.jpg: no such file" in caplog.text
    with pytest.raises(PupilmarkError, match=r"missing\.jpg: no such file"):
        next(results)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "source is empty"),
        (None, {}, "type NoneType"),
        (np.zeros((4, 4), np.uint8), {}, "pass arrays to Landmarker"),
        (np.zeros(4, np.uint8), {}, "pass arrays to Landmarker"),
        ([PORTRAIT, 987], {}, "not a camera"),
        (PORTRAIT, {"max_frames": 0}, "max_frames is 0"),
        (PORTRAIT, {"fps": float("nan")}, "fps is nan"),
        (PORTRAIT, {"resolution": "640x480"}, r"expected \(width, height\)"),
        (PORTRAIT, {"exposure_ms": 5}, "only to a USB or CSI camera"),
        (PORTRAIT, {"decoder": "gpu"}, "unknown decoder"),
        (PORTRAIT, {"max_faces": 0}, "max_faces is 0"),
    ],
)
def test_invalid_argument_raises_at_the_call(source, options, message):
    with pytest.raises(PupilmarkError, match=message):
        pupilmark.stream(source, **options)


@pytest.fixture
def require_gstreamer():
    skip_unless(gstreamer.has_element("imagefreeze"), "needs GStreamer with its good plugins")


def test_break_ends_the_camera_thread(require_gstreamer):
    previous_threads = set(threading.enumerate())
    for _ in pupilmark.stream(LIVE_PORTRAIT):
        (reader_thread,) = set(threading.enumerate()) - previous_threads
        break
    reader_thread.join(30)
    assert not reader_thread.is_alive()


def test_stop_event_ends_a_stalled_camera(require_gstreamer):
    stop_event = threading.Event()
    results = pupilmark.stream("gst:videotestsrc is-live=true ! identity drop-probability=1", stop_event=stop_event)
    threading.Timer(0.2, stop_event.set).start()
    assert list(results) == []
