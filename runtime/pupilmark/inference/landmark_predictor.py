"""Runs the landmark network on face crops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark.imaging.pyramid import ImagePyramid
from pupilmark.inference.tasks import Task

if TYPE_CHECKING:
    from pupilmark.backends.base import Runner

DEFAULT_MIN_SCORE = 0.5


@dataclass(slots=True)
class LandmarkPrediction:
    """The output of one run of the landmark network."""

    point_list: list[complex]
    """In image pixels. For so few points, Python arithmetic costs less than NumPy's overhead per call."""
    confidence: Array
    score: float
    crop: Crop
    """The crop that `network_input` was extracted from."""
    predicted_crop: Crop
    """The face crop that `points` define, which is the input crop for the next run."""
    network_input: Pixels
    schema: LandmarkSchema

    @property
    def points(self) -> Points:
        return np.array(self.point_list, complex)

    @property
    def salience(self) -> float:
        """The sort key of faces: the face score times the crop side in pixels."""
        return self.score * abs(self.predicted_crop.side)

    @property
    def crop_error(self) -> float:
        """The distance from `crop` to `predicted_crop`, in sides of the latter."""
        return self.predicted_crop.get_distance(self.crop)


class LandmarkPredictor:
    def __init__(self, landmarks: "Runner", min_score: float = DEFAULT_MIN_SCORE) -> None:
        self.landmarks, self.min_score = landmarks, min_score

    def compute_score(self, prediction: LandmarkPrediction) -> float:
        """Return the `Face.score` for `prediction`."""
        return prediction.score

    def predict(
        self, image: Pixels | ImagePyramid, crops: Sequence[Crop], *, skip_rows: bool = False
    ) -> Task[list[LandmarkPrediction]]:
        """Run the landmark network on each crop. For `skip_rows`, see `Crop.extract`."""
        if not crops:
            return []
        input_spec, schema, predictions = self.landmarks.input_spec, self.landmarks.schema, []
        network_inputs = [
            image.extract(crop, input_spec.size)
            if isinstance(image, ImagePyramid)
            else input_spec.extract(crop, image, skip_rows=skip_rows)
            for crop in crops
        ]
        xy, confidence, score = yield self.landmarks, network_inputs
        for row, coordinates in enumerate(xy.view(np.complex64)[..., 0].tolist()):
            crop = crops[row]
            origin, step = input_spec.get_pixel_grid(crop)
            points = [point * step + origin for point in coordinates]
            predicted_crop = crop if input_spec.traits.needs_box else Crop.from_landmarks(points, schema)
            predictions.append(
                LandmarkPrediction(
                    points, confidence[row].copy(), score.item(row), crop, predicted_crop, network_inputs[row], schema
                )
            )
        return predictions
