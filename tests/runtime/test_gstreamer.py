"""GStreamer sources, on the real gst-launch-1.0."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from pupilmark import PupilmarkError
from pupilmark.cli.doctor import doctor
from pupilmark.sources import argus, cameras, gstreamer
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.factory import create_sources
from support.cli import COMMAND
from support.paths import LIVE_PORTRAIT
from support.requirements import skip_unless

IMX219_MODES = [(3280, 2464, 21), (3280, 1848, 28), (1920, 1080, 30), (1640, 1232, 30), (1280, 720, 60)]
MODES = [argus.SensorMode(index, *mode, 1.0, 0.013, 683.709) for index, mode in enumerate(IMX219_MODES)]


@pytest.fixture(autouse=True)
def require_gstreamer():
    skip_unless(
        gstreamer.has_element("avdec_h264") and gstreamer.has_element("h264parse"), "needs GStreamer with libav"
    )


def list_children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


@pytest.mark.parametrize(("width", "height"), [*((width, 18) for width in range(32, 40)), (32, 17), (35, 19), (38, 21)])
def test_pipeline_frames_are_exact_at_every_size(width, height, tmp_path):
    chroma_size = ((width + 1) // 2) * ((height + 1) // 2)
    expected = np.random.default_rng(0).integers(0, 256, width * height + 2 * chroma_size, np.uint8)
    (tmp_path / "frame.yuv").write_bytes(expected.tobytes())
    parser = [
        *f"rawvideoparse format=i420 width={width} height={height}".split(),
        f"plane-strides=<{width},{(width + 1) // 2},{(width + 1) // 2}>",
        f"plane-offsets=<0,{width * height},{width * height + chroma_size}>",
    ]
    # The conversion to YV12 and back is lossless, and gives GStreamer's default layout.
    elements = ["filesrc", f"location={tmp_path}/frame.yuv", "!", *parser, "!", "videoconvert", "!"]
    with gstreamer.Pipeline([*elements, "video/x-raw,format=YV12"]) as pipeline:
        (image,) = pipeline.read_frames()
    planes = [np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width] for plane in image.planes]
    assert np.array_equal(np.concatenate([plane.ravel() for plane in planes]), expected)


def test_pipeline_with_non_square_pixels_gives_the_displayed_size():
    source = "gst:videotestsrc ! video/x-raw,width=90,height=60,pixel-aspect-ratio=4/3"
    with closing(create_sources([source])[0].read_frames()) as frames:
        assert next(frames).pixels.shape == (60, 120)


def write_h264(path, portrait, width, pixel_format):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=25, width=width, height=120, pix_fmt=pixel_format)
        for shift in range(6):
            pixels = cv2.resize(portrait[shift * 8 :], (width, 120))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode(None))
    return str(path)


def assert_decoders_agree(path):
    software, hardware = (
        list(create_sources([path], decoder=name)[0].read_frames()) for name in ("software", "gstreamer")
    )
    assert len(software) == 6
    for expected, actual in zip(software, hardware, strict=True):
        assert np.array_equal(actual.pixels, expected.pixels)
        assert actual.time_s == expected.time_s
        assert np.array_equal(actual.get_color_pixels(), expected.get_color_pixels())


@pytest.mark.parametrize("width", [426, 540, 640])
def test_gstreamer_decoder_matches_software(width, portrait, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        assert_decoders_agree(write_h264(tmp_path / "clip.mp4", portrait, width, "yuv420p"))
    assert "in software" not in caplog.text


@pytest.mark.parametrize("pixel_format", ["yuv444p", "yuv422p", "yuv420p10le"])
def test_unsupported_pixel_format_is_decoded_in_software(pixel_format, portrait, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        assert_decoders_agree(write_h264(tmp_path / "clip.mp4", portrait, 160, pixel_format))
    assert f"h264 ({pixel_format}) in software" in caplog.text


def test_raw_stream_is_decoded_in_software(portrait, tmp_path):
    assert_decoders_agree(write_h264(tmp_path / "clip.h264", portrait, 160, "yuv420p"))


def test_stalled_camera_is_killed_and_reconnected(monkeypatch, caplog):
    monkeypatch.setattr(gstreamer, "STALL_TIMEOUT_S", 1)
    monkeypatch.setattr(gstreamer, "_SHUTDOWN_TIMEOUT_S", 0.2)
    other_children = set(list_children(os.getpid()))
    with closing(create_sources(["gst:videotestsrc is-live=true"])[0].read_frames()) as frames:
        next(frames)
        (child,) = set(list_children(os.getpid())) - other_children
        os.kill(child, signal.SIGSTOP)
        times = [frame.time_s for frame in islice(frames, 10)]
    assert "no frame for 1 s; reconnecting" in caplog.text
    assert (np.diff(times) > 0).all()
    assert not Path(f"/proc/{child}").exists()


def test_camera_without_first_frame_times_out(monkeypatch):
    monkeypatch.setattr(gstreamer, "START_TIMEOUT_S", 0.5)
    with pytest.raises(PupilmarkError, match=r"no frame for 0\.5 s"):
        next(create_sources(["gst:videotestsrc is-live=true ! identity drop-probability=1"])[0].read_frames())


def test_sigterm_leaves_no_stalled_child():
    with subprocess.Popen([COMMAND, "run", LIVE_PORTRAIT, "--backend", "cpu"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        (child,) = list_children(process.pid)
        os.kill(child, signal.SIGSTOP)
        process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 0
    assert not Path(f"/proc/{child}").exists()


def test_normal_stop_lets_the_pipeline_shut_down():
    with gstreamer.Pipeline(["videotestsrc", "is-live=true"]) as pipeline:
        list(islice(pipeline.read_frames(), 5))
    assert pipeline._process.returncode >= 0  # not ended by a signal


@pytest.fixture
def install_fake_argus(tmp_path, monkeypatch):
    """Put a fake gst-launch-1.0 on PATH that prints Argus's mode listing, and replaces NVIDIA's elements."""
    real_launch = shutil.which("gst-launch-1.0")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(modes):
        mode_listing = "".join(
            f"GST_ARGUS: {width} x {height} FR = {fps - 1e-6:f} fps Duration = {10**9 // fps} ; "
            "Analog Gain range min 1.000000, max 10.625000; Exposure Range min 13000, max 683709000;\n\n"
            for width, height, fps in modes
        )
        (tmp_path / "gst-launch-1.0").write_text(f"""#!{sys.executable}
import os, sys
if not {modes}:
    print("Error generated. gstnvarguscamerasrc.cpp, execute:751 No cameras available", file=sys.stderr)
    sys.exit(0)
print({mode_listing!r}, flush=True)
rest = " ".join(sys.argv[sys.argv.index("!"):]).replace("(memory:NVMM)", "").replace("nvvidconv", "videoconvert")
limit = [argument for argument in sys.argv if argument.startswith("num-buffers")]
os.execv({real_launch!r}, ["gst-launch-1.0", "-q", "videotestsrc", "is-live=true", *limit, *rest.split()])
""")
        (tmp_path / "gst-launch-1.0").chmod(0o755)

    return install


def test_sensor_modes_are_parsed(install_fake_argus):
    install_fake_argus(IMX219_MODES)
    assert argus.list_sensor_modes(0) == MODES


def test_csi_camera_logs_negotiated_format(install_fake_argus, caplog):
    install_fake_argus(IMX219_MODES)
    settings = CameraSettings((854, 480), 29.97, 5)
    with caplog.at_level(logging.INFO), closing(cameras.read_csi_frames(0, settings, "csi://0")) as frames:
        next(frames)
    assert "granted 854x480 at 30 fps, exposure 5 ms" in caplog.text


def test_missing_csi_camera_error_names_setup_tool(install_fake_argus):
    install_fake_argus([])
    with pytest.raises(PupilmarkError, match=r"No cameras available.*jetson-io\.py"):
        next(cameras.read_csi_frames(0, CameraSettings(), "csi://0"))


@pytest.mark.parametrize(("modes", "expected"), [([], "none: "), (IMX219_MODES, "csi://0: 3280x2464 at up to 21 fps")])
def test_doctor_probes_the_csi_camera(install_fake_argus, monkeypatch, modes, expected):
    install_fake_argus(modes)
    monkeypatch.setattr(gstreamer, "has_element", lambda name: True)
    assert f"CSI camera    {expected}" in CliRunner().invoke(doctor, ["--model", "lowres"]).output


@pytest.mark.parametrize(
    ("resolution", "fps", "expected_mode", "expected_caps"),
    [
        (None, None, 2, "width=1920,height=1080,framerate=30/1"),
        (None, 59.94, 4, "width=1280,height=720,framerate=60/1"),
        ((3280, 2464), None, 0, "width=3280,height=2464,framerate=21/1"),
        ((640, 480), None, 3, "width=640,height=480,framerate=30/1"),
        ((640, 360), 15, 4, "width=640,height=360,framerate=15/1"),
    ],
)
def test_sensor_mode_matches_requested_settings(resolution, fps, expected_mode, expected_caps):
    elements = argus.build_elements(1, CameraSettings(resolution, fps), MODES)
    assert elements[1:3] == ["sensor-id=1", f"sensor-mode={expected_mode}"]
    assert elements[4].endswith(expected_caps)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (CameraSettings((640, 480), 60), "no sensor mode gives 640x480 at 60 fps.*1280x720 at up to 60 fps"),
        (CameraSettings((500, 500)), "no sensor mode gives 500x500;"),
        (CameraSettings((3840, 2160)), "no sensor mode gives 3840x2160;"),
        (CameraSettings(exposure_ms=0.02), "expected 0.034 to 33.33 at 30 fps"),
        (CameraSettings(fps=1, exposure_ms=400), "expected 0.034 to 358.7 at 1 fps"),
    ],
)
def test_unsupported_camera_settings_are_rejected(settings, message):
    with pytest.raises(PupilmarkError, match=message):
        argus.build_elements(0, settings, MODES)


def test_manual_exposure_locks_automatic_controls():
    assert {
        *("exposuretimerange=5000000 5000000", "gainrange=1 1", "ispdigitalgainrange=1 1"),
        *("awblock=true", "tnr-mode=0", "ee-mode=0"),
    } <= set(argus.build_elements(0, CameraSettings(exposure_ms=5), MODES))
