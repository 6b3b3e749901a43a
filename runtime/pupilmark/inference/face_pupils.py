"""Measures both pupils of each face, and keeps each tracked face's history."""

import math
from collections.abc import Sequence

from pupilmark.arrays import Pixels
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.schema import SIDES
from pupilmark.inference.eye_channel import RED_CHANNEL, select_channel
from pupilmark.inference.eye_measurer import EyeMeasurer, create_too_small_result, get_network_state
from pupilmark.inference.eye_prediction import MIN_IRIS_PX, EyePrediction
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.inference.pupil_estimator import (
    PupilEstimator,
    get_expected_iris_diameter,
    get_face_eye_crops,
    needs_recentering,
    refine_pupil_edges,
)
from pupilmark.inference.settings import Settings
from pupilmark.inference.tasks import Task, gather_tasks
from pupilmark.results import Eye

_CHANNEL_INTERVAL_S = 1.0
# Longer than a lost face keeps its id.
_HISTORY_TIMEOUT_S = 5.0


class FacePupils:
    """The eyes of the faces in one video or one still image."""

    def __init__(self, estimator: PupilEstimator, settings: Settings) -> None:
        self._estimator, self._settings = estimator, settings
        self._histories: dict[int, _FaceHistory] = {}

    def measure(
        self, image: Pixels, face_id: int, face_prediction: LandmarkPrediction, states: Sequence[Eye], time_s: float
    ) -> Task[tuple[list[Eye], list[EyePrediction]]]:
        """Return each eye's measurements and prediction, in the order of `SIDES`.

        `states` has each eye's `open` and `openness`. If it is empty, as for a schema with no eyelids, the eye network
        decides them.
        """
        history = self._get_history(face_id, time_s)
        crops, iris_px = get_face_eye_crops(face_prediction), get_expected_iris_diameter(face_prediction)
        if time_s - history.channel_time_s >= _CHANNEL_INTERVAL_S:
            history.channels = [select_channel(image, *pair) for pair in zip(crops, history.channels, strict=True)]
            history.channel_time_s = time_s
        predictions = yield from self._estimator.predict(image, crops, history.channels)
        states = states or [get_network_state(prediction) for prediction in predictions]

        indices = [
            index
            for index, state in enumerate(states)
            if state["open"] and predictions[index].iris.major >= MIN_IRIS_PX
        ]
        if off_center := [index for index in indices if needs_recentering(predictions[index])]:
            tasks = [self._estimator.recenter_in_face(image, predictions[index]) for index in off_center]
            for index, prediction in zip(off_center, (yield from gather_tasks(tasks)), strict=True):
                predictions[index] = prediction
        if indices:
            refine_pupil_edges(image, [predictions[index] for index in indices])

        eyes = []
        for measurer, prediction, state in zip(history.measurers, predictions, states, strict=True):
            if iris_px < MIN_IRIS_PX and state["open"] is not False and not prediction.edge:
                iris = prediction.iris if prediction.is_open else Ellipse(prediction.crop.center, iris_px)
                eyes.append(create_too_small_result(state, iris))
            else:
                eyes.append(measurer.measure(image, prediction, state, time_s, iris_px))
        return eyes, predictions

    def _get_history(self, face_id: int, time_s: float) -> "_FaceHistory":
        if face_id not in self._histories:
            self._histories = {
                other_id: history
                for other_id, history in self._histories.items()
                if time_s - history.channel_time_s < _HISTORY_TIMEOUT_S
            }
            self._histories[face_id] = _FaceHistory(self._settings)
        return self._histories[face_id]


class _FaceHistory:
    def __init__(self, settings: Settings) -> None:
        self.measurers = [EyeMeasurer(settings) for _ in SIDES]
        self.channels, self.channel_time_s = [RED_CHANNEL for _ in SIDES], -math.inf
