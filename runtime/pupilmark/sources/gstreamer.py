"""GStreamer pipelines, for CSI cameras and hardware decoding.

A `gst-launch-1.0` subprocess writes raw frames in Matroska to a pipe. That needs neither an OpenCV built with
GStreamer nor Python bindings, so it works with pip's packages and in the frozen binary.
"""

import atexit
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import av
import numpy as np

from pupilmark.errors import PupilmarkError
from pupilmark.utils.credentials import redact_credentials

_LAUNCH_COMMAND = "gst-launch-1.0"
_PIPE_SINK_ELEMENTS = (
    "! videoconvert ! video/x-raw,format=I420 ! matroskamux streamable=true timecodescale=1000 ! fdsink sync=false"
)
COPY_TO_HOST_ELEMENTS = "! nvvidconv ! video/x-raw,format=I420"
START_TIMEOUT_S = 15.0
"""The timeout for a camera's first frame, which may include GStreamer's plugin scan."""
STALL_TIMEOUT_S = 5.0
_STALL_FRAME_PERIODS = 3
_SHUTDOWN_TIMEOUT_S = 2.0
_ROW_ALIGNMENT = 4


def has_element(name: str) -> bool:
    command = ["gst-inspect-1.0", "--exists", name]
    return (
        bool(shutil.which(command[0]))
        and subprocess.run(command, env=_get_subprocess_environment(), check=False).returncode == 0
    )


class _PipeReader:
    """A pipe that reports end of file after `timeout_s` seconds without data."""

    def __init__(self, descriptor: int, timeout_s: float | None) -> None:
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        self.close = self._file.close
        self.timeout_s, self.has_timed_out = timeout_s, False

    def read(self, size: int) -> bytes:
        self.has_timed_out = self.has_timed_out or not select.select([self._file], [], [], self.timeout_s)[0]
        return b"" if self.has_timed_out else self._file.read(size)


class Pipeline:
    """A running pipeline whose last element outputs raw video.

    With `start_timeout_s`, the first frame has that timeout and later frames have STALL_TIMEOUT_S. None disables both.
    """

    def __init__(self, elements: Sequence[str], start_timeout_s: float | None = None) -> None:
        if not shutil.which(_LAUNCH_COMMAND):
            raise PupilmarkError(
                f"{_LAUNCH_COMMAND} is missing; sudo apt install gstreamer1.0-tools gstreamer1.0-plugins-good"
            )
        self._stdout, self._stderr = (tempfile.TemporaryFile("a+", errors="replace") for _ in range(2))  # noqa: SIM115
        # NVIDIA's elements print to standard output, so the frames use a separate pipe.
        read_descriptor, write_descriptor = os.pipe()
        self._frame_pipe = _PipeReader(read_descriptor, start_timeout_s)
        self._process = subprocess.Popen(
            [_LAUNCH_COMMAND, "-q", *elements, *_PIPE_SINK_ELEMENTS.split(), f"fd={write_descriptor}"],
            stdin=subprocess.PIPE,
            stdout=self._stdout,
            stderr=self._stderr,
            pass_fds=[write_descriptor],
            env=_get_subprocess_environment(),
            start_new_session=True,  # only the parent receives Ctrl-C
            restore_signals=False,  # SIGPIPE stays ignored, so a closed pipe ends in an orderly shutdown
        )
        os.close(write_descriptor)
        atexit.register(self._terminate)  # a daemon thread that is waiting for a frame never reaches __exit__
        assert self._process.stdin
        self.input: IO[bytes] = self._process.stdin
        self.frame_rate = 0.0
        self.stream: av.VideoStream | None = None
        """Available, like `frame_rate`, after the first frame."""

    def read_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames; then raise PupilmarkError if the pipeline failed or stalled."""
        options, frame_count = {"probesize": "32", "analyzeduration": "1"}, 0
        with suppress(av.FFmpegError), av.open(self._frame_pipe, "r", format="matroska", options=options) as pipe:
            stream = self.stream = pipe.streams.video[0]
            codec = stream.codec_context
            self.frame_rate = float(stream.average_rate or 0)
            if self._frame_pipe.timeout_s:
                self._frame_pipe.timeout_s = max(STALL_TIMEOUT_S, _STALL_FRAME_PERIODS / (self.frame_rate or 1))
            for packet in pipe.demux(stream):
                if packet.size and not packet.is_corrupt:
                    frame_count += 1
                    yield from stream.decode(_remove_row_padding(packet, codec.width, codec.height))
        self._frame_pipe.close()
        if not self._frame_pipe.has_timed_out:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_TIMEOUT_S)
        exit_status = self._process.poll()
        self._stderr.seek(0)
        reason = redact_credentials(next((line.strip() for line in self._stderr if line.strip()), ""))
        if self._frame_pipe.has_timed_out:
            detail = f" ({reason})" if reason else ""
            raise PupilmarkError(f"no frame for {self._frame_pipe.timeout_s:g} s{detail}")
        # With no camera, nvarguscamerasrc prints the reason and exits with status 0.
        if exit_status or (reason and not frame_count):
            raise PupilmarkError(f"GStreamer failed ({reason or 'no reason given'}); see `pupilmark doctor`")

    def read_stdout(self) -> str:
        self._stdout.seek(0)
        return self._stdout.read()

    def stop(self) -> None:
        """Terminate the subprocess. Call it from the thread that reads the frames."""
        self._frame_pipe.close()
        self._terminate()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        atexit.unregister(self._terminate)
        self._stdout.close()
        self._stderr.close()
        with suppress(BrokenPipeError):
            self.input.close()

    def _terminate(self) -> None:
        # SIGINT lets the elements release their devices. An Argus session that is not closed can block the next.
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(_SHUTDOWN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _remove_row_padding(packet: Any, width: int, height: int) -> Any:
    """Convert an I420 packet from GStreamer's layout to FFmpeg's.

    GStreamer pads each plane's rows to a multiple of 4 bytes, and the luma plane to an even row count.
    """
    if width % (2 * _ROW_ALIGNMENT) == 0 and height % 2 == 0:
        return packet
    chroma_width, chroma_height = (width + 1) // 2, (height + 1) // 2
    luma_stride, chroma_stride = (size + -size % _ROW_ALIGNMENT for size in (width, chroma_width))
    expected_size = 2 * chroma_height * (luma_stride + chroma_stride)
    if packet.size != expected_size:
        raise PupilmarkError(
            f"GStreamer returned {packet.size} bytes for a {width}x{height} I420 frame; expected {expected_size}"
        )
    luma, chroma = np.split(np.frombuffer(packet, np.uint8), [2 * chroma_height * luma_stride])
    planes = luma.reshape(-1, luma_stride)[:height, :width], chroma.reshape(-1, chroma_stride)[:, :chroma_width]
    unpadded = av.Packet(b"".join(plane.tobytes() for plane in planes))
    unpadded.pts, unpadded.dts, unpadded.time_base = packet.pts, packet.dts, packet.time_base
    return unpadded


def _get_subprocess_environment() -> dict[str, str]:
    """Return the environment without the frozen binary's library path, which would break the system's GStreamer."""
    environment = dict(os.environ)
    if getattr(sys, "frozen", False):
        environment["LD_LIBRARY_PATH"] = environment.get("LD_LIBRARY_PATH_ORIG", "")
    return environment
