"""File sources: format detection, ordering, timestamps and bit depth."""

import os
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from pupilmark import PupilmarkError, read_image
from pupilmark.imaging.conversion import DepthScaler
from pupilmark.imaging.image_io import read_image_shape, write_image
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.factory import create_sources
from pupilmark.sources.numbering import find_sequences
from support.cli import COMMAND, invoke_pupilmark
from support.records import parse_records

RAMP = np.add.outer(np.arange(48) * 2, np.arange(64) * 2).astype(np.uint8)
"""An asymmetric gradient, so that any rotation or flip changes it."""


def encode_video(path, frames, codec="libx264", pixel_format="yuv420p", rate=30, start=0, configure=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt = frames[0].shape[:2], pixel_format
        if configure:
            configure(stream)
        for index, pixels in enumerate(frames):
            array_format = "gray" if pixels.itemsize == 1 else "gray16le"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), array_format)
            frame.pts = start + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def save_stack(path, frames, **options):
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, **options)
    return path


def read_all_frames(*arguments, fps=None):
    sources = create_sources(map(str, arguments), CameraSettings(fps=fps), "software")
    return [frame for source in sources for frame in source.read_frames()]


def get_times(frames):
    return [frame.time_s for frame in frames]


def assert_frame_matches(frame, expected, tolerance=4):
    rgb = frame.get_color_pixels()
    assert frame.pixels.shape[:2] == rgb.shape[:2] == expected.shape
    assert np.abs(np.atleast_3d(rgb)[..., 0] - expected.astype(int)).mean() <= tolerance


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((1, 0, 0, 1), RAMP),
        ((-1, 0, 0, 1), RAMP[:, ::-1]),
        ((1, 0, 0, -1), RAMP[::-1]),
        ((-1, 0, 0, -1), RAMP[::-1, ::-1]),
        ((0, 1, 1, 0), RAMP.T),
        ((0, 1, -1, 0), np.rot90(RAMP)),
        ((0, -1, 1, 0), np.rot90(RAMP, -1)),
        ((0, -1, -1, 0), RAMP[::-1, ::-1].T),
    ],
)
def test_display_matrix_is_applied(tmp_path, matrix, stored):
    a, b, c, d = (value << 16 for value in matrix)
    path = encode_video(
        tmp_path / "a.mov",
        [stored] * 2,
        configure=lambda stream: stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30]),
    )
    assert_frame_matches(read_all_frames(path)[1], RAMP)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
@pytest.mark.parametrize("stored_width", [32, 48, 72])
def test_non_square_pixels_are_resampled(tmp_path, name, stored_width):
    def set_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(64, stored_width)

    path = encode_video(tmp_path / name, [cv2.resize(RAMP, (stored_width, 48))] * 5, configure=set_aspect)
    assert_frame_matches(read_all_frames(path)[0], RAMP)


def test_pixel_aspect_applies_before_rotation(tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    path = encode_video(tmp_path / "a.mp4", [np.rot90(RAMP, -1)[:, ::2]], configure=configure)
    assert_frame_matches(read_all_frames(path)[0], RAMP)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("mp4", "mkv", "m2ts", "flv", "nut")),
        ("a.mpg", "mpeg2video"),
        ("a.y4m", "wrapped_avframe"),
    ],
)
def test_timestamps_are_relative_to_first_frame(tmp_path, name, codec):
    path = encode_video(tmp_path / name, [RAMP] * 6, codec, rate=25, start=35)
    assert get_times(read_all_frames(path)) == pytest.approx(np.arange(6) / 25)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.h264", "libx264", "yuv420p"), ("a.m2v", "mpeg2video", "yuv420p"), ("a.mjpeg", "mjpeg", "yuvj420p")],
)
def test_fps_sets_raw_stream_timestamps(tmp_path, name, codec, pixel_format):
    path = encode_video(tmp_path / name, [RAMP] * 6, codec, pixel_format)
    assert get_times(read_all_frames(path, fps=90)) == pytest.approx(np.arange(6) / 90)


def test_raw_stream_without_fps_uses_header_rate(tmp_path, caplog):
    frames = read_all_frames(encode_video(tmp_path / "a.h264", [RAMP] * 6, rate=60))
    assert get_times(frames) == pytest.approx(np.arange(6) / 60)
    assert "60 fps" in caplog.text


@pytest.mark.parametrize("new_name", ["recording", "a.dat", "a.mp4"])
def test_video_is_identified_by_its_content(tmp_path, new_name):
    encode_video(tmp_path / "a.h264", [RAMP] * 6).rename(tmp_path / new_name)
    assert len(read_all_frames(tmp_path)) == 6


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_animation_timestamps_follow_frame_durations(tmp_path, suffix):
    images = [RAMP, RAMP[::-1], RAMP[:, ::-1]]
    frames = read_all_frames(save_stack(tmp_path / f"a.{suffix}", images, duration=[40, 100, 40]))
    assert get_times(frames) == pytest.approx([0, 0.04, 0.14])
    for frame, image in zip(frames, images, strict=True):
        assert_frame_matches(frame, image)


@pytest.mark.parametrize(("fps", "expected"), [(None, [None] * 3), (50, [0, 0.02, 0.04])])
def test_tiff_stack_gives_every_page(tmp_path, fps, expected):
    frames = read_all_frames(save_stack(tmp_path / "a.tif", [RAMP, RAMP, RAMP[::-1]]), fps=fps)
    assert get_times(frames) == expected
    assert_frame_matches(frames[2], RAMP[::-1], tolerance=0)


def test_truncated_tiff_stack_keeps_its_first_pages(tmp_path):
    path = save_stack(tmp_path / "a.tif", [RAMP] * 10)
    os.truncate(path, path.stat().st_size // 2)
    frames = []
    with pytest.raises(PupilmarkError, match=r"a\.tif"):
        frames.extend(create_sources([str(path)])[0].read_frames())
    assert len(frames) >= 4


def test_image_that_only_ffmpeg_decodes_is_a_still(tmp_path):
    with av.open(str(tmp_path / "a.dpx"), "w", options={"update": "1"}) as container:
        stream = container.add_stream("dpx", width=64, height=48, pix_fmt="rgb24")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(RAMP, "gray")) + stream.encode(None))
    (frame,) = read_all_frames(tmp_path / "a.dpx")
    assert frame.time_s is None


@pytest.mark.parametrize("argument", ["-", "/dev/stdin"])
def test_pipe_is_read(tmp_path, argument):
    content = encode_video(tmp_path / "a.mkv", [RAMP] * 6).read_bytes()
    result = subprocess.run([COMMAND, "run", argument], input=content, capture_output=True, check=True)
    assert [record["frame"] for record in parse_records(result.stdout)] == list(range(6))


def test_directory_reports_its_skipped_files(tmp_path, caplog):
    for suffix in ("jpg", "jfif", "avif", "gif", "tga"):
        Image.fromarray(RAMP).save(tmp_path / f"a.{suffix}")
    encode_video(tmp_path / "a.m2ts", [RAMP] * 5)
    (tmp_path / "notes.txt").write_text("FFmpeg would render this text as video.\n" * 200)
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.m2ts\n")
    with av.open(str(tmp_path / "sound.mka"), "w") as container:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        silence.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", rate=8000, layout="mono").encode(silence))
    assert len(read_all_frames(tmp_path)) == 10
    assert "skipped 3 files" in caplog.text


def test_damaged_video_in_a_directory_is_an_error(tmp_path):
    (tmp_path / "a.mkv").write_bytes(b"damaged")
    with pytest.raises(PupilmarkError, match=r"a\.mkv: cannot be read as a video"):
        read_all_frames(tmp_path)


@pytest.fixture
def sequence_directory(tmp_path):
    for number in range(1, 13):
        write_image(tmp_path / f"frame{number}.png", np.full((8, 8), number, np.uint8))
    return tmp_path


def test_numbered_frames_run_in_numeric_order(sequence_directory):
    assert [frame.pixels[0, 0] for frame in read_all_frames(sequence_directory)] == list(range(1, 13))


def test_fps_joins_separate_arguments_into_sequence(sequence_directory):
    frames = read_all_frames(*sorted(sequence_directory.iterdir()), fps=10)
    assert [(frame.pixels[0, 0], frame.time_s) for frame in frames] == [(index + 1, index / 10) for index in range(12)]


def test_missing_frame_does_not_shift_later_times(sequence_directory):
    (sequence_directory / "frame3.png").unlink()
    assert get_times(read_all_frames(sequence_directory, fps=10))[:4] == [0, 0.1, 0.3, 0.4]


def test_damaged_frame_does_not_end_the_sequence(sequence_directory):
    (sequence_directory / "frame3.png").write_bytes(b"")
    frames = []
    with pytest.raises(PupilmarkError, match=r"frame3\.png.*skipped 1 of the 12"):
        frames.extend(create_sources([str(sequence_directory)], CameraSettings(fps=10))[0].read_frames())
    assert frames[-1].time_s == 1.1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("left1 left2 right1 right2", {"left*": [0, 1], "right*": [0, 1]}),
        ("a/1 a/2 b/3 b/4", {"a/*": [0, 1], "b/*": [0, 1]}),
        ("t1_1 t1_2 t1_3 t2_1 t2_2", {"t1_*": [0, 1, 2], "t2_*": [0, 1]}),
        ("1_cam1 2_cam1 3_cam1 1_cam2 2_cam2", {"*_cam1": [0, 1, 2], "*_cam2": [0, 1]}),
        ("1_1699 2_1732 3_1766", {"*_*": [0, 1, 2]}),
        ("59_900 59_950 60_000 60_050", {"*_*": [0, 1, 2, 3]}),
        ("0 10 20", {"*": [0, 1, 2]}),
        ("a b c1", {}),
    ],
)
def test_names_are_grouped_into_sequences(names, expected):
    sequences = find_sequences(Path(f"{name}.png") for name in names.split())
    assert {str(sequence.pattern.with_suffix("")): sequence.indices for sequence in sequences} == expected


def test_trace_accepts_records_of_an_image_sequence(close_up_directory, tmp_path):
    for number in range(1, 13):
        (tmp_path / f"{number}.png").symlink_to(close_up_directory / "1.png")
    invoke_pupilmark("run", "--eye", tmp_path, "--fps", 30, "--out", tmp_path / "a.jsonl")
    invoke_pupilmark("trace", tmp_path / "a.jsonl")
    assert len((tmp_path / "a.trace.csv").read_text().splitlines()) == 1 + 12


def write_16_bit_source(kind, directory, frames):
    if kind == "video":
        return encode_video(directory / "a.mkv", frames, "ffv1", "gray16le")
    if kind == "stack":
        return save_stack(directory / "a.tif", frames)
    if kind == "color stack":
        cv2.imwritemulti(str(directory / "a.tif"), [np.dstack([frame] * 3) for frame in frames])
        return directory / "a.tif"
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


@pytest.mark.parametrize("kind", ["video", "stack", "color stack", "sequence"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_bit_depth_ignores_dark_frames_and_hot_pixels(tmp_path, kind, bits):
    images = [RAMP // 8, RAMP, RAMP // 8, RAMP]
    uint16_frames = [image.astype(np.uint16) << (bits - 8) for image in images]
    uint16_frames[1][0, 0] = uint16_frames[2][20, 20] = 65535
    frames = read_all_frames(write_16_bit_source(kind, tmp_path, uint16_frames), fps=30)
    for frame, image in zip(frames, images, strict=True):
        assert_frame_matches(frame, image, tolerance=0.5)


def test_inferred_bit_depth_does_not_decrease():
    scaler = DepthScaler()
    scaler.scale(RAMP.astype(np.uint16) << 4)
    assert np.array_equal(scaler.scale((RAMP // 32).astype(np.uint16) << 4), RAMP // 32)


def test_float_image_ignores_a_hot_pixel(tmp_path):
    samples = RAMP / np.float32(255)
    samples[5, 5] = 2.5
    Image.fromarray(samples).save(tmp_path / "a.tif")
    assert np.count_nonzero(read_image(tmp_path / "a.tif") != RAMP) == 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_image_shape_matches_the_decoded_image(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RAMP).save(path := tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert read_image_shape(path) == read_image(path).shape == ((64, 48) if orientation > 4 else (48, 64))


def test_frame_is_converted_to_rgb_once(tmp_path):
    (frame,) = read_all_frames(encode_video(tmp_path / "a.mp4", [RAMP]))
    assert frame.get_color_pixels() is frame.get_color_pixels()


def test_resolution_change_is_reported(tmp_path):
    parts = [encode_video(tmp_path / "part.h264", [image] * 5).read_bytes() for image in (RAMP, RAMP[:32, :32])]
    (tmp_path / "a.h264").write_bytes(b"".join(parts))
    assert "from 64x48 to 32x32 at frame 5" in invoke_pupilmark("run", tmp_path / "a.h264").stderr
