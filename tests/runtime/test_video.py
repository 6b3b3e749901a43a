"""Video files, through both the software and the GStreamer decoder."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.sources import gstreamer
from pupilmark.sources.factory import create_sources
from support.records import compute_error_percent
from support.requirements import skip_unless
from support.videos import write_video

IRREGULAR_TIMES_MS = [0, 17, 50, 51, 300, 333, 1000, 1040]


@pytest.fixture(params=["software", "gstreamer"])
def read_frames(request):
    if request.param == "gstreamer":
        skip_unless(
            gstreamer.has_element("avdec_h264") and gstreamer.has_element("h264parse"), "needs GStreamer with libav"
        )
    return lambda path: create_sources([str(path)], decoder=request.param)[0].read_frames()


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_timestamps_match_container(read_frames, clip_frames, tmp_path, suffix):
    frames = list(read_frames(write_video(tmp_path / f"a.{suffix}", clip_frames[:8], IRREGULAR_TIMES_MS)))
    assert [(frame.index, round(frame.time_s * 1000, 6)) for frame in frames] == list(enumerate(IRREGULAR_TIMES_MS))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_rate_frames_match_originals(read_frames, clip_frames, tmp_path, suffix):
    frames = read_frames(write_video(tmp_path / f"a.{suffix}", clip_frames[:8], IRREGULAR_TIMES_MS))
    for frame, original in zip(frames, clip_frames[:8], strict=True):
        assert np.abs(frame.get_color_pixels() - original.astype(int)).mean() < 6


@pytest.mark.parametrize("suffix", ["avi", "ts", "mov", "flv", "3gp"])
def test_other_containers_give_every_frame_in_order(read_frames, clip_frames, tmp_path, suffix):
    times = [frame.time_s for frame in read_frames(write_video(tmp_path / f"a.{suffix}", clip_frames[:12]))]
    assert times == pytest.approx(np.arange(12) * 0.04)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotated_phone_video_is_upright(read_frames, landmarker, clip_frames, tmp_path, rotation):
    stored = np.rot90(clip_frames[:2], -rotation // 90, axes=(1, 2))
    frame, _ = read_frames(write_video(tmp_path / "a.mp4", stored, rotation=rotation))
    for pixels in (frame.pixels, frame.get_color_pixels()):
        assert (
            compute_error_percent(landmarker.detect(pixels)[0].points, landmarker.detect(clip_frames[0])[0].points) < 1
        )


def test_mirrored_anamorphic_video_is_corrected(read_frames, clip_frames, tmp_path):
    with av.open(str(tmp_path / "a.mov"), "w") as file:
        stream = file.add_stream(
            "libx264", rate=25, width=320, height=480, options={"preset": "ultrafast", "crf": "16"}
        )
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(0, hflip=True)
        for pixels in clip_frames[:2]:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.resize(pixels, (320, 480))[:, ::-1].copy(), "rgb24")))
        file.mux(stream.encode(None))
    frame, _ = read_frames(tmp_path / "a.mov")
    assert np.abs(frame.get_color_pixels() - clip_frames[0].astype(int)).mean() < 6


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_truncated_video_raises_after_decodable_frames(read_frames, clip_frames, tmp_path, name, options):
    path = write_video(tmp_path / name, clip_frames, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(PupilmarkError, match="truncated") as error:
        frames.extend(read_frames(path))
    assert 15 < len(frames) < 30
    assert f"{len(frames)} frames" in str(error.value)


def test_longer_audio_track_is_not_reported_as_truncation(read_frames, clip_frames, tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        video_stream, audio_stream = (
            file.add_stream("mpeg4", rate=25),
            file.add_stream("pcm_s16le", rate=8000, layout="mono"),
        )
        for pixels in clip_frames[:5]:
            file.mux(video_stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        file.mux(video_stream.encode(None) + audio_stream.encode(silence))
    assert len(list(read_frames(tmp_path / "a.mkv"))) == 5


def test_file_name_is_not_parsed_as_protocol_or_pipeline(read_frames, clip_frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = 'concat:a ! fakesink "[x]" %d.mp4'
    write_video(tmp_path / name, clip_frames[:3])
    assert len(list(read_frames(name))) == 3


def test_non_video_file_is_rejected(read_frames, tmp_path):
    (tmp_path / "a.mp4").write_text("hello")
    with pytest.raises(PupilmarkError, match=r"a\.mp4: cannot be read as a video"):
        next(read_frames(tmp_path / "a.mp4"))


def test_closing_the_reader_early_does_not_hang(read_frames, video_path):
    frames = read_frames(video_path)
    assert next(frames).index == 0
    frames.close()
