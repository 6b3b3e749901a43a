"""Frame readers for RTSP, GStreamer, CSI and V4L2 cameras.

Each reads one connection, logs the negotiated format under `name`, and raises PupilmarkError if the connection fails.
"""

import time
from collections.abc import Generator, Sequence

import av
import cv2

from pupilmark.backends.hardware import is_jetson
from pupilmark.errors import PupilmarkError, format_exception_message, wrap_errors
from pupilmark.log import log
from pupilmark.sources import argus, gstreamer
from pupilmark.sources.base import Frame
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.frame_conversion import FrameConverter
from pupilmark.sources.live import AuthenticationError
from pupilmark.sources.video import Decoder, get_video_stream

_RTSP_TIMEOUT_S = 5.0
# V4L2_CID_EXPOSURE_AUTO's manual mode, and the unit of V4L2_CID_EXPOSURE_ABSOLUTE.
_V4L2_MANUAL_EXPOSURE = 1
_V4L2_EXPOSURE_UNIT_MS = 0.1
# 10- and 12-bit Bayer, which a CSI sensor's V4L2 node gives and OpenCV does not convert.
_RAW_BAYER_FOURCCS = {
    int.from_bytes(f"{order}{bits}".encode(), "little") for order in ("RG", "BG", "GB", "BA") for bits in (10, 12)
}


def read_rtsp_frames(url: str, decode: Decoder, name: str) -> Generator[Frame, None, None]:
    # Over UDP, lost packets corrupt the image without any error.
    options = {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0", "analyzeduration": "1"}
    last_data_time = time.monotonic()
    try:
        with av.open(url, options=options, timeout=_RTSP_TIMEOUT_S) as connection:
            stream = get_video_stream(connection, "the stream")
            for index, frame in enumerate(filter(None, decode(stream, connection.demux(stream)))):
                if index == 0:
                    _log_negotiated_format(name, frame, float(stream.average_rate or 0))
                yield frame
                last_data_time = time.monotonic()
    except (av.FFmpegError, OSError, ValueError) as error:
        # FFmpeg's exception contains the URL with its credentials, so it is not chained.
        message = f"no stream ({format_exception_message(error)}); check the URL and the credentials"
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            raise AuthenticationError(message) from None
        if time.monotonic() - last_data_time >= _RTSP_TIMEOUT_S:  # FFmpeg reports a timeout as invalid data
            message = f"no frame for {_RTSP_TIMEOUT_S:g} s; check the camera, its address and the network"
        raise PupilmarkError(message) from None


def read_gstreamer_frames(
    elements: Sequence[str], name: str, exposure_ms: float | None = None
) -> Generator[Frame, None, None]:
    converter = None
    with (
        gstreamer.Pipeline(elements, gstreamer.START_TIMEOUT_S) as pipeline,
        wrap_errors("a frame", "cannot be converted", ValueError),
    ):
        for index, decoded_frame in enumerate(pipeline.read_frames()):
            converter = converter or FrameConverter(pipeline.stream)
            frame = converter.convert(decoded_frame, decoded_frame.time)
            if index == 0:
                exposure = (
                    f"{exposure_ms:g} ms requested (Argus does not report the actual value)" if exposure_ms else ""
                )
                _log_negotiated_format(name, frame, pipeline.frame_rate, exposure)
            yield frame


def read_csi_frames(sensor_id: int, settings: CameraSettings, name: str) -> Generator[Frame, None, None]:
    elements = argus.build_elements(sensor_id, settings, argus.list_sensor_modes(sensor_id))
    yield from read_gstreamer_frames(elements, name, settings.exposure_ms)


def read_v4l2_frames(device: str, settings: CameraSettings, name: str) -> Generator[Frame, None, None]:
    camera = cv2.VideoCapture(device, cv2.CAP_V4L2)
    try:
        if not camera.isOpened():
            raise PupilmarkError(
                "cannot be opened; check that it is plugged in, not in use, and that you are in the video group"
                + ("; a CSI camera is csi://0" if is_jetson() else "")
            )
        if camera.get(cv2.CAP_PROP_FOURCC) in _RAW_BAYER_FOURCCS:
            raise PupilmarkError("outputs raw Bayer frames; for a Jetson's CSI camera, pass csi://0")
        if settings.resolution or settings.fps:
            # Over USB 2, high resolutions and frame rates need MJPEG. A camera without MJPEG ignores this.
            camera.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        if settings.resolution:
            camera.set(cv2.CAP_PROP_FRAME_WIDTH, settings.resolution[0])
            camera.set(cv2.CAP_PROP_FRAME_HEIGHT, settings.resolution[1])
        if settings.fps:
            camera.set(cv2.CAP_PROP_FPS, settings.fps)
        if settings.exposure_ms:
            camera.set(cv2.CAP_PROP_AUTO_EXPOSURE, _V4L2_MANUAL_EXPOSURE)
            camera.set(cv2.CAP_PROP_EXPOSURE, round(settings.exposure_ms / _V4L2_EXPOSURE_UNIT_MS))
        is_manual = camera.get(cv2.CAP_PROP_AUTO_EXPOSURE) == _V4L2_MANUAL_EXPOSURE
        exposure = f"{camera.get(cv2.CAP_PROP_EXPOSURE) * _V4L2_EXPOSURE_UNIT_MS:g} ms" if is_manual else "automatic"

        is_first_frame = True
        while (decoded_frame := camera.read()[1]) is not None:
            rgb = cv2.cvtColor(decoded_frame, cv2.COLOR_BGR2RGB) if decoded_frame.ndim == 3 else decoded_frame
            frame = Frame(rgb, rgb.view, time_s=camera.get(cv2.CAP_PROP_POS_MSEC) / 1000 or None)
            if is_first_frame:
                _log_negotiated_format(name, frame, camera.get(cv2.CAP_PROP_FPS), exposure)
                is_first_frame = False
            yield frame
    finally:
        camera.release()


def _log_negotiated_format(name: str, frame: Frame, fps: float, exposure: str = "") -> None:
    height, width = frame.pixels.shape[:2]
    rate = f"{fps:.4g} fps" if fps > 0 else "an unknown frame rate"
    log.info(f"{name}: granted {width}x{height} at {rate}" + (f", exposure {exposure}" if exposure else ""))
