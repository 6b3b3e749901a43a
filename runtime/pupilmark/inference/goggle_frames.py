"""Recognizes a goggle's frame: two eyes with no face, around which the landmark network still predicts one."""

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import is_inside_image
from pupilmark.inference.eye_channel import select_channel
from pupilmark.inference.eye_prediction import MIN_IRIS_PX
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.inference.pupil_estimator import PupilEstimator
from pupilmark.inference.tasks import Task
from pupilmark.log import log

_MIN_EYE_DISTANCE_IN_FRAMES = 1 / 3
# In interpupillary distances below the pupils, on the schema's template.
_LOWER_FACE_Y, _BROW_Y = 0.45, -0.15
_MIN_LOWER_FACE_CONFIDENCE, _MIN_BROW_CONFIDENCE, _HIGH_CONFIDENCE = 0.55, 0.6, 0.8
# In interpupillary distances. An adult's iris is 0.19 wide, and an infant's 0.25.
_MAX_IRIS_DIAMETER, _CROP_SIDE = 0.27, 0.7


class GoggleFilter:
    """Rejects the faces that are a goggle's two eyes, and logs a warning at the first."""

    def __init__(self, estimator: PupilEstimator) -> None:
        self._estimator, self._has_warned = estimator, False

    def should_reject(self, image: Pixels, face_prediction: LandmarkPrediction) -> Task[bool]:
        if not _fills_frame(face_prediction, image.shape):
            return False
        is_rejected = yield from _is_goggle_frame(self._estimator, image, face_prediction)
        if is_rejected and not self._has_warned:
            self._has_warned = True
            log.warning("a frame shows two eyes and no face, as a goggle's does; measure it with --eye, or eye=True")
        return is_rejected


def _fills_frame(face_prediction: LandmarkPrediction, image_shape: tuple[int, ...]) -> bool:
    """Return whether the eyes are as far apart as a goggle's."""
    right, left = face_prediction.schema.pupil_indices
    axis = face_prediction.point_list[left] - face_prediction.point_list[right]
    return max(abs(axis.real) / image_shape[1], abs(axis.imag) / image_shape[0]) >= _MIN_EYE_DISTANCE_IN_FRAMES


def _is_goggle_frame(estimator: PupilEstimator, image: Pixels, face_prediction: LandmarkPrediction) -> Task[bool]:
    """Return whether a face that fills the frame is only two eyes.

    A close face shows its nose or mouth. A masked one has room for them in the frame, and has brows, and irises of a
    human proportion, which two cameras' images side by side do not have.
    """
    points, heights = face_prediction.points, face_prediction.schema.template.imag
    is_inside = is_inside_image(points, image.shape)
    confidence = face_prediction.confidence * is_inside
    is_lower_face, is_brow = heights > _LOWER_FACE_Y, heights < _BROW_Y
    if not is_lower_face.any() or confidence[is_lower_face].max() >= _MIN_LOWER_FACE_CONFIDENCE:
        return False
    brow_confidence = confidence[is_brow].mean() if is_brow.any() else 1
    if not is_inside[is_lower_face].any() or brow_confidence < _MIN_BROW_CONFIDENCE:
        return True
    right, left = points[face_prediction.schema.pupil_indices].tolist()
    crops = [Crop(center, _CROP_SIDE * (left - right)) for center in (right, left)]
    eyes = yield from estimator.predict(image, crops, [select_channel(image, crop) for crop in crops])
    # In a blurred face, the network can take the whole eye for an iris.
    is_reliable = brow_confidence < _HIGH_CONFIDENCE or min(eye.iris_confidence for eye in eyes) > _HIGH_CONFIDENCE
    min_diameter = max(_MAX_IRIS_DIAMETER * abs(left - right), MIN_IRIS_PX)
    return bool(is_reliable) and all(eye.iris.major > min_diameter for eye in eyes)
