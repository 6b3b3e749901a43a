"""Network input preprocessing, shared by training, calibration, evaluation and inference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.network_kinds import KIND_TRAITS, KindTraits, NetworkKind

_OVERSAMPLING = 3
# The blur averages about a hundred samples, so they may skip source pixels.
_MAX_STEP_BEFORE_BLUR = 5


@dataclass(frozen=True, slots=True)
class InputSpec:
    """A network's input: a (height, width) rectangle centered in a crop, whose longer side spans the crop."""

    kind: NetworkKind
    height: int
    width: int
    traits: KindTraits = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "traits", KIND_TRAITS[self.kind])

    @property
    def size(self) -> int:
        return max(self.height, self.width)

    @property
    def channels(self) -> int:
        return self.traits.channel_count

    def get_batch_shape(self, batch_size: int) -> tuple[int, int, int, int]:
        return batch_size, self.channels, self.height, self.width

    def get_full_image_crop(self, shape: tuple[int, ...]) -> Crop:
        """Return the crop whose input rectangle contains an entire image of `shape` (height, width, ...)."""
        return Crop(
            complex(shape[1] - 1, shape[0] - 1) / 2, self.size * max(shape[0] / self.height, shape[1] / self.width)
        )

    def extract(self, crop: Crop, image: Pixels, *, skip_rows: bool = False) -> Pixels:
        """Return the network input for `crop`. `skip_rows` applies only to square gray inputs; see `Crop.extract`."""
        traits = self.traits
        if traits.blurs_input:
            return _blur_and_downsample(crop, image, self.size)
        if traits.source_channel is not None:
            return crop.extract(image, self.size, channel=traits.source_channel)
        if self.height == self.width:
            return crop.extract(image, self.width, skip_rows=skip_rows)
        top, left = (self.size - self.height) // 2, (self.size - self.width) // 2
        return crop.extract(image, self.size)[top : top + self.height, left : left + self.width]

    def to_image(self, crop: Crop, points: Points) -> Points:
        origin, step = self.get_pixel_grid(crop)
        return points * step + origin

    def from_image(self, crop: Crop, points: Points) -> Points:
        return crop.from_image(points, self.size) - self._top_left_offset

    def get_pixel_grid(self, crop: Crop) -> tuple[complex, complex]:
        """Return the image position of the input's pixel (0, 0), and the step to pixel (1, 0)."""
        if self.height == self.width:
            return crop.get_pixel_grid(self.width)
        origin, step = crop.get_pixel_grid(self.size)
        return origin + self._top_left_offset * step, step

    @property
    def _top_left_offset(self) -> complex:
        return complex((self.size - self.width) // 2, (self.size - self.height) // 2)


def to_channels_first(network_input: Pixels) -> Array:
    """Return `network_input` in the graphs' (channels, height, width) layout."""
    return network_input[None] if network_input.ndim == 2 else network_input.transpose(2, 0, 1)


def stack_batch(network_inputs: Sequence[Pixels]) -> Array:
    """Stack `network_inputs` in the graphs' (rows, channels, height, width) layout."""
    if len(network_inputs) == 1 and network_inputs[0].ndim == 2:
        return network_inputs[0][None, None]
    batch = np.array(network_inputs)
    return batch[:, None] if batch.ndim == 3 else batch.transpose(0, 3, 1, 2)


def _blur_and_downsample(crop: Crop, image: Pixels, size: int) -> Pixels:
    """Extract `crop` as RGB with a Gaussian blur whose sigma is one output pixel, as the `lowres` network expects.

    The source is assumed to have a blur of one source pixel, so an image that is already `size` wide is unchanged.
    """
    downscale_factor = abs(crop.side) / size
    if downscale_factor <= 1:
        network_input = crop.extract(image, size, keep_color=True)
    else:
        samples = crop.extract(image, size * _OVERSAMPLING, keep_color=True, max_step=_MAX_STEP_BEFORE_BLUR)
        rows, columns = _build_blur_matrices(size, downscale_factor, 3 if image.ndim == 3 else 1)
        blurred = rows.dot(samples.reshape(len(samples), -1).astype(np.float32)).dot(columns)
        network_input = cv2.convertScaleAbs(blurred).reshape(size, size, *image.shape[2:])
    return network_input if network_input.ndim == 3 else cv2.cvtColor(network_input, cv2.COLOR_GRAY2RGB)


@lru_cache(maxsize=16)
def _build_blur_matrices(size: int, downscale_factor: float, channel_count: int) -> tuple[Array, Array]:
    """Return the left and right factors that blur and decimate (height, width * channels) oversampled pixels."""
    sigma = _OVERSAMPLING * math.sqrt(1 - downscale_factor**-2) + 1e-3
    kernel_size = round(6 * sigma + 1) | 1
    identity = np.eye(size * _OVERSAMPLING, dtype=np.float32)
    rows = cv2.GaussianBlur(identity, (1, kernel_size), sigma)[1::_OVERSAMPLING].copy()
    return rows, np.kron(rows.T, np.eye(channel_count, dtype=np.float32))
