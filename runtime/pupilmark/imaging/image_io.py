"""Read and write image files as upright 8-bit gray or RGB arrays."""

import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from pupilmark.arrays import Array, Pixels
from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.imaging.conversion import DepthScaler
from pupilmark.imaging.file_types import HEIF_SUFFIXES, OUTPUT_MARKER, UNDECODED_IMAGE_FORMATS
from pupilmark.log import log
from pupilmark.utils.atomic_write import atomic_path

MAX_PIXELS = 250_000_000
_TOO_LARGE_MESSAGE = f"more than {MAX_PIXELS // 10**6} megapixels; reduce the image first"
_NOT_AN_IMAGE_MESSAGE = "not an image; expected JPEG, PNG, TIFF or another format that Pillow decodes"
# Pillow's plugins raise all of these on damaged files.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, RuntimeError, struct.error)
_16_BIT_COLOR_FORMATS = ("PNG", "TIFF")
_DEFAULT_FRAME_DURATION_MS = 100  # the players' default for a GIF frame without a duration

# Pillow's own limit is below a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageInfo(NamedTuple):
    frame_count: int
    has_durations: bool
    is_own_output: bool


def read_image(path: Path | str) -> Pixels:
    """Decode an image file and apply its EXIF orientation.

    Args:
        path: A file in any format that Pillow decodes, or HEIF. Only the first frame is read.

    Returns:
        A uint8 array: (height, width) for grayscale, otherwise (height, width, 3) RGB. Higher bit depths are rescaled.

    Raises:
        PupilmarkError: The file is missing, damaged, not an image, or larger than 250 megapixels.
    """
    with _open_image(path) as image:
        if _has_multiple_frames(image):
            log.warning(f"{path}: has multiple frames, and only the first is read; `pupilmark run` reads them all")
        return DepthScaler().scale(_decode_frame(path, image))


def read_samples(path: Path) -> Array:
    """Decode like `read_image`, but keep the file's bit depth."""
    with _open_image(path) as image:
        return _decode_frame(path, image)


def read_frames(path: Path, indices: Iterable[int] | None = None) -> Iterator[tuple[Array, float]]:
    """Yield the samples and the duration in ms of each frame of an animation or a stack, or of `indices`."""
    with _open_image(path) as image:
        for index in count() if indices is None else indices:
            try:
                image.seek(index)
            except EOFError:
                return
            if not _is_thumbnail(image):
                samples = _decode_frame(path, image)
                yield samples, image.info.get("duration") or _DEFAULT_FRAME_DURATION_MS


def probe_image(path: Path) -> ImageInfo:
    """Read the headers at `path` without decoding pixels. Raises PupilmarkError if it is not an image."""
    with _open_image(path) as image:
        is_own_output = OUTPUT_MARKER.encode() in image.info.get("exif", b"")
        if isinstance(image, TiffImageFile):
            is_own_output = image.tag_v2.get(ExifTags.Base.Software) == OUTPUT_MARKER
        frame_count = _count_frames(image) if _has_multiple_frames(image) else 1
        return ImageInfo(frame_count, image.format != "TIFF", is_own_output)


def read_image_shape(path: Path) -> tuple[int, int]:
    """Return (height, width) after EXIF orientation, without decoding pixels."""
    with _open_image(path) as image:
        width, height = image.size
        if isinstance(image, TiffImageFile):  # its `size` is upright in some Pillow versions and stored in others
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return (width, height) if is_transposed else (height, width)


def _has_multiple_frames(image: Image.Image) -> bool:
    # The additional frames of other formats are depth maps, layers or icon sizes.
    return image.format in ("TIFF", "GIF", "PNG", "WEBP", "AVIF", "FLI") and getattr(image, "is_animated", False)


def _count_frames(image: Image.Image) -> int:
    if not isinstance(image, TiffImageFile):
        return getattr(image, "n_frames", 1)
    frame_count = 0
    try:
        for page in ImageSequence.Iterator(image):
            frame_count += not _is_thumbnail(page)
    except _DECODING_ERRORS:
        frame_count += 1  # the damaged page is reported when it is read, after the pages before it
    return max(frame_count, 1)


def _is_thumbnail(image: Image.Image) -> bool:
    return isinstance(image, TiffImageFile) and bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)


def _decode_frame(path: Path | str, image: ImageFile.ImageFile) -> Array:
    _check_size(path, image)
    if (
        len(image.getbands()) > 1
        and any(";16" in str(tile[3]) for tile in image.tile)
        and image.format in _16_BIT_COLOR_FORMATS
    ):
        # Pillow keeps only the high byte of 16-bit color, which reduces 10-bit data to four levels.
        content, flags = np.memmap(path, mode="r"), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
        _, pages = cv2.imdecodemulti(content, flags, range=(image.tell(), image.tell() + 1))
        if not pages:
            raise ValueError("its 16-bit data is damaged")
        return pages[0][..., ::-1]
    image.load()
    # Not in place, since an animation's next frame is drawn over this one.
    upright = ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image
    return np.asarray(upright if upright.mode in ("L", "RGB") or upright.mode[0] in "IF" else upright.convert("RGB"))


@contextmanager
def _open_image(path: Path | str) -> Iterator[ImageFile.ImageFile]:
    """Open `path` and read only its header. Decoding errors inside the block become PupilmarkError."""
    if Path(path).suffix.lower() in HEIF_SUFFIXES:
        import pillow_heif  # slow to load, and rarely needed

        pillow_heif.register_heif_opener()
    # Given a path, Pillow 11 memory-maps an uncompressed TIFF with its rotated size, which corrupts the rows.
    with wrap_errors(path, "cannot be read as an image", *_DECODING_ERRORS), Path(path).open("rb") as file:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                image = Image.open(file)
        except Image.DecompressionBombError:
            raise PupilmarkError(f"{path}: {_TOO_LARGE_MESSAGE}") from None
        except UnidentifiedImageError:
            raise PupilmarkError(f"{path}: {_NOT_AN_IMAGE_MESSAGE}") from None
        with image:
            if image.format in UNDECODED_IMAGE_FORMATS:
                raise PupilmarkError(f"{path}: {_NOT_AN_IMAGE_MESSAGE}")
            _check_size(path, image)
            yield image


def _check_size(path: Path | str, image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:  # a caller's program may have disabled Pillow's limit
        raise PupilmarkError(f"{path}: {_TOO_LARGE_MESSAGE}")


def write_image(path: Path, pixels: Pixels, *, mark_as_output: bool = False) -> None:
    """Write uint8 gray or RGB `pixels` atomically, in the format of `path`'s suffix.

    `mark_as_output` adds OUTPUT_MARKER, so that a run on the directory skips the file.
    """
    options: dict[str, Any] = {} if path.suffix.lower() in (".tif", ".tiff") else {"quality": 92}
    if mark_as_output:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = OUTPUT_MARKER
        options["exif"] = exif.tobytes()
    with wrap_errors(path, "cannot be written as an image", ValueError, KeyError), atomic_path(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, **options)
