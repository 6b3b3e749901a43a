"""Builds the public `Face` from a landmark prediction."""

from collections.abc import Sequence

import numpy as np

from pupilmark.arrays import Array
from pupilmark.geometry.points import is_inside_image
from pupilmark.geometry.schema import SIDES
from pupilmark.inference.eye_state import has_resolved_eyes
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.results import Eye, Face

# The ratio is the interpupillary distance over that of a frontal face. The exponent is from a logistic regression on
# validation faces.
_FRONTAL_RATIO, _ODDS_EXPONENT, _MIN_ODDS_FACTOR = 0.95, 1.5, 0.01


def create_face(
    face_id: int,
    score: float,
    prediction: LandmarkPrediction,
    points: list[complex],
    eyes: Sequence[Eye],
    image_shape: tuple[int, ...],
    mirror: bool,
) -> Face:
    """Build a `Face` from `points`, which are those of `prediction` after any smoothing or pupil refinement.

    Landmarks outside the image, and the pupil of a closed or hidden eye, get a confidence of 0.
    """
    schema, confidence = prediction.schema, _correct_confidence(prediction)
    point_array = np.array(points, complex)
    xy = point_array.view(np.float64).reshape(-1, 2)
    max_x, max_y = image_shape[1] - 1, image_shape[0] - 1
    for point in points:
        if not (0 <= point.real <= max_x and 0 <= point.imag <= max_y):
            confidence *= is_inside_image(point_array, image_shape)
            break
    for pupil, eye in zip(schema.pupil_indices, eyes, strict=False):
        # A face that is too small or too turned for an eye state can still have a usable pupil position.
        if eye["open"] is False or (
            eye["open"] is None and schema.eye_outline_indices and has_resolved_eyes(prediction)
        ):
            confidence[pupil] = 0
    if mirror:
        xy, confidence, eyes = xy[schema.mirror_indices], confidence[schema.mirror_indices], eyes[::-1]
    eye_by_side = {SIDES[0]: eyes[0], SIDES[1]: eyes[1]} if eyes else {}
    return Face(face_id, score, xy, confidence, eye_by_side, schema, (image_shape[1], image_shape[0]), mirror)


def _correct_confidence(prediction: LandmarkPrediction) -> Array:
    """Return a copy of the confidences, whose odds are lowered for the foreshortening of the eyes' distance.

    The tolerance that defines a confidence shrinks with that distance, which the network underestimates.
    """
    points, schema, confidence = prediction.point_list, prediction.schema, prediction.confidence
    # A network that needs a box predicts no crop of its own, so its face's frontal size is unknown.
    if not schema.eye_center_indices or prediction.predicted_crop is prediction.crop:
        return confidence.copy()
    right, left = schema.eye_center_indices
    offset = sum(map(points.__getitem__, right)) / len(right) - sum(map(points.__getitem__, left)) / len(left)
    ratio = abs(offset / prediction.predicted_crop.side) * schema.crop_side
    if ratio > _FRONTAL_RATIO:
        return confidence.copy()
    factor = max((ratio / _FRONTAL_RATIO) ** _ODDS_EXPONENT, _MIN_ODDS_FACTOR)
    return confidence * factor / (1 + confidence * (factor - 1))
