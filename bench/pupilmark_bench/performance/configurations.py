"""Benchmark configurations (model, backend and thread count), and the measurements of each."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends.selection import list_usable_backends
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.inference.tasks import Task
from pupilmark.landmarker import Landmarker
from pupilmark.model import Model
from pupilmark.results import Face
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_bench.baselines.subjects import PupilmarkAdapter
from pupilmark_bench.evaluation.accuracy import LandmarkAccuracy
from pupilmark_bench.evaluation.box_accuracy import BoxAccuracy
from pupilmark_bench.evaluation.evaluator import evaluate_model
from pupilmark_bench.performance import tegrastats
from pupilmark_bench.performance.latency import Timing, pin_to_cores, time_frames
from pupilmark_bench.performance.startup import measure_startup
from pupilmark_bench.synthetic.clips import FRAME_SECONDS
from pupilmark_dataset.five_points import estimate_face_box
from pupilmark_dataset.labels import ImageAnnotation

FACE_ERROR_MEASURE = "median error, % of the pupil distance"
_STAGE_ROUND_COUNT = 3


class BenchmarkSetup(NamedTuple):
    name: str
    model: Model
    backend: str
    threads: int


class ConfigurationResult(msgspec.Struct):
    model: str
    precision: str
    backend: str
    threads: int
    batch_size: int
    timings: list[Timing]
    """The landmark graph is timed per batch, and the other graphs per batch row."""
    tracking_split_ms: dict[str, float]
    first_frame_ms: float
    start_up_s: float
    peak_mb: float | None
    board: tegrastats.BoardReadings | None
    error: float | None = None
    error_measure: str | None = None

    @property
    def label(self) -> str:
        batch = f", batch {self.batch_size}" * (self.batch_size > 1)
        return f"{self.model}, {self.precision}, {self.backend}, {self.threads} thread{'s' * (self.threads > 1)}{batch}"


def list_setups(models: dict[str, Model], backends: Sequence[str], threads: Sequence[int]) -> Iterator[BenchmarkSetup]:
    """Yield a setup per model and backend, and on the CPU per thread count. Empty `backends` means all usable."""
    for name, model in models.items():
        usable = [backend.name for backend in list_usable_backends(model)]
        # The FP32 baseline has only CPU graphs, so it ignores `backends`.
        for backend in backends if backends and name != "fp32" else usable:
            yield from (
                BenchmarkSetup(name, model, backend, thread_count)
                for thread_count in (threads if backend == "cpu" else threads[:1])
            )


def measure_configuration(setup: BenchmarkSetup, clip: Array, frame_count: int) -> ConfigurationResult:
    """Measure latency over `frame_count` frames of the looped `clip`, board readings and start-up cost."""
    with pin_to_cores(setup.threads), open_landmarker(setup, clip[0]) as landmarker:
        adapter = PupilmarkAdapter(landmarker)
        first_frame = adapter.run_frames(clip[:1]).seconds[0]
        timings = [time_frames(adapter, clip, frame_count, still=still) for still in (False, True)]
        for runner in landmarker.networks.get_runners():
            row_count = 1 if runner.role == "landmarks" else runner.batch_size
            seconds = np.array(list(measure_run_seconds(runner, frame_count))) / row_count
            timings.append(Timing.from_seconds(adapter.name, f"{runner.role} graph", seconds))
        split = _measure_tracking_stages(landmarker, clip)
        board = tegrastats.measure_under_load(lambda: len(adapter.run_frames(clip).seconds))
        options = ["--model", str(setup.model.directory), "--backend", setup.backend, "--threads", str(setup.threads)]
        startup = measure_startup(PORTRAITS[0].path, options)
    network = setup.model.manifest.networks["landmarks"]
    precision, batch_size = network.variants[landmarker.networks.backend.variant].precision, network.input_shape[0]
    identity = setup.name, precision, landmarker.backend, setup.threads, batch_size
    return ConfigurationResult(
        *identity, timings, split, 1000 * float(first_frame), startup.seconds, startup.peak_mb, board
    )


def measure_error(setup: BenchmarkSetup, labels: Sequence[ImageAnnotation]) -> tuple[float, str]:
    """Return the model's error on the faces in `labels`, and the name of its metric."""
    report = evaluate_model(labels, model=setup.model.directory, backend=setup.backend).report
    if isinstance(report, LandmarkAccuracy):
        # The errors of two schemas are not comparable, and the plot has a panel for each metric name.
        schema = setup.model.schema
        return report.median_error, FACE_ERROR_MEASURE + f", {schema.name}" * (schema.names != DEFAULT_SCHEMA.names)
    if isinstance(report, BoxAccuracy):
        return report.mean_error_of_found["all"], "mean error, % of the box's width"
    raise PupilmarkError(f"{labels[0].image}: a close-up of an eye; --data takes labeled faces")


def open_landmarker(
    setup: BenchmarkSetup, first_frame: Array, *, pupils: bool = False, smooth: bool = True
) -> Landmarker:
    """Create the landmarker of `setup`. A model that needs a box is given that of the face in `first_frame`."""
    box = None
    if setup.model.traits.needs_box:
        face_box = _find_face_box(first_frame)
        side = abs(face_box.side)
        box = [face_box.center.real - side / 2, face_box.center.imag - side / 2, side, side]
    return Landmarker(setup.model.directory, setup.backend, setup.threads, box=box, pupils=pupils, smooth=smooth)


def find_face(frame: Array) -> Crop:
    for face in Landmarker(backend="cpu").detect(frame):
        return Crop.from_landmarks(xy_to_points(face.points), face.schema)
    raise PupilmarkError("the first frame of a --source shows no face; pass only videos or images that start with one")


def _find_face_box(frame: Array) -> Crop:
    box = estimate_face_box(find_face(frame))
    return Crop(box.center, abs(box.side))


def _measure_tracking_stages(landmarker: Landmarker, clip: Array) -> dict[str, float]:
    """Return the median milliseconds of a tracked frame before its first graph run, in graph runs, and after."""
    stage_seconds = []
    for _ in range(_STAGE_ROUND_COUNT):
        landmarker.reset()
        for index, frame in enumerate(clip):
            task = landmarker.create_track_task(frame, index * FRAME_SECONDS)
            stage_seconds += landmarker.run_tasks([_time_stages(task)])
    return dict(zip(("crop", "graph", "the rest"), (1000 * np.median(stage_seconds, axis=0)).tolist(), strict=True))


def _time_stages(task: Task[list[Face]]) -> Task[tuple[float, float, float]]:
    """Time the stages within one frame. Timed apart, they would differ in cache state and in the machine's drift."""
    start_s, graph_s = time.perf_counter(), 0.0
    request = next(task)
    crop_s = time.perf_counter() - start_s
    with suppress(StopIteration):
        while True:
            graph_start_s = time.perf_counter()
            outputs = yield request
            graph_s += time.perf_counter() - graph_start_s
            request = task.send(outputs)
    return crop_s, graph_s, time.perf_counter() - start_s - crop_s - graph_s
