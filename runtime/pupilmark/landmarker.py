"""`Landmarker`, the entry point of the Python API."""

import copy
import os
import threading
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeVar

from pupilmark.arrays import Array
from pupilmark.backends.selection import load_networks
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.eye_proportions import DEFAULT_IRIS_MM
from pupilmark.geometry.schema import PUPIL_ROLES
from pupilmark.inference.settings import Settings, compute_model_id, get_model_name
from pupilmark.inference.tasks import Task, gather_tasks, run_task
from pupilmark.log import log
from pupilmark.model import Model
from pupilmark.results import Eye, Face
from pupilmark.tracking.frame_pipeline import FramePipeline

_Result = TypeVar("_Result")

MAX_FACES = 1000
MAX_THREADS = 256
MIN_IRIS_MM, MAX_IRIS_MM = 2, 50
MIN_MM_PER_PIXEL, MAX_MM_PER_PIXEL = 0.0001, 10
_MAX_COORDINATE = 1e6


class Landmarker:
    """Detects and tracks facial landmarks, and measures pupils, in RGB or gray arrays.

    >>> with Landmarker(max_faces=2) as landmarker:
    ...     faces = landmarker.track(frame, time_s=0.04)

    An instance is thread-safe, but it runs one call at a time and tracks one video at a time. `clone` gives
    a tracker for another video that shares the networks.

    Args:
        model: a directory that `pupilmark export` wrote, or a shipped model's name. None selects "default".
        backend: "auto", "cpu", "tensorrt", "tensorrt-rtx", "ort-tensorrt" or "ort-cuda". "auto" selects the fastest
            usable backend. A named backend never falls back to another.
        threads: the CPU thread count for each network run, from 1 to 256.
        max_faces: the maximum number of faces in a result, from 1 to 1000.
        box: (x, y, width, height) of one face, in pixels. It replaces the search of the whole image. With `eye`, it
            is around one eye.
        mirror: whether the images are mirrored, as from a front camera. If so, left and right landmark names are
            swapped to match the subject; coordinates still refer to the input image.
        smooth: whether `track` filters the landmarks over time to reduce jitter.
        min_score: the minimum `Face.score` to report, from 0 to 1. None reports every detected face.
        pupils: whether to add the pupil size, iris and openness to each entry of `Face.eyes`.
        eye: whether the images are close-ups of one eye. Enables `measure_eye`; disables `detect` and `track`.
        iris_mm: the iris diameter in millimeters, from 2 to 50, which scales `pupil_diameter_mm`. The default of 11.7
            is an assumption, not a measurement of the subject.
        mm_per_pixel: the scale of a calibrated rig at the eye's distance, from 0.0001 to 10. If set,
            `pupil_diameter_mm` is the pixel diameter times this, and needs no iris.

    Attributes:
        model: the opened model.
        backend: the name of the selected backend.
        networks: the model's networks, loaded on that backend.
        settings: the model and the arguments, as each record states them.
        uses_color: whether the results depend on color. If False, gray input is sufficient.

    Raises:
        PupilmarkError: an argument is invalid, the model cannot be read, the backend is unusable, or `pupils` or `eye`
            is set and the model has no eye network.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        threads: int = 1,
        max_faces: int = 1,
        *,
        box: Sequence[float] | None = None,
        mirror: bool = False,
        smooth: bool = True,
        min_score: float | None = None,
        pupils: bool = False,
        eye: bool = False,
        iris_mm: float = DEFAULT_IRIS_MM,
        mm_per_pixel: float | None = None,
    ) -> None:
        for name, value, maximum in (("threads", threads, MAX_THREADS), ("max_faces", max_faces, MAX_FACES)):
            if not (isinstance(value, Integral) and 1 <= value <= maximum):
                raise PupilmarkError(f"{name} is {value!r}; expected an integer from 1 to {maximum}")
        if min_score is not None and not (isinstance(min_score, float | Real) and 0 <= min_score <= 1):
            raise PupilmarkError(f"min_score is {min_score!r}; expected a number from 0 to 1")
        if not (isinstance(iris_mm, float | Real) and MIN_IRIS_MM <= iris_mm <= MAX_IRIS_MM):
            raise PupilmarkError(f"iris_mm is {iris_mm!r}; expected millimeters, from {MIN_IRIS_MM} to {MAX_IRIS_MM}")
        if mm_per_pixel is not None and not (
            isinstance(mm_per_pixel, float | Real) and MIN_MM_PER_PIXEL <= mm_per_pixel <= MAX_MM_PER_PIXEL
        ):
            raise PupilmarkError(
                f"mm_per_pixel is {mm_per_pixel!r}; expected a number from {MIN_MM_PER_PIXEL} to {MAX_MM_PER_PIXEL}"
            )
        if box is not None:
            parse_box_crop(box)
        self.pupils, self.eye = pupils, eye
        self.model = Model.open(model)
        if pupils:
            self.model.schema.require_roles(PUPIL_ROLES, "pupils")
        self.networks = load_networks(self.model, backend, int(threads))
        self.backend = self.networks.backend.name
        # The conversions are for NumPy scalars, which msgspec cannot encode.
        self.settings = Settings(
            model=get_model_name(self.model),
            model_id=compute_model_id(self.model, self.networks.backend.variant),
            backend=self.backend,
            max_faces=int(max_faces),
            min_score=None if min_score is None else float(min_score),
            box=None if box is None else tuple(map(float, box)),
            mirror=bool(mirror),
            smooth=bool(smooth),
            pupils=bool(pupils),
            eye=bool(eye),
            iris_mm=float(iris_mm),
            mm_per_pixel=None if mm_per_pixel is None else float(mm_per_pixel),
        )
        if pupils or eye:
            _ = self.networks.eye  # loads it, so that a failure is raised here and not at the first face
        self.uses_color = pupils or eye or self.networks.landmarks.input_spec.channels > 1
        if max_faces > 1 and not self.networks.search:
            log.warning(
                f"{self.model.directory}: has no search network, so it reports one face; max_faces is {max_faces}"
            )
        # The runners reuse their buffers, so calls from several threads are serialized.
        self._lock = threading.Lock()
        self.reset()

    def detect(self, image: Array, box: Sequence[float] | None = None) -> list[Face]:
        """Detect the faces in a still image. The tracking state does not change.

        Args:
            image: a uint8 or uint16 array: (height, width) gray, (height, width, 3) RGB, or RGBA, whose alpha is
                ignored. Convert OpenCV's BGR images to RGB first.
            box: (x, y, width, height) of one face, in pixels. It overrides the constructor's `box` for this call.

        Returns:
            Up to `max_faces` faces, in descending order of size times detection score; empty if there is none.

        Raises:
            PupilmarkError: `image` has an unsupported type, shape or dtype; the box is invalid or outside the image; or
                the landmarker was created with `eye=True`.
        """
        with self._lock:
            return run_task(self.create_detect_task(image, box))

    def track(self, frame: Array, time_s: float) -> list[Face]:
        """Track the faces into the next frame of a video.

        Args:
            frame: the frame, in any format that `detect` accepts.
            time_s: the frame's media timestamp in seconds. It must not decrease; call `reset` between videos.

        Returns:
            Up to `max_faces` faces, ordered as by `detect`. A face keeps its `id` while it is tracked, and across an
                absence of up to 2 seconds.

        Raises:
            PupilmarkError: `time_s` is not finite or is less than the previous one, or as for `detect`.
        """
        with self._lock:
            return run_task(self._pipeline.track(frame, time_s))

    def measure_eye(self, image: Array, time_s: float | None = None) -> Eye:
        """Measure the pupil and iris in a close-up of one eye. For a frame of two eyes, see `measure_eyes`.

        Args:
            image: the close-up, in any format that `detect` accepts.
            time_s: for a video frame, its timestamp in seconds, as for `track`. The search then starts from the eye's
                last measured position. None treats `image` as a still image.

        Returns:
            The measurements. If no pupil could be measured, `reason` is set and the pupil's sizes are None.

        Raises:
            PupilmarkError: `image` or `time_s` is invalid, or neither `eye` nor `pupils` was set.
        """
        with self._lock:
            return run_task(self._pipeline.measure_eye(image, time_s))

    def measure_eyes(self, image: Array, time_s: float | None = None) -> list[Eye]:
        """Like `measure_eye`, for each eye of a close-up: one, or the two of a goggle, the subject's right first."""
        with self._lock:
            return run_task(self._pipeline.measure_eyes(image, time_s))

    def clone(self) -> "Landmarker":
        """Return a landmarker for another video, with the same settings and networks and no tracking state.

        Calls on a landmarker and its clones are serialized, and closing one closes them all.
        """
        clone = copy.copy(self)
        clone.reset()
        return clone

    def create_detect_task(self, image: Array, box: Sequence[float] | None = None) -> Task[list[Face]]:
        """Return a deferred call of `detect`, for `run_tasks`."""
        return self._pipeline.detect(image, None if box is None else parse_box_crop(box))

    def create_track_task(self, frame: Array, time_s: float) -> Task[list[Face]]:
        """Return a deferred call of `track`, for `run_tasks`."""
        return self._pipeline.track(frame, time_s)

    def create_eye_task(self, image: Array, time_s: float | None = None) -> Task[list[Eye]]:
        """Return a deferred call of `measure_eyes`, for `run_tasks`."""
        return self._pipeline.measure_eyes(image, time_s)

    def run_tasks(self, tasks: Sequence[Task[_Result]]) -> list[_Result]:
        """Run `tasks` together, so that each network runs once on the inputs of them all.

        Args:
            tasks: tasks of this landmarker and its clones, with at most one video frame for each landmarker.

        Returns:
            The result of each task, in order. It equals that of the corresponding direct call.

        Raises:
            PupilmarkError: as for the direct calls.
        """
        with self._lock:
            return run_task(gather_tasks(tasks))

    def reset(self) -> None:
        """Clear the tracks, ids and last timestamp. Call it before tracking another video."""
        with self._lock:
            self._pipeline = FramePipeline(self.networks, self.settings)

    def close(self) -> None:
        """Release GPU memory without waiting for garbage collection. Leaving a `with` block calls this."""
        with self._lock:
            self.networks.close()

    def __enter__(self) -> "Landmarker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def parse_box_crop(box: Sequence[float | str]) -> Crop:
    """Validate a user's (x, y, width, height) in pixels and convert it. Raises PupilmarkError if it is invalid."""
    try:
        x, y, width, height = values = [float(value) for value in box]
    except (TypeError, ValueError):
        values, width, height = [], 0, 0
    if not (width >= 1 and height >= 1 and all(abs(value) < _MAX_COORDINATE for value in values)):
        raise PupilmarkError(f"box is {box!r}; expected x, y, width and height in pixels, with a positive size")
    return Crop.from_box(x, y, width, height)
