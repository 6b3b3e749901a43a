"""Predicts the labels of images and videos with a compiled model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
from tqdm import tqdm

from pupilmark.arrays import Pixels, Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.log import log
from pupilmark.sources.base import Frame, Source
from pupilmark_dataset.labels import MISSING_POINT, FaceAnnotation
from pupilmark_dataset.model_labeling import Labeler, complete_labels

_MIN_CONFIDENCE = 0.5
_TIMESTAMP_TOLERANCE_S = 1e-6


class SourceLabeler:
    """Labels one video frame every `interval_s` seconds. A source that cannot be read is logged and counted."""

    def __init__(self, landmarker: Landmarker, interval_s: float) -> None:
        network = landmarker.networks.landmarks
        self._landmarker, self._interval_s = landmarker, interval_s
        self._labeler = Labeler(lambda pixels: network.run_batched(pixels)[0], network.input_spec.size, network.schema)
        self.failed_source_count = 0

    def complete_faces(self, faces: Sequence[FaceAnnotation]) -> list[FaceAnnotation]:
        """Return `faces` with all landmarks, except those whose labels the model contradicts."""
        results: list[FaceAnnotation | None] = []
        for path, group in groupby(tqdm(faces, "completing labels", leave=False, disable=None), lambda f: f.image):
            with self._record_failure():
                image_faces, pixels = list(group), read_image(path)
                predictions = self._labeler.predict_points([(pixels, face.crop) for face in image_faces])
                results += map(complete_labels, image_faces, predictions)
        completed = list(filter(None, results))
        if skipped_count := len(results) - len(completed):
            log.warning(f"skipped {skipped_count} of {len(results)} faces whose labels the model contradicts")
        return completed

    def label_sources(self, sources: Sequence[Source]) -> Iterator[tuple[Source, Frame, list[Points]]]:
        """Yield each sampled frame that has faces, with their landmarks in image pixels, NaN where uncertain."""
        for source in tqdm(sources, "labeling", leave=False, disable=None):
            for frame in self._sample_frames(source):
                if faces := self._label_image(frame.pixels):
                    yield source, frame, faces

    def _sample_frames(self, source: Source) -> Iterator[Frame]:
        previous_time_s = -math.inf
        with self._record_failure():
            for frame in source.read_frames():
                if frame.time_s is not None:
                    # The difference is negative where timestamps restart, as in concatenated recordings.
                    if 0 <= frame.time_s - previous_time_s < self._interval_s - _TIMESTAMP_TOLERANCE_S:
                        continue
                    previous_time_s = frame.time_s
                yield frame

    def _label_image(self, pixels: Pixels) -> list[Points]:
        faces = [face for face in self._landmarker.detect(pixels) if np.median(face.confidence) >= _MIN_CONFIDENCE]
        predictions = self._labeler.predict_points(
            (pixels, Crop.from_landmarks(xy_to_points(face.points), face.schema)) for face in faces
        )
        return [
            np.where(face.confidence >= _MIN_CONFIDENCE, points, MISSING_POINT)
            for face, points in zip(faces, predictions, strict=True)
        ]

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        try:
            yield
        except PupilmarkError as error:
            log.error(f"Error: {error}")
            self.failed_source_count += 1
