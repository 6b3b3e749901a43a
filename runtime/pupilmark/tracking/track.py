"""The state of one tracked face."""

from collections import deque
from operator import sub

import numpy as np

from pupilmark.geometry.crop import Crop
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.tracking.appearance import Appearance, SceneSnapshot
from pupilmark.tracking.smoothing import smooth_points

UNREPORTED_ID = -1
"""The id of a track that has not been in a result yet."""

MIN_SIMILARITY = 0.75
"""The similarity that reidentifies a lost face. Under 1% of pairs of people in one studio's portraits reach it."""
# The similarity that continues a track, by frame interval. A longer interval allows a larger change of head pose.
_INTERVALS_S, _MIN_SIMILARITIES = (1 / 30, 0.08, 0.2), (0.65, 0.45, 0.3)
_JUMP_SIMILARITY_MARGIN = 0.1
# A face whose mean confidence is below this fraction of a track's best is treated as partly occluded.
_OCCLUDED_CONFIDENCE_RATIO = 0.85
# In crop sides. Below the first two limits, a track continues with no appearance check, so that occlusion and lighting
# changes do not end it.
_MAX_UNCHECKED_DEFORMATION, _MAX_UNCHECKED_DEVIATION, _MIN_JUMP = 0.006, 0.04, 0.15
_HISTORY_LENGTH = 8
TENTATIVE_DURATION_S = 0.2

# In crop sides. The previous crop is reused within this; otherwise landmark jitter moves the crop and adds jitter.
_CROP_DEADBAND = 0.02
# In crop sides per frame. Slower motion is extrapolated; a larger displacement is more likely a discontinuity.
_MAX_EXTRAPOLATED_DISPLACEMENT = 0.12


class Track:
    __slots__ = (
        "appearance",
        "displacement",
        "history",
        "id",
        "points",
        "prediction",
        "scene",
        "start_s",
        "tentative_until_s",
        "time_s",
    )

    def __init__(self, prediction: LandmarkPrediction, time_s: float, track_id: int = UNREPORTED_ID) -> None:
        self.id, self.prediction, self.appearance = track_id, prediction, Appearance(prediction)
        self.points = prediction.point_list
        """The prediction's points, after smoothing if it is enabled."""
        self.start_s = self.time_s = time_s
        """The first and last timestamps at which the face is known to have been visible."""
        self.displacement = 0j
        """The motion of the crop center since the previous frame, in pixels."""
        self.history = deque([self.appearance], _HISTORY_LENGTH)
        """Earlier appearances. The last frames before a track is lost often show the occluder instead of the face."""
        self.tentative_until_s = time_s + TENTATIVE_DURATION_S
        """Until this timestamp, an unreported face that may match a lost track gets no new id."""
        self.scene: SceneSnapshot | None = None

    def predict_crop(self) -> Crop:
        previous, next_crop = self.prediction.crop, self.prediction.predicted_crop
        if abs(self.displacement) < _MAX_EXTRAPOLATED_DISPLACEMENT * abs(next_crop.side):
            next_crop = Crop(next_crop.center + self.displacement, next_crop.side)
        return previous if next_crop.get_distance(previous) < _CROP_DEADBAND else next_crop

    def compute_deviation(self, prediction: LandmarkPrediction) -> float:
        """Return the distance of the next frame's `prediction` from the constant-velocity estimate, in crop sides."""
        previous = self.prediction.predicted_crop
        return abs(prediction.predicted_crop.center - previous.center - self.displacement) / abs(previous.side)

    def compute_similarity(self, appearance: Appearance) -> float:
        return appearance.compute_similarity([self.appearance, *self.history])

    def is_occluded(self, prediction: LandmarkPrediction) -> bool:
        """Return whether the mean confidence of `prediction` is clearly below the highest in `history`."""
        max_confidence = max(appearance.prediction.confidence.mean() for appearance in self.history)
        return bool(prediction.confidence.mean() < _OCCLUDED_CONFIDENCE_RATIO * max_confidence)

    def is_same_person(self, prediction: LandmarkPrediction, time_s: float) -> bool:
        """Return whether `prediction` continues this track. Appearance is compared only after an abrupt change."""
        deviation = self.compute_deviation(prediction)
        if deviation < _MAX_UNCHECKED_DEVIATION:
            previous, displacement = (
                self.prediction,
                prediction.predicted_crop.center - self.prediction.predicted_crop.center,
            )
            residuals = sorted(
                [abs(change - displacement) for change in map(sub, prediction.point_list, previous.point_list)]
            )
            if residuals[len(residuals) // 2] < _MAX_UNCHECKED_DEFORMATION * abs(previous.predicted_crop.side):
                return True
        threshold = float(np.interp(time_s - self.time_s, _INTERVALS_S, _MIN_SIMILARITIES))
        if deviation > _MIN_JUMP:
            threshold += _JUMP_SIMILARITY_MARGIN
        appearance = Appearance(prediction)
        return any(
            appearance.compute_similarity([earlier]) >= threshold for earlier in (self.appearance, *self.history)
        )

    def update(self, prediction: LandmarkPrediction, time_s: float, smooth: bool) -> None:
        elapsed_s, side = time_s - self.time_s, abs(prediction.predicted_crop.side)
        self.points = (
            smooth_points(self.points, prediction.point_list, elapsed_s, side, prediction.schema)
            if smooth and elapsed_s
            else prediction.point_list
        )
        self.displacement = prediction.predicted_crop.center - self.prediction.predicted_crop.center
        self.prediction, self.appearance, self.time_s = prediction, Appearance(prediction), time_s
