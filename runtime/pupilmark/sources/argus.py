"""A Jetson's CSI camera, through NVIDIA's `nvarguscamerasrc` element."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from pupilmark.errors import PupilmarkError
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.gstreamer import COPY_TO_HOST_ELEMENTS, START_TIMEOUT_S, Pipeline

_DEFAULT_WIDTH, _DEFAULT_FPS = 1920, 30
_ASPECT_TOLERANCE = 0.01
_ELEMENT_EXPOSURE_MS = (0.034, 358.733)  # the element ignores an exposuretimerange outside these limits
_MODE_LINE = re.compile(
    r"(\d+) x (\d+) FR = ([\d.,]+) fps.*Gain range min ([\d.,]+), max.*Exposure Range min (\d+), max (\d+)"
)


class SensorMode(NamedTuple):
    mode_index: int
    width: int
    height: int
    max_fps: int
    min_gain: float
    min_exposure_ms: float
    max_exposure_ms: float

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at up to {self.max_fps} fps"


def list_sensor_modes(sensor_id: int) -> list[SensorMode]:
    """Capture one frame, and parse the modes that the element prints as it starts."""
    elements = ["nvarguscamerasrc", f"sensor-id={sensor_id}", "num-buffers=1", *COPY_TO_HOST_ELEMENTS.split()]
    failure_message = "nvarguscamerasrc listed no sensor modes"
    with Pipeline(elements, START_TIMEOUT_S) as pipeline:
        try:
            list(pipeline.read_frames())
        except PupilmarkError as error:  # a sensor that lacks the element's default mode still prints its modes
            failure_message = str(error)
        pipeline.stop()
        mode_matches = _MODE_LINE.findall(pipeline.read_stdout())
    if not mode_matches:
        raise PupilmarkError(
            f"{failure_message}; check that the camera is not in use, and is enabled: "
            "sudo /opt/nvidia/jetson-io/jetson-io.py"
        )
    # The element prints its decimals in the user's locale.
    rows = [[float(value.replace(",", ".")) for value in line] for line in mode_matches]
    return [
        SensorMode(index, int(width), int(height), round(max_fps), min_gain, min_ns / 1e6, max_ns / 1e6)
        for index, (width, height, max_fps, min_gain, min_ns, max_ns) in enumerate(rows)
    ]


def build_elements(sensor_id: int, settings: CameraSettings, modes: Sequence[SensorMode]) -> list[str]:
    """Return the pipeline for `settings`. Raises PupilmarkError if no mode supports them without distortion."""
    # The element divides the frame rate as integers, so 30000/1001 would run at 29.
    requested_fps = max(1, round(settings.fps)) if settings.fps else None
    mode = _select_mode(modes, settings.resolution, requested_fps)
    fps = requested_fps or min(mode.max_fps, _DEFAULT_FPS)
    scale = min(1, _DEFAULT_WIDTH / mode.width)
    width, height = settings.resolution or (2 * round(scale * mode.width / 2), 2 * round(scale * mode.height / 2))
    source = ["nvarguscamerasrc", f"sensor-id={sensor_id}", f"sensor-mode={mode.mode_index}"]
    if settings.exposure_ms:
        source += _build_manual_exposure(settings.exposure_ms, mode, fps)
    caps = f"video/x-raw(memory:NVMM),width={width},height={height},framerate={fps}/1"
    return [*source, "!", caps, *COPY_TO_HOST_ELEMENTS.split()]


def _select_mode(modes: Sequence[SensorMode], resolution: tuple[int, int] | None, fps: int | None) -> SensorMode:
    """Select by frame rate, then by width. The element's own selection ignores the aspect ratio."""
    candidates = [mode for mode in modes if mode.max_fps >= (fps or 0)]
    if resolution:
        width, height = resolution
        candidates = [
            mode
            for mode in candidates
            if mode.width >= width and math.isclose(mode.width / mode.height, width / height, rel_tol=_ASPECT_TOLERANCE)
        ]
    if not candidates:
        request = ("{}x{}".format(*resolution) if resolution else "frames") + (f" at {fps} fps" if fps else "")
        raise PupilmarkError(
            f"no sensor mode gives {request}; pass one of these, or a smaller size of the same aspect ratio: "
            + ", ".join(map(str, modes))
        )
    target_width = resolution[0] if resolution else _DEFAULT_WIDTH
    return min(candidates, key=lambda mode: (-min(mode.max_fps, fps or _DEFAULT_FPS), abs(mode.width - target_width)))


def _build_manual_exposure(exposure_ms: float, mode: SensorMode, fps: int) -> list[str]:
    """Return the properties that lock exposure, gain and ISP filters, so that a flash does not change them."""
    min_ms = max(mode.min_exposure_ms, _ELEMENT_EXPOSURE_MS[0])
    max_ms = min(mode.max_exposure_ms, _ELEMENT_EXPOSURE_MS[1], 1000 / fps)
    if not min_ms <= exposure_ms <= max_ms:
        raise PupilmarkError(f"--exposure is {exposure_ms:g} ms; expected {min_ms:.4g} to {max_ms:.4g} at {fps} fps")
    exposure_ns, gain = round(exposure_ms * 1e6), math.ceil(mode.min_gain)
    ranges = [f"exposuretimerange={exposure_ns} {exposure_ns}", f"gainrange={gain} {gain}", "ispdigitalgainrange=1 1"]
    return [*ranges, "awblock=true", "tnr-mode=0", "ee-mode=0"]  # gst-launch escapes the spaces
