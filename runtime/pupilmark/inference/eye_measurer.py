"""Builds one eye's public measurements from the eye network's predictions, with what earlier frames showed of it."""

import math

from pupilmark.arrays import Pixels
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.inference.eye_prediction import EyePrediction
from pupilmark.inference.iris_edge import fit_iris_edge
from pupilmark.inference.iris_scale import IrisScale
from pupilmark.inference.settings import Settings
from pupilmark.results import EllipseOutline, Eye, RejectionReason

# During a blink, the visible part of a pupil looks like a smaller pupil. So no size is given while the gap between the
# lids is below the first fraction of its recent average, nor afterward until it regains the second.
_BLINK_START_OPENNESS, _BLINK_END_OPENNESS, _OPENNESS_TIME_CONSTANT_S = 0.75, 0.85, 1.0
_MAX_FRAME_INTERVAL_S = 0.2
# Lids that stay narrow for longer are a squint or a downward gaze, to which the average adapts.
_MAX_BLINK_S = 0.5
# The intervals between limbus fits. A face's size carries its scale between them; a close-up has no such reference.
_CLOSE_UP_FIT_INTERVAL_S, _UNSETTLED_FIT_INTERVAL_S, _SETTLED_FIT_INTERVAL_S = 0.03, 0.095, 1.0
# A face's size also varies with its pose. A fit is due when the network's iris changes by this log ratio against it.
_MAX_IRIS_LOG_CHANGE, _IRIS_SMOOTHING = 0.04, 0.3
# An iris is about as wide as the gap between the lids, and a pupil is under this fraction of either.
_MAX_PUPIL_FRACTION = 0.85
# A bright disk with no limbus around it may be a glare on a closed lid. Below this confidence of the network, 3 of 15
# rendered ones had a wrong size.
_MIN_BRIGHT_DISK_CONFIDENCE = 0.9


class EyeMeasurer:
    """Measures one eye in a still image, or in the frames of one video. The pupil's size is never smoothed."""

    def __init__(self, settings: Settings) -> None:
        self._iris_mm, self._mm_per_pixel = settings.iris_mm, settings.mm_per_pixel
        self._scale = IrisScale()
        self._average_openness, self._openness_time_s = 0.0, -math.inf
        self._blink_start_s = math.inf
        self._network_log_ratio = self._fitted_network_log_ratio = 0.0

    def measure(
        self, image: Pixels, prediction: EyePrediction, state: Eye, time_s: float, expected_iris_px: float | None = None
    ) -> Eye:
        """Return the measurements of an eye whose `open` and `openness` are those of `state`.

        `expected_iris_px` is the iris diameter of a typical face of this one's size; None for a close-up.
        """
        reason = self._find_rejection_reason(prediction, state["open"], time_s)
        if reason:
            iris = prediction.iris if reason == "too_small" else None
            return _create_result(state, reason, prediction.confidence if reason == "unclear" else 0.0, iris)

        pupil, iris, reference_px = prediction.pupil, prediction.iris, expected_iris_px or 1.0
        self._scale.observe_pupil(pupil.major, time_s)
        if self._is_fit_due(iris.major, expected_iris_px, time_s):
            fit = fit_iris_edge(image, prediction.channel, pupil, iris, prediction.iris_confidence)
            if self._scale.add_fit(fit, reference_px, time_s):
                iris = fit.ellipse
        estimate = self._scale.estimate_diameter(reference_px, pupil.major, time_s)
        if not estimate and _may_be_iris(prediction, expected_iris_px):
            return _create_result(state, "low_contrast", 0.0, None)
        if not estimate and _may_be_glare(prediction):
            return _create_result(state, "unclear", 0.0, None)

        iris = Ellipse(iris.center, estimate[0], iris.flattening) if estimate else None
        eye = _create_result(state, None, prediction.confidence, iris)
        eye["pupil_diameter_px"], eye["pupil"] = round(pupil.major, 3), _to_outline(pupil)
        if estimate:
            eye["pupil_iris_ratio"] = round(pupil.major / estimate[0], 4)
        if self._mm_per_pixel:
            eye["pupil_diameter_mm"] = round(pupil.major * self._mm_per_pixel, 4)
            eye["mm_confidence"] = eye["confidence"]
        elif estimate:
            eye["pupil_diameter_mm"] = round(pupil.major / estimate[0] * self._iris_mm, 4)
            eye["mm_confidence"] = round(prediction.confidence * estimate[1], 3)
        else:
            eye["mm_reason"] = "no_iris_edge"
        return eye

    def _find_rejection_reason(
        self, prediction: EyePrediction, is_open: bool | None, time_s: float
    ) -> RejectionReason | None:
        if not is_open:
            self._blink_start_s = min(self._blink_start_s, time_s)
            return "not_visible" if is_open is None else "closed"
        return prediction.find_rejection_reason() or (
            "covered" if self._update_blink(prediction.openness, time_s) else None
        )

    def _update_blink(self, openness: float, time_s: float) -> bool:
        """Return whether the lids are in a blink, and add `openness` to the average unless they are."""
        threshold = _BLINK_START_OPENNESS if math.isinf(self._blink_start_s) else _BLINK_END_OPENNESS
        is_blinking = openness < threshold * self._average_openness
        self._blink_start_s = min(self._blink_start_s, time_s) if is_blinking else math.inf
        if not is_blinking or time_s - self._blink_start_s > _MAX_BLINK_S:
            gain = min(time_s - self._openness_time_s, _MAX_FRAME_INTERVAL_S) / _OPENNESS_TIME_CONSTANT_S
            self._average_openness += (gain if self._average_openness else 1) * (openness - self._average_openness)
        self._openness_time_s = time_s
        return is_blinking

    def _is_fit_due(self, network_iris_px: float, expected_iris_px: float | None, time_s: float) -> bool:
        elapsed_s = time_s - self._scale.fit_time_s
        if not expected_iris_px:
            return elapsed_s >= _CLOSE_UP_FIT_INTERVAL_S
        gain = 1 if math.isinf(elapsed_s) else _IRIS_SMOOTHING
        self._network_log_ratio += gain * (math.log(network_iris_px / expected_iris_px) - self._network_log_ratio)
        has_changed = abs(self._network_log_ratio - self._fitted_network_log_ratio) > _MAX_IRIS_LOG_CHANGE
        is_settled = self._scale.is_settled and not has_changed
        if elapsed_s < (_SETTLED_FIT_INTERVAL_S if is_settled else _UNSETTLED_FIT_INTERVAL_S):
            return False
        self._fitted_network_log_ratio = self._network_log_ratio
        return True


def get_network_state(prediction: EyePrediction) -> Eye:
    """Return the `open` and `openness` of an eye that has no eyelid landmarks."""
    is_open = prediction.is_open
    return {"open": is_open, "openness": None if is_open is None else round(prediction.openness, 3)}


def create_too_small_result(state: Eye, iris: Ellipse) -> Eye:
    """Return the result for an eye whose `iris` has too few pixels."""
    return _create_result(state, "too_small", 0.0, iris)


def _may_be_iris(prediction: EyePrediction, expected_iris_px: float | None) -> bool:
    """Return whether a disk with no limbus around it is large enough to be a dark iris that shows no pupil."""
    lid_gap_px = prediction.openness * prediction.iris.major
    return prediction.pupil.major > _MAX_PUPIL_FRACTION * min(lid_gap_px, expected_iris_px or math.inf)


def _may_be_glare(prediction: EyePrediction) -> bool:
    is_bright = prediction.edge is not None and prediction.edge.is_bright
    return is_bright and prediction.network_confidence < _MIN_BRIGHT_DISK_CONFIDENCE


def _create_result(state: Eye, reason: RejectionReason | None, confidence: float, iris: Ellipse | None) -> Eye:
    """Return a result with no pupil sizes."""
    return {
        "open": state["open"],
        "openness": state["openness"],
        "pupil_diameter_px": None,
        "pupil_diameter_mm": None,
        "pupil_iris_ratio": None,
        "iris_diameter_px": round(iris.major, 3) if iris else None,
        "confidence": round(confidence, 3),
        "reason": reason,
        "mm_confidence": 0.0,
        "mm_reason": reason,
        "pupil": None,
        "iris": _to_outline(iris) if iris else None,
    }


def _to_outline(ellipse: Ellipse) -> EllipseOutline:
    return {
        "x": round(ellipse.center.real, 3),
        "y": round(ellipse.center.imag, 3),
        "major": round(ellipse.major, 3),
        "minor": round(ellipse.minor, 3),
        "degrees": round(math.degrees(ellipse.radians), 1),
    }
