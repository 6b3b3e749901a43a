"""Latency from a decoded frame to its landmarks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError
from pupilmark_bench.baselines.subjects import BenchmarkSubject

_WARM_UP_FRAMES = 20
CAN_PIN = hasattr(os, "sched_setaffinity")


class Timing(msgspec.Struct):
    subject: str = msgspec.field(name="contender")
    stage: str
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    fps: float
    """The reciprocal of the mean latency, so it includes slow frames."""

    @property
    def row(self) -> list[float]:
        return [self.p50_ms, self.p90_ms, self.p99_ms, round(self.fps)]

    @classmethod
    def from_seconds(cls, subject: str, stage: str, seconds: Array) -> "Timing":
        p50, p90, p99 = (1000 * np.percentile(seconds, [50, 90, 99])).tolist()
        return cls(subject, stage, len(seconds), p50, p90, p99, 1 / float(seconds.mean()))


@contextmanager
def pin_to_cores(core_count: int) -> Iterator[None]:
    """Restrict this thread, and the threads and processes that it starts, to `core_count` cores."""
    if not CAN_PIN:
        yield
        return
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed_cores)[-core_count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed_cores)


def time_frames(subject: BenchmarkSubject, clip: Array, frame_count: int, *, still: bool) -> Timing:
    """Time `frame_count` frames of the looped `clip`, after a warm-up.

    Raises:
        PupilmarkError: `subject` detects no face in a frame.
    """
    seconds: list[float] = []
    subject.run_frames(clip[-_WARM_UP_FRAMES:], still=still, restart=True)
    for start_index in range(0, frame_count, len(clip)):
        result = subject.run_frames(clip[: frame_count - start_index], still=still)
        if np.isnan(result.points).any():
            raise PupilmarkError(f"{subject.name} lost the face; pass a --source that shows a face in every frame")
        seconds.extend(result.seconds)
    return Timing.from_seconds(subject.name, "single image" if still else "tracking", np.array(seconds))
