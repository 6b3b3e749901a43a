"""Video decoding through GStreamer, which selects a hardware decoder if there is one."""

import threading
from collections.abc import Generator, Iterable
from fractions import Fraction
from itertools import chain
from typing import IO, Any

import av

from pupilmark.backends.hardware import is_jetson
from pupilmark.log import log
from pupilmark.sources.base import Frame
from pupilmark.sources.frame_conversion import FrameConverter
from pupilmark.sources.gstreamer import COPY_TO_HOST_ELEMENTS, START_TIMEOUT_S, Pipeline, has_element
from pupilmark.sources.video import decode_in_software

_HARDWARE_CODECS = ("h264", "hevc")
_HARDWARE_PIXEL_FORMATS = ("yuv420p", "yuvj420p")
_SUPPORTED_FORMATS_NOTE = "GStreamer is used for 8-bit 4:2:0 H.264 and H.265 with presentation times"
_PTS_OFFSET_MS = 1000  # keeps the PTS positive for frames that are displayed before the first keyframe


def has_hardware_decoder() -> bool:
    return is_jetson() and has_element("nvv4l2decoder")


def decode_in_gstreamer(stream: av.VideoStream, packets: Iterable[Any]) -> Generator[Frame | None, None, None]:
    """A `Decoder` that uses GStreamer for supported formats, and otherwise logs a fallback to FFmpeg.

    GStreamer receives only packets, so no file name, URL or password becomes part of a pipeline.
    """
    codec, packets = stream.codec_context.name, iter(packets)
    container_format = stream.container.format
    has_timestamps = container_format.name != "avi" and not container_format.flags & av.format.Flags.no_timestamps.value
    if codec not in _HARDWARE_CODECS or not has_timestamps:
        log.info(f"decoding {codec} in software: {_SUPPORTED_FORMATS_NOTE}")
        yield from decode_in_software(stream, packets)
        return
    # Packets before the first keyframe cannot be decoded.
    first_keyframe = next((packet for packet in packets if packet.is_keyframe), None)
    if first_keyframe is None:
        return
    converter = FrameConverter(stream)
    # FFmpeg reports the orientation, and a live stream's pixel format, only on a frame that it has decoded.
    decoded_frames = stream.decode(first_keyframe) or stream.decode(None)
    pixel_format = decoded_frames[0].format.name if decoded_frames else stream.codec_context.pix_fmt
    if pixel_format not in _HARDWARE_PIXEL_FORMATS or first_keyframe.pts is None:
        log.info(f"decoding {codec} ({pixel_format}) in software: {_SUPPORTED_FORMATS_NOTE}")
        stream.codec_context.flush_buffers()
        yield from decode_in_software(stream, chain([first_keyframe], packets))
        return
    packets = (packet for packet in packets if packet.size and packet.pts is not None)
    if decoded_frames:
        converter.read_orientation(decoded_frames[0])
    start_pts = first_keyframe.pts
    pending_times_s: dict[int, float] = {}
    feeder_errors: list[Exception] = []

    def feed_packets(pipe: IO[bytes]) -> None:
        try:
            with pipe, av.open(pipe, "w", "matroska", options={"live": "1", "cluster_time_limit": "0"}) as remuxed:
                output_stream = remuxed.add_stream_from_template(stream)
                for packet in chain([first_keyframe], packets):
                    # GStreamer returns whole milliseconds since the first packet; the exact time is looked up.
                    elapsed_ms = round((packet.pts - start_pts) * packet.time_base * 1000)
                    if not packet.is_discard:
                        pending_times_s[elapsed_ms] = float(packet.pts * packet.time_base)
                    packet.stream, packet.time_base, packet.duration = output_stream, Fraction(1, 1000), 0
                    packet.pts, packet.dts = elapsed_ms + _PTS_OFFSET_MS, 0
                    remuxed.mux(packet)
        except (OSError, av.FFmpegError) as error:
            feeder_errors.append(error)

    copy_elements = COPY_TO_HOST_ELEMENTS.split() if has_hardware_decoder() else []
    timeout_s = START_TIMEOUT_S if container_format.name == "rtsp" else None  # a file or a pipe may be slow
    with Pipeline(["fdsrc", "!", "matroskademux", "!", "decodebin", *copy_elements], timeout_s) as pipeline:
        feeder = threading.Thread(target=feed_packets, args=[pipeline.input], daemon=True)
        feeder.start()
        try:
            for decoded_frame in pipeline.read_frames():
                if (time_s := pending_times_s.pop(round((decoded_frame.time or 0) * 1000), None)) is not None:
                    yield converter.convert(decoded_frame, time_s)
        finally:
            pipeline.stop()
            feeder.join()  # it reads the container, which the caller is about to close
    if feeder_errors:
        raise feeder_errors[0]
    if pending_times_s:
        yield None
