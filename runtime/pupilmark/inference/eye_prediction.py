"""One output of the eye network, and the rules that accept or reject its pupil size."""

import cmath
import math
from dataclasses import dataclass

import cv2

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.eye_proportions import EYE_CROP_SIDE_IN_IRISES
from pupilmark.inference.pupil_edge import PupilFit
from pupilmark.results import RejectionReason

MIN_IRIS_PX = 24
"""The minimum iris diameter for reporting a pupil size. docs/pupils.md has the error against iris size."""
# Below this, the optics' blur is as wide as the pupil, and widens it.
_MIN_PUPIL_PX = 4.5
# Face landmarks usually place the first crop within these, so tracking runs the network once per eye.
_MAX_CROP_SHIFT_SIDES, _MAX_CROP_LOG_ZOOM = 0.12, 0.22

# Where the eyelids may occlude the pupil, wrong sizes are several times as frequent.
_MIN_UNOCCLUDED_PROBABILITY = 0.8
# The network can predict a plausible pupil in a dark iris, so the image must show an elliptical edge there. A clean
# edge is strong and follows its ellipse. The residuals are in radii.
_MIN_CONTRAST, _MIN_CLEAN_CONTRAST = 0.12, 0.28
_MAX_RESIDUAL, _MAX_CLEAN_RESIDUAL = 0.12, 0.04
# These multiply the odds of the network's confidence. Noise and reflections scatter an edge, but so does a wrong size.
_CLEAN_EDGE_ODDS, _DOUBTFUL_EDGE_ODDS = 4.0, 0.45
# A doubtful edge that is also diffuse is the shading of a dark iris, unless the network is this confident. Irises
# are seldom dark in infrared.
_MAX_DOUBTFUL_DIFFUSENESS, _MIN_DIFFUSE_CONFIDENCE, _MIN_DIFFUSE_INFRARED_CONFIDENCE = 0.28, 0.95, 0.9
_MIN_CONFIDENCE = 0.7
_MIN_VISIBLE_PROBABILITY = 0.7

# Where no limbus shows, the network's iris is a guess that depends on the crop. Iterating on it would drift, so it
# resizes the crop only beyond this log ratio.
_MIN_IRIS_CONFIDENCE, _GUESSED_IRIS_LOG_TOLERANCE = 0.5, 0.3
_MIN_ROLL_MAGNITUDE, _ROLL_TOLERANCE_RADIANS = 0.5, 0.3
# The range of gray levels, over 4x4 blocks, below which a crop is blank.
_MIN_LEVEL_RANGE = 6


@dataclass(slots=True)
class EyePrediction:
    """The output of one run of the eye network, in image pixels."""

    pupil: Ellipse
    iris: Ellipse
    openness: float
    roll: complex
    """The eye's direction relative to `crop`. The magnitude is about 1 if it is certain, and 0 if it is unknown."""
    open_probability: float
    unoccluded_probability: float
    network_confidence: float
    """The probability that the network's own pupil diameter is within 10%."""
    visible_probability: float
    """The probability that `crop` contains an eye, open or closed."""
    iris_confidence: float
    crop: Crop
    channel: int
    network_input: Pixels
    edge: PupilFit | None = None
    """The fit to the pupil's edge, whose ellipse then replaces `pupil`."""

    @property
    def is_open(self) -> bool | None:
        """None if the crop shows no eye."""
        if self.open_probability > 0.5:
            return True
        if self.visible_probability < _MIN_VISIBLE_PROBABILITY:
            return None
        low, high, *_ = cv2.minMaxLoc(cv2.resize(self.network_input, (4, 4), interpolation=cv2.INTER_AREA))
        return False if high - low >= _MIN_LEVEL_RANGE else None

    @property
    def confidence(self) -> float:
        """The probability that the diameter of `pupil` is within 10%, given the network's confidence and `edge`."""
        odds = _CLEAN_EDGE_ODDS if self.edge and _is_clean(self.edge) else _DOUBTFUL_EDGE_ODDS
        likelihood = odds * self.network_confidence
        return likelihood / (likelihood + 1 - self.network_confidence)

    @property
    def predicted_crop(self) -> Crop:
        """The crop that is centered on the iris, at the roll of `crop`."""
        return Crop(self.iris.center, self.crop.side * self._get_zoom_factor())

    @property
    def is_centered(self) -> bool:
        """Whether `crop` is near enough to `predicted_crop` for a pupil size."""
        shift = abs(self.iris.center - self.crop.center) / abs(self.crop.side)
        return shift <= _MAX_CROP_SHIFT_SIDES and abs(math.log(self._get_zoom_factor())) <= _MAX_CROP_LOG_ZOOM

    @property
    def upright_crop(self) -> Crop:
        """`predicted_crop`, rotated so that the eye is upright in it, unless it nearly is or the roll is uncertain."""
        magnitude, radians = cmath.polar(self.roll)
        if magnitude < _MIN_ROLL_MAGNITUDE or abs(radians) < _ROLL_TOLERANCE_RADIANS:
            return self.predicted_crop
        return self.predicted_crop.transform(factor=self.roll / magnitude)

    def find_rejection_reason(self) -> RejectionReason | None:
        """Return why the pupil has no size, given that the eye is open; None if it has one."""
        edge = self.edge
        if self.open_probability <= 0.5:
            return "covered" if self.visible_probability >= _MIN_VISIBLE_PROBABILITY else "unclear"
        if not edge or self.pupil.major < _MIN_PUPIL_PX:
            return "too_small"
        if self.unoccluded_probability < _MIN_UNOCCLUDED_PROBABILITY:
            return "covered"
        if edge.contrast < _MIN_CONTRAST or self._may_be_shading(edge):
            return "low_contrast"
        is_clear = self.is_centered and self.confidence >= _MIN_CONFIDENCE and edge.residual <= _MAX_RESIDUAL
        return None if is_clear else "unclear"

    def _may_be_shading(self, edge: PupilFit) -> bool:
        if edge.diffuseness <= _MAX_DOUBTFUL_DIFFUSENESS or _is_clean(edge):
            return False
        is_likely = edge.is_visible_light or edge.contrast < _MIN_CLEAN_CONTRAST
        return self.network_confidence < (_MIN_DIFFUSE_CONFIDENCE if is_likely else _MIN_DIFFUSE_INFRARED_CONFIDENCE)

    def _get_zoom_factor(self) -> float:
        factor = EYE_CROP_SIDE_IN_IRISES * self.iris.major / abs(self.crop.side)
        is_guess = self.iris_confidence < _MIN_IRIS_CONFIDENCE and abs(math.log(factor)) < _GUESSED_IRIS_LOG_TOLERANCE
        return 1 if is_guess else factor


def _is_clean(edge: PupilFit) -> bool:
    return edge.residual <= _MAX_CLEAN_RESIDUAL and edge.contrast >= _MIN_CLEAN_CONTRAST
