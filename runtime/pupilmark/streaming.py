"""The frame loop, from sources through a landmarker to results. `stream` and `pupilmark run` both use it."""

import math
import os
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import SIDES
from pupilmark.inference.tasks import Task
from pupilmark.landmarker import Landmarker
from pupilmark.log import log
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.sources.base import Frame, Source
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.factory import create_sources, validate_source_combination
from pupilmark.sources.live import CameraGroup, LiveSource

SourceArgument = str | int | os.PathLike[str]


class SourceEnd(NamedTuple):
    """Follows a source's last result."""

    error: PupilmarkError | None = None


SourceEvents = Generator[tuple[Source, FrameResult | SourceEnd], None, None]


def stream(
    source: SourceArgument | Iterable[SourceArgument],
    *,
    max_frames: int | None = None,
    fps: float | None = None,
    resolution: tuple[int, int] | None = None,
    exposure_ms: float | None = None,
    decoder: str = "auto",
    stop_event: threading.Event | None = None,
    **landmarker_options: Any,
) -> Generator[FrameResult, None, None]:
    """Return a generator of one result for each image or frame of `source`.

    >>> for result in stream("face.mp4", pupils=True):
    ...     print(result.time_s, result.faces)

    Files are read in order. Cameras are read concurrently, and each result is of its camera's newest frame. Closing
    the generator releases the cameras and the networks.

    Args:
        source: anything that `pupilmark run` takes, as a string, a path or a camera index; or a list of them.
        max_frames: the number of results after which each source ends.
        fps: the frame rate of numbered images, a stack or a raw stream, or the rate to request from a camera.
        resolution: the (width, height) to request from a USB or CSI camera.
        exposure_ms: the exposure to request from a USB or CSI camera.
        decoder: "auto", "software" or "gstreamer".
        stop_event: setting it, from any thread, ends the generator even while every camera is stalled.
        landmarker_options: the keyword arguments of `Landmarker`.

    Raises:
        PupilmarkError: an argument is invalid, at the call. A source failed, from the generator, after the results of
            every other source.
    """
    if max_frames is not None and not (isinstance(max_frames, Integral) and max_frames >= 1):
        raise PupilmarkError(f"max_frames is {max_frames!r}; expected a positive integer or None")
    settings = CameraSettings(resolution, fps, exposure_ms)
    sources = create_sources(_parse_source_arguments(source), settings, decoder)
    validate_source_combination(sources, settings)
    return _generate_results(sources, Landmarker(**landmarker_options), stop_event or threading.Event(), max_frames)


def _parse_source_arguments(source: object) -> list[str]:
    is_collection = isinstance(source, Iterable) and not isinstance(source, str | bytes | np.ndarray)
    arguments = []
    for value in source if is_collection else [source]:  # type: ignore[attr-defined]
        if isinstance(value, Integral) and not isinstance(value, bool):
            arguments.append(f"/dev/video{value}")
        elif isinstance(value, str | os.PathLike):
            arguments.append(os.fsdecode(value))
        else:  # the value is not quoted, since it may hold a password
            raise PupilmarkError(
                f"source has the type {type(value).__name__}; expected a path, a URL, a camera index or a list of "
                "them, so pass arrays to Landmarker.detect or Landmarker.track"
            )
    if not arguments:
        raise PupilmarkError("source is empty; expected at least one path, URL or camera index")
    return arguments


def _generate_results(
    sources: Sequence[Source], landmarker: Landmarker, stop_event: threading.Event, max_frames: int | None
) -> Generator[FrameResult, None, None]:
    first_error, error_count = None, 0
    with landmarker, closing(process_sources(sources, landmarker, stop_event, max_frames)) as events:
        for _, event in events:
            if isinstance(event, FrameResult):
                yield event
            elif event.error:
                first_error, error_count = first_error or event.error, error_count + 1
                if len(sources) > 1:  # the other sources may never end
                    log.error(str(event.error))
    if error_count > 1:
        raise PupilmarkError(f"{first_error} ({error_count} of the {len(sources)} sources failed)") from first_error
    if first_error:
        raise first_error


def process_sources(
    sources: Sequence[Source], landmarker: Landmarker, stop_event: threading.Event, max_frames: int | None = None
) -> SourceEvents:
    """Yield each source's results and then its `SourceEnd`, until `stop_event` is set.

    `sources` are either all files, which are read in order, or all cameras, whose events are interleaved.
    """
    if cameras := [source for source in sources if isinstance(source, LiveSource)]:
        return _process_cameras(cameras, landmarker, stop_event, max_frames)
    return _process_files(sources, landmarker, stop_event, max_frames)


def _process_files(
    sources: Sequence[Source], landmarker: Landmarker, stop_event: threading.Event, max_frames: int | None
) -> SourceEvents:
    for source in sources:
        if stop_event.is_set():
            return
        processor, end = _SourceProcessor(source, landmarker), SourceEnd()
        try:
            with closing(source.read_frames()) as frames:
                for frame in islice(frames, max_frames):
                    (event,) = landmarker.run_tasks([processor.create_task(frame)])
                    if isinstance(event, SourceEnd):
                        end = event
                        break
                    yield source, event
                    if stop_event.is_set():
                        break
        except PupilmarkError as error:
            end = SourceEnd(error)
        yield source, end


def _process_cameras(
    cameras: Sequence[LiveSource], landmarker: Landmarker, stop_event: threading.Event, max_frames: int | None
) -> SourceEvents:
    processors = {camera: _SourceProcessor(camera, landmarker) for camera in cameras}
    result_counts: Counter[LiveSource] = Counter()
    with closing(CameraGroup(cameras)) as group:
        while group.cameras and not stop_event.is_set():
            frames, errors = group.poll()
            for camera, error in errors.items():
                yield camera, SourceEnd(error)
            # The frames that are ready share each network's launch.
            events = landmarker.run_tasks([processors[camera].create_task(frame) for camera, frame in frames.items()])
            for camera, event in zip(frames, events, strict=True):
                result_counts[camera] += 1
                if isinstance(event, SourceEnd) or result_counts[camera] == max_frames:
                    group.remove(camera)
                yield camera, event
                if isinstance(event, FrameResult) and result_counts[camera] == max_frames:
                    yield camera, SourceEnd()
        for camera in group.cameras:
            yield camera, SourceEnd(camera.connection_error)


class _SourceProcessor:
    """Holds the tracking state of one source, in a clone of `landmarker`."""

    def __init__(self, source: Source, landmarker: Landmarker) -> None:
        self._source, self._landmarker = source, landmarker.clone()
        self._last_time_s = -math.inf
        self._last_shape: tuple[int, ...] | None = None

    def create_task(self, frame: Frame) -> Task[FrameResult | SourceEnd]:
        """Return the task for the source's next frame. An error is its result, so that it fails no other task."""
        self._check_continuity(frame)  # not in the task, since `run_tasks` holds the lock that `reset` takes
        return self._process_frame(frame)

    def _process_frame(self, frame: Frame) -> Task[FrameResult | SourceEnd]:
        landmarker = self._landmarker
        result = FrameResult(self._source.name, frame, [], settings=landmarker.settings)
        pixels = frame.get_color_pixels() if landmarker.uses_color else frame.pixels
        try:
            if landmarker.eye:
                eyes = yield from landmarker.create_eye_task(pixels, frame.time_s)
                if len(eyes) == 1:
                    result.eye = eyes[0]
                else:
                    result.eyes = dict(zip(SIDES, eyes, strict=True))
            elif frame.time_s is None:
                result.faces = yield from landmarker.create_detect_task(pixels)
            else:
                result.faces = yield from landmarker.create_track_task(pixels, frame.time_s)
        except PupilmarkError as error:
            return SourceEnd(PupilmarkError(f"{result.source}: {error}"))
        return result

    def _check_continuity(self, frame: Frame) -> None:
        if frame.time_s is None:
            return
        name, shape = self._source.name, frame.pixels.shape[:2]
        if frame.time_s < self._last_time_s:
            log.warning(f"{name}: the timestamp decreases at frame {frame.index}; tracking restarts")
            self._landmarker.reset()
        if self._last_shape and shape != self._last_shape:
            old_size, new_size = (f"{width}x{height}" for height, width in (self._last_shape, shape))
            log.warning(
                f"{name}: the resolution changes from {old_size} to {new_size} at frame {frame.index}; "
                "coordinates and sizes in pixels change with it"
            )
        self._last_time_s, self._last_shape = frame.time_s, shape
