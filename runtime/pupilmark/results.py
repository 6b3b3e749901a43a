"""The result types of the Python API."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypedDict

from pupilmark.arrays import Array
from pupilmark.geometry.pose import Box, HeadFit, Pose, compute_box, fit_frontal_head, fit_head
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema

RejectionReason = Literal["closed", "not_visible", "too_small", "covered", "low_contrast", "unclear"]
MillimeterReason = RejectionReason | Literal["no_iris_edge"]


class EllipseOutline(TypedDict):
    """A pupil or iris ellipse, in pixels of the input image.

    Attributes:
        x, y: the center.
        major, minor: the full lengths of the axes.
        degrees: the angle of the major axis, clockwise from the x axis.
    """

    x: float
    y: float
    major: float
    minor: float
    degrees: float


class _EyeState(TypedDict):
    open: bool | None
    openness: float | None


class Eye(_EyeState, total=False):
    """The state and measurements of one eye, as a dict.

    `open` and `openness` are always present. The other keys are present with `Landmarker(pupils=True)` and in the
    result of `measure_eye`. Lengths are in pixels of the input image unless the key says otherwise.

    Attributes:
        open: whether the eye is open; None if it cannot be judged, as behind sunglasses or with too few pixels.
        openness: the gap between the eyelids, in iris diameters; None if `open` is None.
        pupil_diameter_px: the major axis of the pupil ellipse; None if `reason` is set.
        pupil_diameter_mm: the pupil diameter in millimeters; None if `mm_reason` is set.
        pupil_iris_ratio: the pupil diameter divided by the iris diameter; None if either is.
        iris_diameter_px: the major axis of the iris ellipse, estimated over time in video. None unless the eye is open
            and the iris's edge is evident, or `reason` is "too_small".
        confidence: the estimated probability that the pupil diameter is within 10%. It is 0 if `reason` is set to
            anything but "unclear".
        reason: None, or why the pupil size was rejected: "closed"; "not_visible" (`open` is None); "too_small" (an
            iris under 24 pixels); "covered" (the eyelids hide the pupil's edge); "low_contrast" (at that edge);
            or "unclear" (a confidence under 0.7, or no crop converged on an iris).
        mm_confidence: the estimated probability that `pupil_diameter_mm` is within 10%; 0 if that is None.
        mm_reason: None, or why `pupil_diameter_mm` is None: the value of `reason`, or "no_iris_edge" (the pupil's
            pixels are measured, but the image has no evidence of the iris's size).
        pupil: the pupil ellipse; None if `reason` is set.
        iris: the iris ellipse; None if `iris_diameter_px` is.
    """

    pupil_diameter_px: float | None
    pupil_diameter_mm: float | None
    pupil_iris_ratio: float | None
    iris_diameter_px: float | None
    confidence: float
    reason: RejectionReason | None
    mm_confidence: float
    mm_reason: MillimeterReason | None
    pupil: EllipseOutline | None
    iris: EllipseOutline | None


@dataclass(frozen=True, eq=False)
class Face:
    """The landmarks and eyes of one face. Left and right are from the subject's point of view.

    >>> x, y = face["nose_tip"]
    """

    id: int
    """Constant while the face is tracked. From `detect`, the face's index in the result list."""
    score: float
    """The probability that this is a face with a mean landmark error within 10% of the interpupillary distance."""
    points: Array
    """(n, 2) x and y in image pixels, in the order of `names`. (0, 0) is the top-left pixel's center."""
    confidence: Array
    """(n,) the probability that each landmark is visible and within 10% of the interpupillary distance."""
    eyes: dict[str, Eye]
    """Keyed by "right" and "left". Empty for a five-point model, which has no eyelid landmarks."""
    schema: LandmarkSchema = field(default=DEFAULT_SCHEMA, repr=False)
    """The landmark schema of the model that produced this face."""
    frame_size: tuple[int, int] | None = field(default=None, repr=False)
    """The image's (width, height) in pixels, to which `box` is clipped."""
    mirror: bool = field(default=False, repr=False)
    """Whether the image is mirrored."""

    @property
    def box(self) -> Box:
        """(x, y, width, height) in pixels: the face from forehead to chin, clipped to the image."""
        fit = self._head_fit or fit_frontal_head(self.points, self.schema, self.mirror)
        return compute_box(self.points, fit, self.frame_size)

    @property
    def pose(self) -> Pose | None:
        """(yaw, pitch, roll) in degrees; None if the schema lacks the eyes, the nose tip or the mouth corners."""
        fit = self._head_fit
        return fit.get_pose(self.mirror) if fit else None

    @cached_property
    def _head_fit(self) -> HeadFit | None:
        return fit_head(self.points, self.schema)

    @property
    def names(self) -> tuple[str, ...]:
        """The landmark names, in the order of `points` and `confidence`."""
        return self.schema.names

    def __getitem__(self, name: str) -> Array:
        """Return the (2,) x and y of the landmark `name`. Raises KeyError if it is not in `names`."""
        if name not in self.names:
            raise KeyError(f"unknown landmark name {name!r}; choose from {', '.join(self.names)}")
        return self.points[self.names.index(name)]
