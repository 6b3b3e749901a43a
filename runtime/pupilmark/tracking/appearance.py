"""Appearance matching, which distinguishes the people in one video for a few seconds. This is not face recognition."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.thumbnail import Thumbnail, compute_crop_slices
from pupilmark.inference.face_detector import overlaps_crop
from pupilmark.inference.landmark_predictor import LandmarkPrediction

_DESCRIPTOR_SIZE, _DESCRIPTOR_SIGMA = 32, 2
# A fraction of the mean local variance. It prevents amplifying the noise in textureless skin.
_VARIANCE_FLOOR = 0.2

_MIN_PATCH_PX = 9
_MAX_PATCH_MOVE_SIDES = 0.6
_MIN_PATCH_CORRELATION, _PATCH_CORRELATION_MARGIN = 0.7, 0.05


class Appearance:
    """A face's aligned texture, normalized for local brightness and contrast. It is computed at first use."""

    __slots__ = ("_descriptor", "prediction")

    def __init__(self, prediction: LandmarkPrediction) -> None:
        self.prediction = prediction
        self._descriptor: Array | None = None

    def compute_similarity(self, others: Iterable["Appearance"]) -> float:
        """Return the highest correlation with any of `others`, from -1 to 1."""
        return max(float(self._get_descriptor().dot(other._get_descriptor())) for other in others)

    def _get_descriptor(self) -> Array:
        if self._descriptor is None:
            prediction = self.prediction
            origin, step = prediction.crop.get_pixel_grid(len(prediction.network_input))
            aligned = Crop((prediction.predicted_crop.center - origin) / step, prediction.predicted_crop.side / step)
            detail = aligned.extract(prediction.network_input, _DESCRIPTOR_SIZE).astype(np.float32)
            detail -= cv2.GaussianBlur(detail, (0, 0), _DESCRIPTOR_SIGMA)
            variance = cv2.GaussianBlur(detail * detail, (0, 0), _DESCRIPTOR_SIGMA)
            detail /= np.sqrt(variance + (_VARIANCE_FLOOR * variance.mean() + 1e-6))
            self._descriptor = cv2.normalize(detail, detail).ravel()
        return self._descriptor


class SceneSnapshot(NamedTuple):
    """A thumbnail of an earlier frame, which records the faces that were visible while no search was running."""

    thumbnail: Thumbnail
    frame_size: tuple[int, ...]
    tracked: list[Crop]
    time_s: float

    def shows_untracked_face(self, frame: Pixels, crop: Crop) -> bool:
        """Return whether the face at `crop` of a later `frame` is nearby in this snapshot, and not in `tracked`."""
        if frame.shape[:2] != self.frame_size:
            return False
        current_thumbnail = Thumbnail.from_frame(frame)
        side = max(abs(crop.side) / current_thumbnail.stride, _MIN_PATCH_PX)
        patch = _blur_region(current_thumbnail.pixels, Crop(crop.center / current_thumbnail.stride, side))

        def match_near(center: complex) -> tuple[float, Crop]:
            region = Crop(center / current_thumbnail.stride, side * (1 + 2 * _MAX_PATCH_MOVE_SIDES))
            pixels = _blur_region(self.thumbnail.pixels, region)
            if pixels.shape[0] < patch.shape[0] or pixels.shape[1] < patch.shape[1]:
                return -1.0, crop
            _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(pixels, patch, cv2.TM_CCOEFF_NORMED))
            rows, columns = compute_crop_slices(region, current_thumbnail.pixels.shape)
            match_center = complex(
                columns.start + x + (patch.shape[1] - 1) / 2, rows.start + y + (patch.shape[0] - 1) / 2
            )
            return correlation, Crop(match_center * current_thumbnail.stride, crop.side)

        correlation, earlier_crop = match_near(crop.center)
        if correlation < _MIN_PATCH_CORRELATION or any(
            overlaps_crop(earlier_crop, tracked_crop) for tracked_crop in self.tracked
        ):
            return False
        # A tracked face may have moved to where a similar one was.
        return all(
            match_near(tracked_crop.center)[0] < correlation + _PATCH_CORRELATION_MARGIN
            for tracked_crop in self.tracked
        )


def _blur_region(pixels: Pixels, crop: Crop) -> Pixels:
    return cv2.GaussianBlur(pixels[compute_crop_slices(crop, pixels.shape)], (3, 3), 0)
