"""Finds and tracks the eyes of a close-up: one, or the two of a goggle's frame."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.inference.eye_channel import RED_CHANNEL
from pupilmark.inference.eye_measurer import EyeMeasurer, get_network_state
from pupilmark.inference.eye_prediction import EyePrediction
from pupilmark.inference.pupil_estimator import PupilEstimator
from pupilmark.inference.settings import Settings
from pupilmark.inference.tasks import Task, gather_tasks
from pupilmark.results import Eye

# Testing many crops produces false positives, so every crop after the first needs these probabilities.
_MIN_PROBABILITY, _MIN_VISIBLE_PROBABILITY = 0.9, 0.97
# The limit on abs(log(iris diameter ratio)) between an eye and the other eye, or itself at most this long ago.
_MAX_IRIS_LOG_RATIO, _MAX_PREVIOUS_AGE_S = 0.45, 1.0
# So that one blink is not split, a closed eye reopens only with a measurable pupil, or after looking open this long.
_MIN_REOPENING_S = 0.03
# An image at least this elongated may be two cameras' images side by side.
_MIN_PAIR_ASPECT_RATIO = 1.6
_MIN_EYE_DISTANCE_IRISES = 1.15
_SECOND_EYE_TILE_SIDES, _MAX_TILES_PER_AXIS = 2.0, 5
# While one eye is known, the search for a second repeats at intervals that double up to the maximum.
_FIRST_SEARCH_INTERVAL_S, _MAX_SEARCH_INTERVAL_S = 0.05, 2.0


class _Region(NamedTuple):
    """An upright rectangle, in image pixels."""

    center: complex
    width: float
    height: float

    @classmethod
    def from_box(cls, x: float, y: float, width: float, height: float) -> "_Region":
        return cls(complex(x + (width - 1) / 2, y + (height - 1) / 2), width, height)

    def contains(self, point: complex) -> bool:
        offset = point - self.center
        return abs(offset.real) <= self.width / 2 and abs(offset.imag) <= self.height / 2

    def split(self, point: complex, is_horizontal: bool) -> list["_Region"]:
        """Return the parts left and right of `point`, or else above and below it."""
        axis, length = (1, self.width) if is_horizontal else (1j, self.height)
        offset = ((point - self.center) / axis).real
        parts = [
            (self.center + axis * (offset + sign * length / 2) / 2, length / 2 - sign * offset) for sign in (-1, 1)
        ]
        return [
            _Region(center, size, self.height) if is_horizontal else _Region(center, self.width, size)
            for center, size in parts
        ]


@dataclass(slots=True)
class _EyeTrack:
    region: _Region
    measurer: EyeMeasurer
    previous: EyePrediction | None = None
    """The last prediction with a pupil size, made at `previous_time_s`."""
    previous_time_s: float = -math.inf
    is_closed: bool = False
    open_start_s: float = math.inf

    def measure(self, image: Pixels, prediction: EyePrediction, time_s: float) -> Eye:
        state = get_network_state(prediction)
        is_clearly_open = prediction.open_probability >= _MIN_PROBABILITY
        self.open_start_s = min(self.open_start_s, time_s) if is_clearly_open else math.inf
        has_reopened = _is_measurable(prediction) or time_s - self.open_start_s >= _MIN_REOPENING_S
        if self.is_closed and state["open"] and not has_reopened:
            state["open"] = False
        self.is_closed = state["open"] is False
        return self.measurer.measure(image, prediction, state, time_s)


class CloseUpTracker:
    """The eyes of one video or one still image. Once two are found, every frame has two results."""

    def __init__(self, estimator: PupilEstimator, settings: Settings, max_eye_count: int) -> None:
        self._estimator, self._settings = estimator, settings
        self._box = settings.box if settings.eye else None
        self._max_eye_count = 1 if self._box else max_eye_count
        self._tracks: list[_EyeTrack] = []
        self._frame_size: tuple[int, ...] = ()
        self._search_time_s, self._search_interval_s = -math.inf, _FIRST_SEARCH_INTERVAL_S

    def measure(self, image: Pixels, time_s: float) -> Task[list[Eye]]:
        """Return the measurements of each eye, from the image's left to its right, or from its top to its bottom."""
        predictions = yield from self.locate_eyes(image, time_s)
        return [
            track.measure(image, prediction, time_s)
            for track, prediction in zip(self._tracks, predictions, strict=True)
        ]

    def locate_eyes(self, image: Pixels, time_s: float) -> Task[list[EyePrediction]]:
        """Return a prediction for each eye, in the order of `measure`."""
        if image.shape[:2] != self._frame_size:
            self._frame_size, self._search_time_s = image.shape[:2], -math.inf
            region = _Region.from_box(*(self._box or (0, 0, image.shape[1], image.shape[0])))
            self._tracks = [_EyeTrack(region, EyeMeasurer(self._settings))]
        predictions = yield from gather_tasks([self._locate_eye(image, track, time_s) for track in self._tracks])
        if len(predictions) < self._max_eye_count and predictions[0].is_open and time_s >= self._search_time_s:
            self._search_time_s = time_s + self._search_interval_s
            self._search_interval_s = min(2 * self._search_interval_s, _MAX_SEARCH_INTERVAL_S)
            if second := (yield from self._find_second_eye(image, predictions[0])):
                predictions = self._split_track(predictions[0], second)
        for track, prediction in zip(self._tracks, predictions, strict=True):
            if _is_measurable(prediction):
                track.previous, track.previous_time_s = prediction, time_s
        return predictions

    def _locate_eye(self, image: Pixels, track: _EyeTrack, time_s: float) -> Task[EyePrediction]:
        """Start at the eye's last position, and search the track's region only if no eye is there."""
        previous, region = track.previous, track.region
        is_recent = time_s - track.previous_time_s <= _MAX_PREVIOUS_AGE_S
        crops, channel = _generate_search_crops(region), previous.channel if previous else RED_CHANNEL
        best = yield from self._estimator.converge_from_crop(
            image, previous.upright_crop if previous else next(crops), channel, is_tracked=is_recent
        )
        if best.open_probability > 0.5 and not region.contains(best.pupil.center):
            best.open_probability = best.visible_probability = 0.0
        if _is_measurable(best) or _is_clear_iris(best) or (is_recent and _is_blinking(best)):
            return best
        for index, crop in enumerate(crops):
            prediction = yield from self._estimator.converge_from_crop(image, crop, channel)
            if not region.contains(prediction.pupil.center):
                continue
            if previous and is_recent and not _have_similar_irises(prediction, previous):
                continue
            is_confident = prediction.network_confidence >= _MIN_PROBABILITY
            if best.is_open is not None and _is_measurable(prediction) and not is_confident:
                continue  # a glare on a closed lid, or a dark iris, can resemble a pupil in another crop
            if _is_open_eye(prediction):
                if _is_measurable(prediction):
                    return prediction
                if not best.is_open and (index < 2 or best.is_open is None):
                    best = prediction
            elif best.is_open is None and not previous and index < 2 and _is_closed_eye(prediction):
                best = prediction
        return best

    def _find_second_eye(self, image: Pixels, first: EyePrediction) -> Task[EyePrediction | None]:
        region = self._tracks[0].region

        def is_apart(point: complex) -> bool:
            return abs(point - first.iris.center) > _MIN_EYE_DISTANCE_IRISES * first.iris.major

        counterparts = [crop for crop in _generate_counterpart_crops(region, first) if is_apart(crop.center)]
        tiles = [crop for crop in _generate_tiles(region, abs(first.crop.side)) if is_apart(crop.center)]
        unmeasurable = None
        for crops in (counterparts, tiles):
            tasks = [self._estimator.converge_from_crop(image, crop, first.channel) for crop in crops]
            for prediction in (yield from gather_tasks(tasks)):
                center = prediction.pupil.center
                if not (is_apart(center) and region.contains(center) and _have_similar_irises(prediction, first)):
                    continue
                if _is_open_eye(prediction) and _is_measurable(prediction):
                    return prediction
                # Without a pupil the evidence is weaker, so the position must also be that of a second camera's eye.
                if crops is counterparts and _is_elongated(region) and _is_eye_without_pupil(prediction):
                    unmeasurable = unmeasurable or prediction
        return unmeasurable if _is_measurable(first) else None

    def _split_track(self, first: EyePrediction, second: EyePrediction) -> list[EyePrediction]:
        """Give each eye its own part of the image. Return both predictions in the order of the tracks."""
        (track,), offset = self._tracks, second.iris.center - first.iris.center
        regions = track.region.split(first.iris.center + offset / 2, abs(offset.real) >= abs(offset.imag))
        order = 1 if regions[0].contains(first.iris.center) else -1
        track.region, second_region = regions[::order]
        self._tracks = [track, _EyeTrack(second_region, EyeMeasurer(self._settings), second)][::order]
        return [first, second][::order]


def _is_measurable(prediction: EyePrediction) -> bool:
    return prediction.find_rejection_reason() is None


def _is_clear_iris(prediction: EyePrediction) -> bool:
    return prediction.is_centered and min(prediction.open_probability, prediction.iris_confidence) >= _MIN_PROBABILITY


def _is_blinking(prediction: EyePrediction) -> bool:
    return prediction.is_open is not None and prediction.find_rejection_reason() == "covered"


def _is_open_eye(prediction: EyePrediction) -> bool:
    is_doubtful = prediction.find_rejection_reason() in ("low_contrast", "unclear")
    return prediction.open_probability >= _MIN_PROBABILITY and not is_doubtful


def _is_closed_eye(prediction: EyePrediction) -> bool:
    return prediction.is_open is False and prediction.visible_probability >= _MIN_VISIBLE_PROBABILITY


def _is_eye_without_pupil(prediction: EyePrediction) -> bool:
    return _is_open_eye(prediction) or _is_closed_eye(prediction)


def _have_similar_irises(first: EyePrediction, second: EyePrediction) -> bool:
    return abs(math.log(first.iris.major / second.iris.major)) <= _MAX_IRIS_LOG_RATIO


def _is_elongated(region: _Region) -> bool:
    return max(region.width, region.height) >= _MIN_PAIR_ASPECT_RATIO * min(region.width, region.height)


def _generate_search_crops(region: _Region) -> Iterator[Crop]:
    """Yield the whole region, its halves if it is elongated, a wider crop, then tiles for a small or off-center eye."""
    side = math.sqrt(region.width * region.height)
    yield Crop(region.center, side)
    if _is_elongated(region):
        for half in region.split(region.center, region.width > region.height):
            yield Crop(half.center, math.sqrt(half.width * half.height))
    yield Crop(region.center, 1.6 * side)
    for y in (0, -0.25, 0.25):
        for x in (0, -0.25, 0.25):
            yield Crop(region.center + complex(x * region.width, y * region.height), 0.55 * side)


def _generate_counterpart_crops(region: _Region, first: EyePrediction) -> Iterator[Crop]:
    """Yield crops where the other half of `region` would have an eye: at the mirrored position, and at the same one."""
    axis, length = (1, region.width) if region.width >= region.height else (1j, region.height)
    offset = ((first.iris.center - region.center) / axis).real
    for shift in (-2 * offset, -math.copysign(length / 2, offset)):
        yield Crop(first.iris.center + shift * axis, 1.3 * first.crop.side)


def _generate_tiles(region: _Region, eye_crop_side: float) -> Iterator[Crop]:
    """Yield crops that cover `region`, and overlap by half."""
    side = max(_SECOND_EYE_TILE_SIDES * eye_crop_side, 2 * max(region.width, region.height) / _MAX_TILES_PER_AXIS)
    column_count, row_count = (max(round(2 * length / side), 1) for length in (region.width, region.height))
    for row in range(row_count):
        for column in range(column_count):
            x, y = (column + 0.5) / column_count - 0.5, (row + 0.5) / row_count - 0.5
            yield Crop(region.center + complex(x * region.width, y * region.height), side)
