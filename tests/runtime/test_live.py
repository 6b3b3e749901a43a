"""Live sources: a local RTSP server, GStreamer pipelines and a fake V4L2 device."""

import json
import logging
import signal
import subprocess
import time
from contextlib import ExitStack, closing
from itertools import islice
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.sources import gstreamer
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.factory import create_sources
from support.cli import COMMAND, get_error_line, invoke_pupilmark, run_pupilmark
from support.paths import LIVE_PORTRAIT
from support.records import compute_error_percent, get_record_points, parse_records
from support.requirements import skip_unless
from support.rtsp_process import PASSWORD, serve_rtsp


@pytest.fixture(scope="module")
def require_gstreamer():
    skip_unless(gstreamer.has_element("imagefreeze"), "needs GStreamer with its good plugins")


@pytest.fixture(scope="module", params=["software", "gstreamer"])
def rtsp_run(request):
    """A run during which the RTSP server restarts, ended by SIGTERM."""
    with ExitStack() as stack:
        with serve_rtsp() as (_, port):
            url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/camera"
            arguments = [COMMAND, "run", url, "--decoder", request.param]
            process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)  # after a failure, a live run would never end
            lines = [process.stdout.readline() for _ in range(10)]
        with serve_rtsp(port):
            restart_time = time.time()
            while json.loads(lines[-1])["captured_at"] < restart_time:
                lines.append(process.stdout.readline())
            process.send_signal(signal.SIGTERM)
            stderr = process.communicate()[1]
    stdout = "".join(lines)
    return SimpleNamespace(
        port=port, returncode=process.returncode, stdout=stdout, stderr=stderr, records=parse_records(stdout)
    )


def test_rtsp_tracking_resumes_after_reconnection(rtsp_run, face):
    assert "reconnecting" in rtsp_run.stderr
    assert compute_error_percent(get_record_points(rtsp_run.records[-1]), face.points) < 2


@pytest.mark.parametrize("key", ["frame", "time_s"])
def test_rtsp_frame_position_increases_across_reconnection(rtsp_run, key):
    assert (np.diff([record[key] for record in rtsp_run.records]) > 0).all()


def test_rtsp_run_exits_0_on_sigterm(rtsp_run):
    assert rtsp_run.returncode == 0


def test_rtsp_logs_negotiated_format(rtsp_run):
    assert "granted 512x600" in rtsp_run.stderr


def test_rtsp_password_is_redacted(rtsp_run):
    assert PASSWORD not in rtsp_run.stdout + rtsp_run.stderr
    assert rtsp_run.records[0]["source"] == f"rtsp://***@127.0.0.1:{rtsp_run.port}/camera"


def test_authentication_error_redacts_password():
    with serve_rtsp() as (_, port):
        result = run_pupilmark("run", f"rtsp://admin:wrong{PASSWORD}@127.0.0.1:{port}/camera", status=1)
    assert "Unauthorized" in get_error_line(result)
    assert PASSWORD not in result.stderr


def test_source_is_read_from_environment_variable(monkeypatch):
    with serve_rtsp() as (_, port):
        monkeypatch.setenv("CAMERA", f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/camera")
        result = invoke_pupilmark("run", "env:CAMERA", "--max-frames", 1)
    assert parse_records(result.stdout)[0]["source"] == f"rtsp://***@127.0.0.1:{port}/camera"


@pytest.fixture(scope="module")
def pipeline_run(require_gstreamer):
    start_time = time.time()
    result = invoke_pupilmark("run", LIVE_PORTRAIT, "--max-frames", 5)
    return SimpleNamespace(
        records=parse_records(result.stdout), stderr=result.stderr, start_time=start_time, end_time=time.time()
    )


def test_max_frames_stops_live_source(pipeline_run):
    assert len(pipeline_run.records) == 5


def test_live_record_has_unix_capture_time(pipeline_run):
    assert pipeline_run.start_time < pipeline_run.records[0]["captured_at"] < pipeline_run.end_time


def test_pipeline_landmarks_match_still_image(pipeline_run, face):
    assert compute_error_percent(get_record_points(pipeline_run.records[-1]), face.points) < 1


def test_pipeline_logs_negotiated_format(pipeline_run):
    assert "granted 512x600 at 30 fps" in pipeline_run.stderr


def test_slow_consumer_skips_to_newest_frame(require_gstreamer):
    (source,) = create_sources(["gst:videotestsrc is-live=true ! video/x-raw,framerate=100/1"])
    with closing(source.read_frames()) as frames:
        first = next(frames)
        while source.dropped_frame_count < 20:
            time.sleep(0.01)
        second = next(frames)
    assert second.index - first.index > 20
    assert second.time_s - first.time_s == pytest.approx((second.index - first.index) / 100, abs=1e-3)


def test_invalid_pipeline_reports_gstreamer_error(require_gstreamer):
    assert "nosuchsrc" in get_error_line(invoke_pupilmark("run", "gst:nosuchsrc", status=1))


def test_csi_source_accepts_only_sensor_id():
    with pytest.raises(PupilmarkError, match="such as csi://0"):
        create_sources(["csi://0 ! filesink"])


@pytest.fixture
def opened_devices(monkeypatch, portrait):
    """Replace cv2.VideoCapture with a fake, and return the list of the devices that it opens."""
    devices = []

    class FakeVideoCapture:
        """Has one resolution and at most 30 fps, and disconnects after three frames."""

        def __init__(self, device, api):
            devices.append(device)
            self.properties, self.frame_count = {}, 0

        def set(self, key, value):
            self.properties[key] = min(value, 30) if key == cv2.CAP_PROP_FPS else value

        def get(self, key):
            return self.properties.get(key, 0)

        def read(self):
            time.sleep(0.02)
            self.frame_count += 1
            self.properties[cv2.CAP_PROP_POS_MSEC] = 5000 + 20 * self.frame_count
            return (True, portrait[..., ::-1].copy()) if self.frame_count <= 3 else (False, None)

        isOpened = release = lambda self: True

    monkeypatch.setattr(cv2, "VideoCapture", FakeVideoCapture)
    return devices


def read_usb_frames(frame_count):
    (source,) = create_sources(["2"], CameraSettings((1280, 720), 60, 5))
    with closing(source.read_frames()) as frames:
        return list(islice(frames, frame_count))


def test_usb_camera_logs_negotiated_format(opened_devices, caplog):
    with caplog.at_level(logging.INFO):
        read_usb_frames(1)
    assert "granted 512x600 at 30 fps, exposure 5 ms" in caplog.text


def test_usb_frames_are_rgb(opened_devices, portrait):
    assert np.array_equal(read_usb_frames(1)[0].get_color_pixels(), portrait)


def test_usb_camera_is_reopened_after_disconnection(opened_devices):
    frames = read_usb_frames(4)
    assert opened_devices[:2] == ["/dev/video2"] * 2
    assert (np.diff([frame.time_s for frame in frames]) > 0).all()


def test_missing_camera_is_an_error():
    assert "/dev/video987: cannot be opened" in get_error_line(invoke_pupilmark("run", "987", status=1))
