"""Decides whether each eye of a face is open, closed or impossible to judge. Every mode uses this one function."""

from pupilmark.geometry.eye_proportions import IRIS_IN_PUPIL_DISTANCES
from pupilmark.inference.eye_visibility import extract_eye_patches, find_visible_eyes
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.results import Eye

# The eyelid gap divided by the distance between the eye corners. A relaxed open eye has about 0.33.
_MIN_OPEN_ASPECT_RATIO = 0.15
# At this interpupillary distance an open eye is under 3 pixels high, and wrong states are twice as frequent.
_MIN_PUPIL_DISTANCE_PX = 20
# A smaller face's state is given only if the eyelid gap is this far from the threshold, since noise would flip it.
_SMALL_PUPIL_DISTANCE_PX, _SMALL_FACE_MARGIN_PX = 32, 0.5
# In frontal interpupillary distances: the limits of the distance between the eyes, and of an eye's width, in profile.
_MIN_EYE_SEPARATION, _MIN_EYE_WIDTH = 0.55, 0.15
# Few hidden eyes and most visible ones have this confidence along their whole outline, so they skip the classifier.
_MIN_VISIBLE_CONFIDENCE = 0.96


def estimate_eye_states(prediction: LandmarkPrediction) -> list[Eye]:
    """Return each eye's `open` and `openness`, in the order of `SIDES`; empty if the schema has no eye outline.

    It uses unsmoothed points and no earlier frame, so that no blink is missed.
    """
    outlines, points = prediction.schema.eye_outline_indices, prediction.point_list
    if not (outlines and has_resolved_eyes(prediction)):
        return [{"open": None, "openness": None} for _ in outlines]
    unit, confidences = prediction.predicted_crop.side / prediction.schema.crop_side, prediction.confidence.tolist()
    margin = _SMALL_FACE_MARGIN_PX / abs(unit) if abs(unit) < _SMALL_PUPIL_DISTANCE_PX else 0.0
    eyes: list[Eye] = []
    visibility = None
    for outer, upper, inner, lower in outlines:
        gap, width = ((points[lower] - points[upper]) / unit).imag, abs((points[outer] - points[inner]) / unit)
        excess = gap - _MIN_OPEN_ASPECT_RATIO * width
        is_judged = width >= _MIN_EYE_WIDTH and abs(excess) >= margin
        confidence = min(confidences[outer], confidences[upper], confidences[inner], confidences[lower])
        if is_judged and confidence <= _MIN_VISIBLE_CONFIDENCE:
            visibility = visibility or find_visible_eyes(
                extract_eye_patches(prediction), get_outline_confidences(prediction)
            )
            is_judged = visibility[len(eyes)]
        if is_judged:
            openness = int(gap * (1000 / IRIS_IN_PUPIL_DISTANCES) + 0.5) / 1000 if gap > 0 else 0.0
            eyes.append({"open": excess > 0, "openness": openness})
        else:
            eyes.append({"open": None, "openness": None})
    return eyes


def has_resolved_eyes(prediction: LandmarkPrediction) -> bool:
    """Return whether the face, whose schema has eye outlines, is large and frontal enough to judge its eyes."""
    points, (right, left) = prediction.point_list, prediction.schema.eye_outline_indices
    pupil_distance = abs(prediction.predicted_crop.side) / prediction.schema.crop_side
    separation = abs(points[right[0]] + points[right[2]] - points[left[0]] - points[left[2]]) / 2
    return pupil_distance >= _MIN_PUPIL_DISTANCE_PX and separation >= _MIN_EYE_SEPARATION * pupil_distance


def get_outline_confidences(prediction: LandmarkPrediction) -> list[tuple[float, float, float, float]]:
    values, outlines = prediction.confidence.tolist(), prediction.schema.eye_outline_indices
    return [(values[outer], values[upper], values[inner], values[lower]) for outer, upper, inner, lower in outlines]
