"""Image decoding: formats, bit depths, orientations, array layouts and invalid input."""

import struct
import zlib
from itertools import product

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from pupilmark import PupilmarkError, read_image
from support.paths import PORTRAIT
from support.records import compute_error_percent


@pytest.fixture(scope="module")
def gray_portrait(portrait):
    return np.asarray(Image.fromarray(portrait).convert("L"))


def scale_to_bit_depth(pixels, bits):
    return (pixels / 255 * (2**bits - 1)).round().astype(np.uint16)


def assert_same_face(landmarker, image, face):
    assert compute_error_percent(landmarker.detect(image)[0].points, face.points) < 1


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{suffix}", "RGB") for suffix in ("JPG", "png", "tiff", "webp", "bmp")),
        *(("a.png", mode) for mode in ("L", "LA", "P", "RGBA")),
        ("a.pgm", "L"),
        ("a.jpg", "CMYK"),
        ("a.tif", "CMYK"),
    ],
)
def test_format_and_color_mode_is_decoded(landmarker, portrait, face, tmp_path, name, mode):
    image = Image.fromarray(portrait)
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, quality=95)
    assert_same_face(landmarker, read_image(tmp_path / name), face)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_high_bit_depth_gray_file_is_rescaled(gray_portrait, tmp_path, suffix, bits):
    Image.fromarray(scale_to_bit_depth(gray_portrait, bits)).save(tmp_path / f"a.{suffix}")
    assert np.abs(read_image(tmp_path / f"a.{suffix}") - gray_portrait.astype(int)).max() <= 1


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_high_bit_depth_array_gives_same_landmarks(landmarker, gray_portrait, face, bits):
    assert_same_face(landmarker, scale_to_bit_depth(gray_portrait, bits), face)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_high_bit_depth_color_file_is_rescaled(portrait, tmp_path, suffix, bits):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), scale_to_bit_depth(portrait[..., ::-1], bits))
    assert np.abs(read_image(tmp_path / f"a.{suffix}") - portrait.astype(int)).max() <= 1


INVERSE_ORIENTATIONS = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}


@pytest.mark.parametrize(
    ("suffix", "orientation"), [*product(["jpg", "tif", "png"], INVERSE_ORIENTATIONS), ("heic", 1), ("heic", 6)]
)
def test_exif_orientation_is_applied(landmarker, portrait, face, tmp_path, orientation, suffix):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(INVERSE_ORIENTATIONS[orientation](portrait)).save(
        tmp_path / f"a.{suffix}", exif=exif.tobytes(), **({} if suffix == "tif" else {"quality": 90})
    )
    assert_same_face(landmarker, read_image(tmp_path / f"a.{suffix}"), face)


def test_multi_frame_file_warns_that_only_first_frame_is_read(tmp_path, caplog):
    Image.new("L", (9, 9)).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (9, 9))])
    assert read_image(tmp_path / "a.tif").shape == (9, 9)
    assert "only the first" in caplog.text


def test_memory_layout_does_not_change_landmarks(landmarker, portrait, face):
    rgba = np.dstack([portrait, portrait[..., :1]])
    doubled = portrait.repeat(2, axis=1)
    for array in (
        rgba,
        rgba[..., :3],
        np.asfortranarray(portrait),
        doubled[:, ::2],
        portrait[..., ::-1].copy()[..., ::-1],
    ):
        assert np.array_equal(landmarker.detect(array)[0].points, face.points)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ("a.jpg", "got a str"),
        (np.zeros((0, 5), np.uint8), r"shape \(0, 5\)"),
        (np.zeros((3, 50, 50), np.uint8), r"shape \(3, 50, 50\)"),
        (np.zeros((50, 50)), "float64"),
    ],
)
def test_invalid_array_is_rejected(landmarker, array, message):
    with pytest.raises(PupilmarkError, match=message):
        landmarker.detect(array)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not an image"), (b"text", "not an image"), (PORTRAIT.read_bytes()[:9000], "truncated")],
    ids=["empty", "text", "truncated"],
)
def test_unreadable_file_is_rejected(tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(PupilmarkError, match=rf"a\.jpg: .*{message}"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("side", "message"), [(14_200, "truncated"), (16_000, "250 megapixels"), (90_000, "250 megapixels")]
)
@pytest.mark.parametrize("is_pillow_limit_disabled", [False, True])
def test_size_limit_is_checked_before_decoding(tmp_path, side, message, recwarn, monkeypatch, is_pillow_limit_disabled):
    if is_pillow_limit_disabled:
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)

    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT" + zlib.compress(b"\0" * 99)[:-6])
    )
    with pytest.raises(PupilmarkError, match=message):
        read_image(tmp_path / "a.png")
    assert not recwarn.list
