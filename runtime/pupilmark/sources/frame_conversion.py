"""Convert decoded video frames to their display orientation, aspect ratio and 8-bit depth."""

from functools import cache
from typing import Any

import av
import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.imaging.conversion import DepthScaler, to_gray
from pupilmark.sources.base import Frame

_LUMA_PLANE_FORMATS = {"yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "nv12", "gray"}
_MAX_PIXEL_ASPECT = 16


class FrameConverter:
    """Applies one stream's display matrix, pixel aspect ratio and bit depth. Without `stream`, pixels are square."""

    def __init__(self, stream: av.VideoStream | None = None) -> None:
        self.depth_scaler = DepthScaler()
        self._codec = stream.codec_context if stream else None
        self._initial_codec_aspect = self._get_codec_aspect()
        self._container_aspect = float(stream.sample_aspect_ratio or 1) if stream else 1.0
        self._orientation: tuple[bool, bool, bool] | None = None

    def read_orientation(self, decoded_frame: av.VideoFrame) -> None:
        """Read the display matrix of a frame that FFmpeg decoded. By default `convert` reads its first frame's."""
        side_data: Any = decoded_frame.side_data.get("DISPLAYMATRIX")
        # The stored pixel (x, y) maps to (a x + c y, b x + d y). Angles are rounded to multiples of 90 degrees.
        a, b, _, c, d = (1, 0, 0, 0, 1) if side_data is None else np.frombuffer(side_data, np.int32)[:5].tolist()
        is_transposed = abs(b) + abs(c) > abs(a) + abs(d)
        self._orientation = (True, c < 0, b < 0) if is_transposed else (False, a < 0, d < 0)

    def convert(self, decoded_frame: av.VideoFrame, time_s: float | None) -> Frame:
        """Return the Frame for display. Raises ValueError if the pixel aspect ratio is out of range."""
        if self._orientation is None:
            self.read_orientation(decoded_frame)
        width = self._get_display_width(decoded_frame)
        if decoded_frame.format.name in _LUMA_PLANE_FORMATS:
            plane: Any = decoded_frame.planes[0]
            luma: Pixels = np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
        elif has_unknown_depth(decoded_frame.format):
            pixels = self._apply_display_transform(self.depth_scaler.scale(get_16_bit_samples(decoded_frame)), width)
            return Frame(to_gray(pixels), pixels.view, time_s=time_s)
        else:
            luma = decoded_frame.to_ndarray(format="gray")
        get_rgb = cache(lambda: self._apply_display_transform(decoded_frame.to_ndarray(format="rgb24"), width))
        return Frame(self._apply_display_transform(luma, width), get_rgb, time_s=time_s)

    def _get_codec_aspect(self) -> float:
        return float(self._codec.sample_aspect_ratio or 1) if self._codec else 1.0

    def _get_display_width(self, decoded_frame: av.VideoFrame) -> int:
        # The container's ratio overrides the codec's, until the codec's changes in mid-stream.
        codec_aspect = self._get_codec_aspect()
        aspect = self._container_aspect if codec_aspect == self._initial_codec_aspect else codec_aspect
        if not 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT:
            raise ValueError(
                f"its pixel aspect ratio is {aspect:g}, expected 1/{_MAX_PIXEL_ASPECT} to {_MAX_PIXEL_ASPECT}"
            )
        return max(round(decoded_frame.width * aspect), 1)

    def _apply_display_transform(self, pixels: Pixels, width: int) -> Pixels:
        assert self._orientation
        is_transposed, flips_x, flips_y = self._orientation
        if width != pixels.shape[1]:
            interpolation = cv2.INTER_CUBIC if width > pixels.shape[1] else cv2.INTER_AREA
            pixels = cv2.resize(pixels, (width, pixels.shape[0]), interpolation=interpolation)
        if is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if flips_y else 1, :: -1 if flips_x else 1]


def has_unknown_depth(pixel_format: av.VideoFormat) -> bool:
    """Return whether `pixel_format` may hold fewer significant bits than its 16.

    Cameras store 10 or 12 bits in 16-bit gray, RGB and Bayer formats, with no tag. YUV always uses its full depth.
    """
    return pixel_format.name.startswith(
        ("gray16", "ya16", "rgb48", "bgr48", "rgba64", "bgra64", "gbrp16", "gbrap16")
    ) or (pixel_format.is_bayer and "16" in pixel_format.name)


def get_16_bit_samples(decoded_frame: av.VideoFrame) -> Array:
    return decoded_frame.to_ndarray(format="rgb48le" if len(decoded_frame.format.components) > 2 else "gray16le")
