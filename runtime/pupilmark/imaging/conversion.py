"""Convert arrays of any bit depth and channel layout to 8-bit gray or RGB."""

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.log import log

_BIT_DEPTHS = (1, 8, 10, 12, 14, 16)
"""1 is for masks, and for floats from 0 to 1."""


class DepthScaler:
    """Scales one stream's samples to 8 bits.

    Cameras store 10 or 12 bits in 16, so the depth comes from the data: the smallest that holds every frame observed
    so far, ignoring isolated pixels. It never decreases, so a dark frame stays dark.
    """

    def __init__(self) -> None:
        self._white_level = 1.0
        self._last_used_level: float | None = None

    def observe(self, samples: Array) -> None:
        """Raise the white level to cover `samples`. File readers call this on sampled frames before `scale`."""
        samples = _to_finite(samples)
        if samples.max() > self._white_level:
            filtered = cv2.medianBlur(samples, 3)
            # The filter replicates the border, where some cameras also store metadata.
            peak = float((filtered[1:-1, 1:-1] if min(samples.shape[:2]) > 2 else filtered).max())
            white_level = next((2**bits - 1 for bits in _BIT_DEPTHS if peak < 2**bits), peak)
            self._white_level = max(self._white_level, white_level)

    def scale(self, samples: Array) -> Pixels:
        """Return `samples` as uint8, with the same shape. Logs a warning if the white level has changed."""
        if samples.dtype == np.uint8:
            return samples
        samples = _to_finite(samples)
        self.observe(samples)
        if self._last_used_level not in (None, self._white_level):
            log.warning(
                f"a frame exceeds the bit depth of the earlier ones, so the white level is now {self._white_level:g} "
                f"instead of {self._last_used_level:g}"
            )
        self._last_used_level = self._white_level
        return cv2.convertScaleAbs(samples, alpha=255 / self._white_level)


def to_pixels(image: Array, scaler: DepthScaler | None = None) -> Pixels:
    """Validate a caller's `image`, and return it as uint8 (height, width) or (height, width, 3).

    Alpha is dropped. uint16 data is rescaled; pass one `scaler` for all frames of a stream.

    Raises:
        PupilmarkError: `image` is not a non-empty uint8 or uint16 array with 1, 3 or 4 channels.
    """
    if not isinstance(image, np.ndarray):
        raise PupilmarkError(f"got a {type(image).__name__}; expected a NumPy array, such as read_image(path) gives")
    if image.ndim == 3 and image.shape[2] in (1, 4):
        image = image[..., 0] if image.shape[2] == 1 else image[..., :3]
    if image.size == 0 or not (image.ndim == 2 or image.shape[2:] == (3,)):
        raise PupilmarkError(
            f"got an array of shape {image.shape}; expected (height, width) or (height, width, 3 or 4)"
        )
    if image.dtype == np.uint8:
        return image
    if image.dtype == np.uint16:
        return (scaler or DepthScaler()).scale(image)
    raise PupilmarkError(
        f"got an array of {image.dtype}; expected uint8 or uint16, so scale it to 0-255 and convert it"
    )


def to_gray(pixels: Pixels) -> Pixels:
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def _to_finite(samples: Array) -> Array:
    """Return `samples` as uint16 or finite non-negative float32, the types that `cv2.medianBlur` accepts."""
    if samples.dtype == np.uint16:
        return samples
    return np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0).clip(min=0)
