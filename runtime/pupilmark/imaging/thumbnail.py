"""Subsample video frames, since reading every pixel of a large frame costs as much as several inferences."""

import math
from typing import NamedTuple

import cv2

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.conversion import to_gray

_LONG_SIDE_PX = 320
_SAMPLES_PER_OUTPUT_PIXEL = 2  # along each axis


class Thumbnail(NamedTuple):
    """Every `stride`-th pixel of a frame, in gray."""

    pixels: Pixels
    stride: int

    @classmethod
    def from_frame(cls, frame: Pixels) -> "Thumbnail":
        stride = math.ceil(max(frame.shape[:2]) / _LONG_SIDE_PX)
        return cls(to_gray(_subsample(frame, stride)), stride)

    def scale_crop(self, crop: Crop) -> Crop:
        """Map `crop` from frame coordinates to thumbnail coordinates."""
        return Crop(crop.center / self.stride, crop.side / self.stride)


def extract_subsampled(frame: Pixels, thumbnail: Thumbnail, crop: Crop, size: int) -> Pixels:
    """Approximate `crop.extract(frame, size)`, at a cost that is independent of the crop's size."""
    stride = round(abs(crop.side) / (size * _SAMPLES_PER_OUTPUT_PIXEL))
    if stride >= thumbnail.stride:
        return thumbnail.scale_crop(crop).extract(thumbnail.pixels, size)
    if stride <= 1:
        return crop.extract(frame, size)
    rows, columns = compute_crop_slices(crop, frame.shape)
    subsampled_crop = Crop((crop.center - complex(columns.start, rows.start)) / stride, crop.side / stride)
    return subsampled_crop.extract(_subsample(frame[rows, columns], stride), size)


def compute_crop_slices(crop: Crop, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the row and column slices of `crop`, ignoring rotation, clipped to `shape` and never empty."""

    def compute_slice(center: float, length: int) -> slice:
        start = min(max(round(center - abs(crop.side) / 2), 0), length - 1)
        return slice(start, max(min(round(center + abs(crop.side) / 2) + 1, length), start + 1))

    return compute_slice(crop.center.imag, shape[0]), compute_slice(crop.center.real, shape[1])


def _subsample(image: Pixels, stride: int) -> Pixels:
    """Return a copy of `image[::stride, ::stride]` over whole blocks, several times faster than NumPy."""
    height, width = (max(length // stride, 1) for length in image.shape[:2])
    return cv2.resize(image[: height * stride, : width * stride], (width, height), interpolation=cv2.INTER_NEAREST)
