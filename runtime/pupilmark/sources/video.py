"""Video files, decoded by FFmpeg through PyAV, with timestamps relative to the first frame."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.imaging.file_types import OUTPUT_MARKER
from pupilmark.log import log
from pupilmark.sources.base import STDIN_PATH, Frame, Source, get_evenly_spaced_indices
from pupilmark.sources.frame_conversion import FrameConverter, get_16_bit_samples, has_unknown_depth
from pupilmark.sources.prefetch import prefetch_items

_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg renders text files as video
_PLAYLIST_FORMATS = ("concat", "dash", "hls")
_ASSUMED_FPS = 25
_MAX_FRAMES_PER_SEEK = 12
_END_TOLERANCE_S = 0.15
_SMALL_FRAME_PIXELS = 500_000

Decoder = Callable[[av.VideoStream, Iterable[Any]], Generator[Frame | None, None, None]]
"""Decodes a stream's packets into frames with the container's timestamps. Yields None for a damaged packet."""


class VideoInfo(NamedTuple):
    is_still: bool
    is_playlist: bool
    is_own_output: bool
    has_timestamps: bool


def probe_video(path: Path) -> VideoInfo | None:
    """Return the properties of the file at `path`, or None if FFmpeg finds no decodable video track."""
    try:
        with _open_container(path) as container:
            stream = get_video_stream(container, str(path))
            if not stream.codec_context.width:
                return None
            packets = (packet for packet in container.demux(stream) if packet.size)
            is_still = _is_image_stream(container) and len(list(islice(packets, 2))) == 1
            is_own_output = OUTPUT_MARKER in container.metadata.values()
            return VideoInfo(
                is_still, container.format.name in _PLAYLIST_FORMATS, is_own_output, _has_timestamps(container)
            )
    except (av.FFmpegError, OSError, PupilmarkError):
        return None


def _open_container(path: Path) -> InputContainer:
    # An absolute path prevents FFmpeg from parsing a name such as "tcp:1.mp4" as a protocol. The whitelist prevents
    # a playlist or an SDP file from opening a network connection.
    protocol, address = ("fd", "") if path == STDIN_PATH else ("file", path.absolute())
    return av.open(f"{protocol}:{address}", container_options={"protocol_whitelist": protocol})


def _is_image_stream(container: InputContainer) -> bool:
    return container.format.name.startswith("image2") or container.format.name.endswith("_pipe")


def _has_timestamps(container: InputContainer) -> bool:
    return not (container.format.flags & av.format.Flags.no_timestamps.value or _is_image_stream(container))


def decode_in_software(stream: av.VideoStream, packets: Iterable[Any]) -> Generator[Frame | None, None, None]:
    # AVI has no presentation timestamps, so frames take the packets' decoding timestamps, in order.
    decoding_times_s: deque[float] | None = deque() if stream.container.format.name == "avi" else None
    converter = _create_converter(stream)
    for packet in packets:
        if decoding_times_s is not None and packet.dts is not None:
            decoding_times_s.append(float(packet.dts * packet.time_base))
        try:
            decoded_frames = stream.decode(packet)
        except av.InvalidDataError:
            yield None
            continue
        for decoded_frame in decoded_frames:
            yield converter.convert(
                decoded_frame, decoding_times_s.popleft() if decoding_times_s else decoded_frame.time
            )


def _create_converter(stream: av.VideoStream) -> FrameConverter:
    """Sample the bit depth of a 16-bit regular file in advance, so that dark first frames do not determine it."""
    converter, pixel_format = FrameConverter(stream), stream.codec_context.format
    path = Path(stream.container.name.removeprefix("file:"))
    if pixel_format and has_unknown_depth(pixel_format) and path.is_absolute() and path.is_file():
        # Damage is reported by the decoding that follows.
        with suppress(av.FFmpegError), _open_container(path) as container:
            for offset in get_evenly_spaced_indices(container.duration or 1):
                position = (container.start_time or 0) + offset
                container.seek(position)  # seeks to the preceding keyframe
                for decoded_frame in islice(
                    container.decode(get_video_stream(container, str(path))), _MAX_FRAMES_PER_SEEK
                ):
                    converter.depth_scaler.observe(get_16_bit_samples(decoded_frame))
                    if decoded_frame.time is None or decoded_frame.time * av.time_base >= position:
                        break
    return converter


def get_video_stream(container: Any, name: str) -> av.VideoStream:
    """Return the container's best video stream. Raises PupilmarkError, naming `name`, if none is decodable."""
    stream = container.streams.best("video")
    if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
        raise PupilmarkError(f"{name}: has no video track; expected a video")
    if stream.codec_context is None or stream.codec_context.name in _TEXT_CODECS:
        raise PupilmarkError(f"{name}: has no video track that FFmpeg decodes; expected a video")
    return stream


class VideoFile(Source):
    """A file or a pipe. `fps` is for a raw stream, which has no timestamps."""

    path: Path

    def __init__(
        self, path: Path, decode: Decoder = decode_in_software, fps: float | None = None, name: str = ""
    ) -> None:
        super().__init__(name or str(path))
        self.path, self._decode, self._fps = path, decode, fps

    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        with (
            wrap_errors(self.name, "cannot be read as a video", av.FFmpegError, ValueError),
            _open_container(self.path) as container,
        ):
            stream = get_video_stream(container, self.name)
            codec = stream.codec_context
            codec.thread_type = "AUTO"
            # Each thread buffers frames. For small frames, two threads already decode faster than the networks run.
            # Workers of --jobs keep this count: one thread would conceal a damaged frame differently.
            codec.thread_count = 2 if codec.width * codec.height < _SMALL_FRAME_PIXELS else 0
            fps = float(stream.average_rate or _ASSUMED_FPS)
            duration_s = (
                stream.frames / fps if container.format.name == "avi" else (container.duration or 0) / av.time_base
            )
            raw_fps = self._select_raw_fps(container, stream)
            if self.path.is_file() and not raw_fps:
                self.expected_frame_count = stream.frames or round(duration_s * fps) or None
            else:
                duration_s = 0  # only estimated for a raw stream, and unknown to a muxer that writes to a pipe
            packets = _PacketReader(container, stream)
            decode = decode_in_software if raw_fps else self._decode  # the hardware decoder needs timestamps
            frame_count, damaged_count, start_s = 0, 0, 0.0
            with closing(decode(stream, packets)) as decoded, closing(prefetch_items(decoded, 2)) as frames:
                for frame in frames:
                    if frame and raw_fps:
                        frame.time_s = (frame_count + damaged_count) / raw_fps
                    if frame is None or (time_s := frame.time_s) is None:
                        damaged_count += 1
                        continue
                    start_s = start_s if frame_count else time_s
                    frame.index, frame.time_s = frame_count, time_s - start_s if self.is_timed else None
                    frame_count += 1
                    yield frame
            if not frame_count and not self.path.is_file():
                raise PupilmarkError(f"{self.name}: no frame in the pipe; send a streamable format, such as Matroska")
            if packets.end_s < duration_s - _END_TOLERANCE_S - 1 / fps:
                raise PupilmarkError(
                    f"{self.name}: truncated at {packets.end_s:.2f} s of {duration_s:.2f} s; "
                    f"kept its {frame_count} frames"
                )
            if damaged_count or packets.is_damaged or not frame_count:
                raise PupilmarkError(
                    f"{self.name}: truncated or damaged; kept the {frame_count} frames that could be decoded"
                )

    def _select_raw_fps(self, container: InputContainer, stream: av.VideoStream) -> float | None:
        """Return the frame rate to assume for a stream without timestamps, or None if it has timestamps."""
        if _has_timestamps(container):
            if self._fps:
                log.warning(f"{self.name}: has its own timestamps, so --fps does not apply to it")
            return None
        if self._fps or self.is_still:
            return self._fps or _ASSUMED_FPS
        header_fps = float(stream.codec_context.framerate or 0)
        fps_note = f"using the {header_fps:g} fps in its header" if header_fps else f"assuming {_ASSUMED_FPS} fps"
        log.warning(f"{self.name}: a raw stream with no timestamps; {fps_note}, which --fps overrides")
        return header_fps or _ASSUMED_FPS


class _PacketReader:
    """Iterates over one stream's packets. `end_s` covers all streams, since audio may outlast the video."""

    def __init__(self, container: Any, stream: av.VideoStream) -> None:
        self._container, self._stream = container, stream
        self._end_pts_by_stream: dict[Any, int] = {}
        self.is_damaged = False

    def __iter__(self) -> Iterator[Any]:
        try:
            for packet in self._container.demux():
                stream = packet.stream
                if packet.pts is not None:
                    self._end_pts_by_stream[stream] = max(
                        self._end_pts_by_stream.get(stream, 0), packet.pts + (packet.duration or 0)
                    )
                if stream is self._stream:
                    self.is_damaged |= packet.is_corrupt
                    yield packet
        except av.InvalidDataError:
            self.is_damaged = True
            yield av.Packet()  # empty, which drains the decoder

    @property
    def end_s(self) -> float:
        return max((float(end * stream.time_base) for stream, end in self._end_pts_by_stream.items()), default=0.0)
