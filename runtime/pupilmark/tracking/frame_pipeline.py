"""The processing of one stream's frames, as tasks: face detection or tracking, then the eyes, then the results."""

import math
from functools import cached_property
from numbers import Real

from pupilmark.arrays import Array, Pixels
from pupilmark.backends.networks import LoadedNetworks
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.conversion import DepthScaler, to_pixels
from pupilmark.inference.close_up import CloseUpTracker
from pupilmark.inference.eye_state import estimate_eye_states
from pupilmark.inference.face_builder import create_face
from pupilmark.inference.face_detector import SingleStageDetector, TwoStageDetector
from pupilmark.inference.face_pupils import FacePupils
from pupilmark.inference.goggle_frames import GoggleFilter
from pupilmark.inference.landmark_predictor import DEFAULT_MIN_SCORE, LandmarkPrediction
from pupilmark.inference.pupil_estimator import PupilEstimator, refine_pupil_centers
from pupilmark.inference.settings import Settings
from pupilmark.inference.tasks import Task, gather_tasks
from pupilmark.log import log
from pupilmark.results import Eye, Face
from pupilmark.tracking.tracker import SingleStageTracker, Tracker


class FramePipeline:
    """Holds the state of one video. Pipelines may share `networks`. `Landmarker` documents the methods."""

    def __init__(self, networks: LoadedNetworks, settings: Settings) -> None:
        self._networks, self._settings = networks, settings
        self._box = Crop.from_box(*settings.box) if settings.box else None
        landmarks, search, min_score = networks.landmarks, networks.search, settings.min_score
        # A face whose score is temporarily below min_score is still tracked, so that it keeps its id.
        threshold = DEFAULT_MIN_SCORE if min_score is None else min(min_score, DEFAULT_MIN_SCORE)
        self._face_detector = (
            TwoStageDetector(landmarks, search, threshold) if search else SingleStageDetector(landmarks, threshold)
        )
        self._tracker = (
            Tracker(self._face_detector, settings.max_faces, self._box, settings.smooth)
            if isinstance(self._face_detector, TwoStageDetector)
            else SingleStageTracker(self._face_detector, self._box, settings.smooth)
        )
        self._warn_without_box = landmarks.input_spec.traits.needs_box
        self._time_s, self._depth_scaler = -math.inf, DepthScaler()
        self._close_up_trackers: dict[int, CloseUpTracker] = {}

    @cached_property
    def _pupil_estimator(self) -> PupilEstimator:
        return PupilEstimator(self._networks.eye)

    @cached_property
    def _face_pupils(self) -> FacePupils:
        return FacePupils(self._pupil_estimator, self._settings)

    @cached_property
    def _goggle_filter(self) -> GoggleFilter:
        return GoggleFilter(self._pupil_estimator)

    def detect(self, image: Array, box: Crop | None) -> Task[list[Face]]:
        box = box or self._box
        pixels = self._prepare_face_image(image, box)
        predictions = yield from self._face_detector.detect(pixels, box, self._settings.max_faces)
        predictions = sorted(filter(self._is_reported, predictions), key=lambda prediction: -prediction.salience)
        if not (self._networks.model.has_network("eye") and self._networks.model.schema.pupil_indices):
            return [
                self._create_face(index, prediction, prediction.point_list, estimate_eye_states(prediction), pixels)
                for index, prediction in enumerate(predictions)
            ]
        tasks = [
            self._measure_face(index, prediction, prediction.point_list, pixels)
            for index, prediction in enumerate(predictions)
        ]
        return [face for face in (yield from gather_tasks(tasks)) if face]

    def track(self, frame: Array, time_s: float) -> Task[list[Face]]:
        pixels = self._prepare_face_image(frame, self._box, self._depth_scaler)
        tracks = yield from self._tracker.update(pixels, self._advance_time(time_s))
        if self._settings.min_score:
            tracks = [track for track in tracks if self._is_reported(track.prediction)]
        if not self._settings.pupils:  # the eye network would nearly double the frame's latency
            return [
                self._create_face(
                    track.id, track.prediction, track.points, estimate_eye_states(track.prediction), pixels
                )
                for track in tracks
            ]
        tasks = [
            self._measure_face(track.id, track.prediction, track.points, pixels, is_tracked=True) for track in tracks
        ]
        return [face for face in (yield from gather_tasks(tasks)) if face]

    def measure_eye(self, image: Array, time_s: float | None) -> Task[Eye]:
        return (yield from self._measure_close_up(image, time_s, max_eye_count=1))[0]

    def measure_eyes(self, image: Array, time_s: float | None) -> Task[list[Eye]]:
        eyes = yield from self._measure_close_up(image, time_s, max_eye_count=2)
        return eyes[::-1] if self._settings.mirror else eyes

    def _measure_close_up(self, image: Array, time_s: float | None, max_eye_count: int) -> Task[list[Eye]]:
        if not (self._settings.eye or self._settings.pupils):
            raise PupilmarkError("measure_eye() needs the eye network; create the Landmarker with eye=True")
        pixels = to_pixels(image, None if time_s is None else self._depth_scaler)
        if self._box and self._settings.eye:
            _validate_box_position(self._box, pixels.shape)
        tracker = CloseUpTracker(self._pupil_estimator, self._settings, max_eye_count)
        if time_s is None:
            return tracker.measure(pixels, 0.0)
        return self._close_up_trackers.setdefault(max_eye_count, tracker).measure(pixels, self._advance_time(time_s))

    def _prepare_face_image(self, image: Array, box: Crop | None, depth_scaler: DepthScaler | None = None) -> Pixels:
        if self._settings.eye:
            raise PupilmarkError("eye=True is for close-ups with no face; call measure_eye(), or use pupils=True")
        pixels = to_pixels(image, depth_scaler)
        if box:
            _validate_box_position(box, pixels.shape)
        # An image no larger than the network's input is already a face crop.
        elif self._warn_without_box and max(pixels.shape[:2]) > self._networks.landmarks.input_spec.size:
            self._warn_without_box = False
            log.warning(
                f"the model {self._settings.model} does not detect faces: with no box it reports every image as one "
                "face, whatever the image shows; pass face crops or a box, or use the default model"
            )
        return pixels

    def _advance_time(self, time_s: float) -> float:
        if not (isinstance(time_s, (float, Real)) and math.isfinite(time_s)):
            raise PupilmarkError(f"time_s is {time_s!r}; expected the frame's time in seconds")
        if time_s < self._time_s:
            raise PupilmarkError(f"time_s decreased from {self._time_s} to {time_s}; call reset() between videos")
        self._time_s = float(time_s)
        return self._time_s

    def _is_reported(self, prediction: LandmarkPrediction) -> bool:
        min_score = self._settings.min_score
        return not min_score or self._face_detector.compute_score(prediction) >= min_score

    def _measure_face(
        self,
        face_id: int,
        prediction: LandmarkPrediction,
        points: list[complex],
        pixels: Pixels,
        is_tracked: bool = False,
    ) -> Task[Face | None]:
        """Build the result with the eye network's pupil centers and, if `pupils` is set, its measurements.

        Returns None if `pupils` is set and the frame is a goggle's close-up of two eyes.
        """
        eyes = estimate_eye_states(prediction)
        if self._settings.pupils:
            if (yield from self._goggle_filter.should_reject(pixels, prediction)):
                return None
            face_pupils, time_s = (
                (self._face_pupils, self._time_s)
                if is_tracked
                else (FacePupils(self._pupil_estimator, self._settings), 0.0)
            )
            eyes, eye_predictions = yield from face_pupils.measure(pixels, face_id, prediction, eyes, time_s)
        else:
            eye_predictions = yield from self._pupil_estimator.predict_in_face(pixels, prediction)
        points = refine_pupil_centers(points, prediction, eye_predictions)
        return self._create_face(face_id, prediction, points, eyes, pixels)

    def _create_face(
        self, face_id: int, prediction: LandmarkPrediction, points: list[complex], eyes: list[Eye], pixels: Pixels
    ) -> Face:
        score = self._face_detector.compute_score(prediction)
        return create_face(face_id, score, prediction, points, eyes, pixels.shape, self._settings.mirror)


def _validate_box_position(box: Crop, shape: tuple[int, ...]) -> None:
    offset, side = box.center - complex(shape[1], shape[0]) / 2, abs(box.side)
    if abs(offset.real) > (shape[1] + side) / 2 or abs(offset.imag) > (shape[0] + side) / 2:
        raise PupilmarkError(f"the box lies outside the {shape[1]}x{shape[0]} image; expected x, y, width and height")
