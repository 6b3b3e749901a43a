"""Total throughput and latency of several video streams that share one set of networks, as `run`'s cameras do."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError
from pupilmark.landmarker import Landmarker
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.performance.configurations import BenchmarkSetup, open_landmarker
from pupilmark_bench.performance.latency import Timing, pin_to_cores
from pupilmark_bench.synthetic.clips import FRAME_SECONDS

MAX_STREAMS = 64
_WARM_UP_ROUNDS = 5
_MIN_ROUNDS = 10


class StreamsResult(msgspec.Struct):
    """One configuration with `stream_count` streams. In a round, one frame of every stream arrives at once."""

    label: str
    stream_count: int
    total_fps: float
    latency: Timing
    """From the start of a round to the results of all its frames."""
    unbatched_total_fps: float
    """With one `track` call for each frame, in rounds that alternate with the batched ones."""


def measure_streams(
    setup: BenchmarkSetup, label: str, clip: Array, frame_count: int, stream_count: int
) -> StreamsResult:
    """Track `stream_count` streams, each at its own offset in the looped `clip`, for about `frame_count` frames in all.

    Raises:
        PupilmarkError: A stream loses its face.
    """
    round_count = max(frame_count // stream_count, _MIN_ROUNDS)
    offsets = [index * len(clip) // stream_count for index in range(stream_count)]
    seconds = np.zeros((_WARM_UP_ROUNDS + round_count, 2))
    with pin_to_cores(setup.threads), open_landmarker(setup, clip[0]) as landmarker:
        batched, unbatched = ([landmarker.clone() for _ in offsets] for _ in range(2))
        for index in range(len(seconds)):
            frames = [clip[(index + offset) % len(clip)] for offset in offsets]
            for column in (index % 2, 1 - index % 2):  # the second one finds the frames in the CPU's cache
                trackers = unbatched if column else batched
                seconds[index, column] = _time_round(trackers, frames, index * FRAME_SECONDS, is_batched=not column)
    batched_s, unbatched_s = seconds[_WARM_UP_ROUNDS:].T
    latency = Timing.from_seconds(label, "round", batched_s)
    return StreamsResult(
        label, stream_count, stream_count * latency.fps, latency, stream_count / float(unbatched_s.mean())
    )


def _time_round(
    landmarkers: Sequence[Landmarker], frames: Sequence[Array], time_s: float, *, is_batched: bool
) -> float:
    """Return the seconds that it takes to track one frame with each of `landmarkers`."""
    pairs = list(zip(landmarkers, frames, strict=True))
    start_s = time.perf_counter()
    if is_batched:
        results = landmarkers[0].run_tasks([landmarker.create_track_task(frame, time_s) for landmarker, frame in pairs])
    else:
        results = [landmarker.track(frame, time_s) for landmarker, frame in pairs]
    elapsed_s = time.perf_counter() - start_s
    if not all(results):
        raise PupilmarkError("--streams: a stream lost the face; pass a --source that shows a face in every frame")
    return elapsed_s


def build_streams_table(results: Sequence[StreamsResult]) -> Table:
    rows: list[list[Cell]] = [
        [
            result.label,
            result.stream_count,
            round(result.total_fps),
            round(result.latency.fps),
            *result.latency.row[:3],
            round(result.unbatched_total_fps),
        ]
        for result in results
    ]
    columns = ["", "streams", "total fps", "fps each", "p50 ms", "p90 ms", "p99 ms", "total fps, unbatched"]
    return Table("Several streams, from one frame of each to all their results", columns, rows, digits=3)
