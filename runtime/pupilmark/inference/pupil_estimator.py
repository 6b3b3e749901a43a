"""Runs the eye network on full-resolution crops until one is centered on the iris."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.eye_proportions import EYE_CROP_SIDE_IN_IRISES, IRIS_IN_PUPIL_DISTANCES
from pupilmark.inference.eye_channel import RED_CHANNEL, select_channel
from pupilmark.inference.eye_prediction import MIN_IRIS_PX, EyePrediction
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.inference.pupil_edge import fit_pupil_edges
from pupilmark.inference.tasks import Task

if TYPE_CHECKING:
    from pupilmark.backends.base import Runner

# At or above this iris diameter, the eye network locates the pupil center more accurately than the landmark network.
_MIN_IRIS_FOR_CENTER_PX = 7
_MAX_CENTER_CORRECTION_SIDES = 0.25
# On validation faces, the labeled pupil is this far below the network's center, in face crop sides.
_CENTER_OFFSET_SIDES = 0.0015j
_CLOSE_UP_CROP_TOLERANCE = 0.04  # in crop sides
_MAX_REFINEMENT_DISTANCE = 0.7  # in crop sides
_MAX_NETWORK_RUNS = 5
# A blurred edge has no exact position, so the diameter then also has the network's, which follows people's labels.
_MAX_SHARP_DIFFUSENESS, _NETWORK_WEIGHT_SLOPE, _MAX_NETWORK_WEIGHT = 0.15, 3.3, 0.5
_MIN_OPEN_PROBABILITY_TO_REFINE = 0.1
# Enough to report an eye as closed, and too little for a search to accept one.
_UNKNOWN_VISIBILITY = 0.75


class PupilEstimator:
    """The eye network's inference tasks. It holds no state."""

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner

    def predict(self, image: Pixels, crops: Sequence[Crop], channels: Sequence[int]) -> Task[list[EyePrediction]]:
        """Run the network once on each crop, in its channel of `image`."""
        size = self._runner.input_spec.size
        network_inputs = [
            crop.extract(image, size, channel=channel) for crop, channel in zip(crops, channels, strict=True)
        ]
        outputs = yield self._runner, network_inputs
        predictions = []
        for crop, channel, network_input, (pupil, iris), openness, probabilities in zip(
            crops, channels, network_inputs, *[output.tolist() for output in outputs], strict=True
        ):
            if len(probabilities) == 3:  # an eye graph of version 0.1.0 has no roll, visibility or iris confidence
                openness, probabilities = [*openness, 0.0, 0.0], [*probabilities, _UNKNOWN_VISIBILITY, probabilities[2]]
            open_probability, unoccluded_probability, confidence, visible_probability, iris_confidence = probabilities
            origin, step = crop.get_pixel_grid(size)
            predictions.append(
                EyePrediction(
                    _decode_ellipse(pupil, origin, step),
                    _decode_ellipse(iris, origin, step),
                    max(openness[0], 0.0),
                    complex(openness[1], openness[2]),
                    open_probability,
                    unoccluded_probability,
                    confidence,
                    visible_probability,
                    iris_confidence,
                    crop,
                    channel,
                    network_input,
                )
            )
        return predictions

    def predict_in_face(
        self, image: Pixels, face_prediction: LandmarkPrediction, channels: Sequence[int] = (RED_CHANNEL, RED_CHANNEL)
    ) -> Task[list[EyePrediction]]:
        """Run the network once on each eye, in the order of `SIDES`."""
        return self.predict(image, get_face_eye_crops(face_prediction), channels)

    def recenter_in_face(self, image: Pixels, initial: EyePrediction) -> Task[EyePrediction]:
        """Rerun the network until the crop is centered on the iris."""
        prediction = initial
        for _ in range(_MAX_NETWORK_RUNS - 1):
            if not needs_recentering(prediction):
                break
            (prediction,) = yield from self.predict(image, [prediction.predicted_crop], [prediction.channel])
        # A crop that moved farther has converged on an eyebrow or an eyeglass frame.
        return prediction if prediction.crop.get_distance(initial.crop) < _MAX_REFINEMENT_DISTANCE else initial

    def converge_from_crop(
        self, image: Pixels, crop: Crop, channel: int = RED_CHANNEL, *, is_tracked: bool = False
    ) -> Task[EyePrediction]:
        """Rerun the network from `crop` until the crop is upright and centered on an iris; then fit the pupil.

        `is_tracked` means that the eye was just measured in `crop`. It is then kept while the lids hide the pupil.
        """
        for _ in range(_MAX_NETWORK_RUNS):
            channel = select_channel(image, crop, channel)
            (prediction,) = yield from self.predict(image, [crop], [channel])
            if prediction.open_probability < _MIN_OPEN_PROBABILITY_TO_REFINE:
                return prediction
            if is_tracked and prediction.unoccluded_probability < 0.5:
                break
            crop = prediction.upright_crop
            if crop.get_distance(prediction.crop) < _CLOSE_UP_CROP_TOLERANCE:
                break
        if prediction.iris.major >= MIN_IRIS_PX:
            refine_pupil_edges(image, [prediction])
        return prediction


def get_expected_iris_diameter(face_prediction: LandmarkPrediction) -> float:
    """Return the iris diameter in pixels of a typical face of this size."""
    return abs(face_prediction.predicted_crop.side) * IRIS_IN_PUPIL_DISTANCES / face_prediction.schema.crop_side


def get_face_eye_crops(face_prediction: LandmarkPrediction) -> list[Crop]:
    """Return the network's crop for each eye of a face, in the order of `SIDES`."""
    schema = face_prediction.schema
    side = face_prediction.predicted_crop.side * (EYE_CROP_SIDE_IN_IRISES * IRIS_IN_PUPIL_DISTANCES / schema.crop_side)
    return [Crop(face_prediction.point_list[index], side) for index in schema.pupil_indices]


def needs_recentering(prediction: EyePrediction) -> bool:
    """Return whether the crop of a face's eye is too far from the iris for a pupil size."""
    return prediction.open_probability >= _MIN_OPEN_PROBABILITY_TO_REFINE and not prediction.is_centered


def refine_pupil_edges(image: Pixels, predictions: Sequence[EyePrediction]) -> None:
    """Fit each prediction's pupil to its edge in `image`, and set its `pupil` and `edge`."""
    fits = fit_pupil_edges(
        image,
        [prediction.channel for prediction in predictions],
        [prediction.pupil for prediction in predictions],
        [prediction.iris.major for prediction in predictions],
    )
    for prediction, fit in zip(predictions, fits, strict=True):
        weight = min(max((fit.diffuseness - _MAX_SHARP_DIFFUSENESS) * _NETWORK_WEIGHT_SLOPE, 0), _MAX_NETWORK_WEIGHT)
        major = fit.ellipse.major + weight * (prediction.pupil.major - fit.ellipse.major)
        prediction.pupil, prediction.edge = Ellipse(fit.ellipse.center, major, fit.ellipse.flattening), fit


def refine_pupil_centers(
    points: list[complex], face_prediction: LandmarkPrediction, predictions: list[EyePrediction]
) -> list[complex]:
    """Return a copy of `points` with each pupil replaced by the eye network's center, where that is reliable."""
    points = points.copy()
    for index, prediction in zip(face_prediction.schema.pupil_indices, predictions, strict=True):
        is_near = abs(prediction.pupil.center - face_prediction.point_list[index]) < _MAX_CENTER_CORRECTION_SIDES * abs(
            prediction.crop.side
        )
        if is_near and prediction.unoccluded_probability > 0.5 and prediction.iris.major >= _MIN_IRIS_FOR_CENTER_PX:
            offset = 0 if prediction.edge else _CENTER_OFFSET_SIDES * face_prediction.predicted_crop.side
            points[index] = prediction.pupil.center + offset
    return points


def _decode_ellipse(values: list[float], origin: complex, step: complex) -> Ellipse:
    """Convert the network's five ellipse parameters to an ellipse in image pixels."""
    x, y, log_major, flattening_x, flattening_y = values
    major = math.exp(min(max(log_major, 0), 6)) * abs(step)
    return Ellipse(complex(x, y) * step + origin, major, complex(flattening_x, flattening_y) * step / step.conjugate())
