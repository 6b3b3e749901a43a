"""The result of one frame, as `pupilmark.stream` yields it and every output receives it."""

from typing import Any

import cv2
import msgspec

from pupilmark.arrays import Pixels
from pupilmark.inference.settings import Settings
from pupilmark.results import Eye, Face
from pupilmark.sources.base import Frame


class FrameResult:
    """One image or video frame, and what was detected in it.

    Attributes:
        source: the source's name, without credentials.
        frame_index: the frame's index in its source, from 0. A live source counts dropped frames too.
        time_s: seconds since the source's first frame; None for a still image.
        captured_at: for a live source, the Unix time at which the decoded frame arrived; otherwise None.
        faces: the detected faces; empty for an eye close-up.
        eye: the measurements of a close-up of one eye; otherwise None.
        eyes: the measurements of a close-up of both eyes, keyed by "right" and "left"; otherwise None.
        settings: the model and settings that produced the result.
    """

    _image: Pixels | None = None

    def __init__(
        self,
        source: str,
        frame: Frame,
        faces: list[Face],
        eye: Eye | None = None,
        eyes: dict[str, Eye] | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.source, self._frame, self.settings = source, frame, settings
        self.faces, self.eye, self.eyes = faces, eye, eyes
        self.frame_index, self.time_s, self.captured_at = frame.index, frame.time_s, frame.captured_at

    @property
    def frame_size(self) -> tuple[int, int]:
        """(width, height) in pixels."""
        height, width = self._frame.pixels.shape[:2]
        return width, height

    @property
    def image(self) -> Pixels:
        """The frame as writable uint8 RGB, (height, width, 3). It is converted from YUV at the first access."""
        if self._image is None:
            pixels = self._frame.get_color_pixels()
            # A copy, since a tracker may keep a view of the frame that the caller draws on.
            self._image = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels.copy()
        return self._image

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `pupilmark run` writes for this frame, as `json.loads` would parse it."""
        from pupilmark.outputs.records import create_record  # it imports this module

        return msgspec.json.decode(msgspec.json.encode(create_record(self)))

    def draw(self) -> Pixels:
        """Return an RGB copy of the frame, annotated as by `pupilmark run --draw`."""
        from pupilmark.drawing import draw_faces  # lazy: most runs do not draw

        image = draw_faces(self._frame.get_color_pixels(), self.faces, self.eye)
        for eye in (self.eyes or {}).values():
            image = draw_faces(image, [], eye)
        return image

    def list_close_up_eyes(self) -> list[Eye]:
        """Return `eye` or the values of `eyes`; empty for a frame of faces."""
        return [self.eye] if self.eye else list(self.eyes.values()) if self.eyes else []

    def get_source_pixels(self) -> Pixels:
        """Return the frame like `image`, but (height, width) if the source is grayscale."""
        return self._frame.get_color_pixels()

    def __repr__(self) -> str:
        return f"FrameResult(source={self.source!r}, frame_index={self.frame_index}, face_count={len(self.faces)})"
