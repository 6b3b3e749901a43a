"""An H.264 writer that keeps the source's timestamps, and loses at most a second of video if the process is killed."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from pupilmark.arrays import Pixels
from pupilmark.errors import format_exception_message
from pupilmark.imaging.file_types import OUTPUT_MARKER
from pupilmark.outputs.line_writer import OutputError

_TIME_BASE = Fraction(1, 90_000)
# Fragmented MP4: a regular MP4 has its index at the end, and is unplayable without it.
_MP4_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000", "flush_packets": "1"}
_MKV_OPTIONS = {"cluster_time_limit": "1000", "flush_packets": "1"}


class VideoWriter:
    """Encodes frames of `shape` (height, width, ...) with x264's constant rate factor `crf`.

    Timestamps are relative to the first frame. Frames of another size are scaled. Failures raise OutputError.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], crf: int = 20, *, mark_as_output: bool = False) -> None:
        self.path, self.frame_count = path, 0
        self._start_s, self._last_pts = 0.0, -1
        self._has_failed = False
        options = _MKV_OPTIONS if path.suffix.lower() == ".mkv" else _MP4_OPTIONS
        self._container = av.open(str(path.absolute()), "w", options=options)
        if mark_as_output:
            self._container.metadata["comment"] = OUTPUT_MARKER
        # Without look-ahead or reordering, the encoder outputs each frame immediately.
        encoder_options = {"preset": "veryfast", "tune": "zerolatency", "crf": str(crf)}
        self._stream = self._container.add_stream("libx264", rate=30, options=encoder_options)
        encoder = self._stream.codec_context
        encoder.height, encoder.width = shape[0] + shape[0] % 2, shape[1] + shape[1] % 2
        encoder.pix_fmt = "yuv420p"
        self._stream.time_base = encoder.time_base = _TIME_BASE

    def write(self, pixels: Pixels, time_s: float) -> None:
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 needs even sizes, and padding keeps the coordinates
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)][: pixels.ndim], mode="edge")
        video_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24" if pixels.ndim == 3 else "gray")
        if not self.frame_count:
            self._start_s = time_s
        self._last_pts = max(round((time_s - self._start_s) / _TIME_BASE), self._last_pts + 1)
        video_frame.pts, video_frame.time_base = self._last_pts, _TIME_BASE
        self._encode(video_frame)
        self.frame_count += 1

    def close(self) -> None:
        try:
            if not self._has_failed:
                self._encode(None)
        finally:
            try:
                self._container.close()
            except (av.FFmpegError, OSError) as error:
                if not self._has_failed:
                    raise self._record_failure(error) from error

    def _encode(self, video_frame: av.VideoFrame | None) -> None:
        try:
            self._container.mux(self._stream.encode(video_frame))
        except (av.FFmpegError, OSError) as error:
            raise self._record_failure(error) from error

    def _record_failure(self, error: Exception) -> OutputError:
        self._has_failed = True
        advice = "the earlier frames are playable" if self.frame_count else "choose another output path"
        return OutputError(f"{self.path}: cannot be written ({format_exception_message(error)}); {advice}")
