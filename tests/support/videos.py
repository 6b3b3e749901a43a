"""Writes and reads test videos."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, frames, times=None, rotation=0, codec="libx264", **container_options):
    """`times` are in milliseconds."""
    with av.open(str(path), "w", options=container_options) as file:
        stream = file.add_stream(codec, rate=25, options={"preset": "ultrafast", "crf": "16", "bf": "2", "g": "25"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = (times[index], Fraction(1, 1000)) if times else (index, Fraction(1, 25))
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def read_video_times(path):
    """Return the timestamps, in seconds, of the frames that can be decoded."""
    times = []
    with av.open(str(path)) as file:
        try:
            times.extend(frame.time for frame in file.decode(video=0))
        except av.InvalidDataError:
            assert times
    return times
