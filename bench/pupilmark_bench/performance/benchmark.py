"""Runs the benchmark: each model on each usable backend, and the comparison with the peers."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

import cv2
import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends import hardware
from pupilmark.backends.selection import BACKENDS
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.log import log
from pupilmark.sources.factory import create_sources
from pupilmark.utils.tables import Cell, Table, format_tables
from pupilmark_bench.baselines.peer_accuracy import PeerAccuracy, measure_peer_accuracy
from pupilmark_bench.baselines.subjects import EXTERNAL_PEERS, PeerAdapter, PupilmarkAdapter
from pupilmark_bench.evaluation.evaluator import read_evaluation_labels
from pupilmark_bench.performance.comparison import SpeedRatio, build_tables, compare_speeds, get_subject_name
from pupilmark_bench.performance.configurations import (
    BenchmarkSetup,
    ConfigurationResult,
    measure_configuration,
    measure_error,
    open_landmarker,
)
from pupilmark_bench.performance.latency import CAN_PIN, Timing, pin_to_cores
from pupilmark_bench.performance.layers import LayerProfile, profile_layers
from pupilmark_bench.performance.steadiness import Steadiness, measure_steadiness, render_blink_clips
from pupilmark_bench.performance.streams import StreamsResult, build_streams_table, measure_streams
from pupilmark_bench.synthetic.clips import read_video_clip, render_swaying_clip
from pupilmark_dataset.labels import FaceAnnotation, ImageAnnotation, filter_by_type
from pupilmark_dataset.loading import read_labels

FORMAT_VERSION = 2
_TIMING_COLUMNS = ["p50 ms", "p90 ms", "p99 ms", "fps"]


class BenchmarkReport(msgspec.Struct):
    format_version: int
    hardware: str
    versions: dict[str, str]
    power_mode: str | None
    pinned: bool
    frames: str
    labeled: int = msgspec.field(name="labelled")
    """The number of labeled faces that the errors were measured on."""
    configurations: list[ConfigurationResult]
    interleaved_timings: list[Timing] = msgspec.field(name="in_turns")
    """Timings of each model's first configuration and of the peers, interleaved on the same frames."""
    steadiness: list[Steadiness]
    speed_ratios: list[SpeedRatio] = []
    """One for each of `interleaved_timings`. Optional, because version 0.1.0 reports lack it."""
    peer_accuracy: list[PeerAccuracy] = []
    streams: list[StreamsResult] = []
    layers: list[LayerProfile] = []

    @property
    def heading(self) -> str:
        return self.hardware + (f", power mode {self.power_mode}" if self.power_mode else "")

    def build_tables(self) -> Iterator[Table]:
        configurations = self.configurations
        for stage in dict.fromkeys(
            timing.stage for configuration in configurations for timing in configuration.timings
        ):
            rows: list[list[Cell]] = [
                [
                    configuration.label,
                    *timing.row[:3],
                    round(timing.fps * (configuration.batch_size if stage == "landmarks graph" else 1)),
                ]
                for configuration in configurations
                for timing in configuration.timings
                if timing.stage == stage
            ]
            title = (
                f"{stage.capitalize()}, alone"
                if "graph" in stage
                else f"{stage.capitalize()}, from a frame to its result"
            )
            yield Table(title, ["", *_TIMING_COLUMNS], rows, digits=3)
        rows = [
            [configuration.label, *configuration.tracking_split_ms.values(), configuration.first_frame_ms]
            for configuration in configurations
        ]
        yield Table("Tracking by stage, ms", ["", *configurations[0].tracking_split_ms, "first frame"], rows, digits=3)
        yield Table(
            "Start-up of `pupilmark run`",
            ["", "start-up s", "peak MB"],
            [
                [configuration.label, configuration.start_up_s, configuration.peak_mb]
                for configuration in configurations
            ],
        )
        yield from (profile.build_table() for profile in self.layers)
        if self.streams:
            yield build_streams_table(self.streams)
        if self.labeled:
            rows = [
                [configuration.label, configuration.error, configuration.error_measure]
                for configuration in configurations
            ]
            yield Table(f"Accuracy, on {self.labeled} faces", ["", "error", "measure"], rows, digits=3)
        if rows := [
            [configuration.label, *msgspec.structs.astuple(configuration.board)]
            for configuration in configurations
            if configuration.board
        ]:
            yield Table("Board readings while tracking", ["", "CPU MHz", "GPU MHz", "max C", "W", "mJ per frame"], rows)
        if rows := [list(msgspec.structs.astuple(peer)) for peer in self.peer_accuracy]:
            columns = ["", "training faces", "median error", "90th percentile", "missed %", "failed %", ""]
            yield Table("The peers on the same faces, with their points mapped to ours", columns, rows, digits=3)
        if self.speed_ratios:
            yield from build_tables(self.interleaved_timings, self.speed_ratios)
        if self.steadiness:
            columns = ["", "jitter", "frame to frame", "lag, frames", "nose in a blink", "brows in a blink"]
            yield Table(
                "Steadiness, % of the interpupillary distance",
                columns,
                list(map(msgspec.structs.astuple, self.steadiness)),
                3,
            )

    def format_lines(self) -> Iterator[str]:
        yield self.heading
        yield ", ".join(f"{name} {number}" for name, number in self.versions.items())
        yield f"{self.frames}; {'pinned to as many cores as threads' if self.pinned else 'not pinned'}\n"
        yield from format_tables(self.build_tables())


def run_benchmark(
    setups: Sequence[BenchmarkSetup],
    frames: int = 1000,
    sources: Sequence[str] = (),
    labels: Sequence[ImageAnnotation] = (),
    peers: Sequence[tuple[Path, str]] = (),
    steadiness: bool = False,
    *,
    resize: bool = False,
    data_directories: Sequence[Path] = (),
    stream_counts: Sequence[int] = (),
    layers: bool = False,
) -> BenchmarkReport:
    """Measure each configuration, and compare the models with the peers.

    Args:
        setups: The combinations of model, backend and thread count.
        frames: The number of timed runs of each stage.
        sources: Videos or images. Each setup is timed on the first, and the interleaved comparison uses all. The
            default is a rendered clip.
        labels: Labeled faces on which to measure each model's error, in the default schema.
        peers: Pairs of a Python interpreter and a name in `PEERS`.
        steadiness: Whether to measure jitter and lag.
        resize: Whether to scale and crop `sources` to 640x480.
        data_directories: The directories of `labels`. Peers are scored only if these also hold training faces.
        stream_counts: The numbers of concurrent streams with which to time each setup.
        layers: Whether to profile each graph by layer.

    Raises:
        PupilmarkError: A peer cannot be started, or a source does not show a face throughout.
    """
    other_schemas = {setup.model.schema for setup in setups if not setup.model.traits.needs_box} - {DEFAULT_SCHEMA}
    labels_by_schema = {schema: read_evaluation_labels(data_directories, schema) for schema in other_schemas if labels}
    videos = create_sources(sources) if sources else []
    clips = [read_video_clip(video, resize=resize) for video in videos] or [render_swaying_clip()]
    sizes = " and ".join(dict.fromkeys(f"{clip.shape[2]}x{clip.shape[1]}" for clip in clips))
    names = ", ".join(Path(video.name).name for video in videos) or "a swaying portrait"
    description = f"{sizes} RGB frames of {names}"
    report = BenchmarkReport(
        FORMAT_VERSION,
        hardware.get_hardware_name(),
        {},
        hardware.get_power_mode(),
        CAN_PIN,
        description,
        len(labels),
        [],
        [],
        [],
    )

    first_setups = _get_first_setups(setups)
    with pin_to_cores(first_setups[0].threads), ExitStack() as stack:
        adapters = [stack.enter_context(closing(PeerAdapter(*peer))) for peer in peers]
        if adapters or len(first_setups) > 1:
            report.interleaved_timings, report.speed_ratios = compare_speeds(first_setups, adapters, clips, frames)
        if steadiness:
            report.steadiness = _compare_steadiness(first_setups, adapters[:1], clips[0][0])
        external_peers = [peer for peer, (_, tool) in zip(adapters, peers, strict=True) if tool in EXTERNAL_PEERS]
        if external_peers and labels:
            report.peer_accuracy = _score_peers(
                external_peers, filter_by_type(FaceAnnotation, labels), data_directories
            )

    errors = {}
    for setup in setups:
        report.configurations.append(configuration := measure_configuration(setup, clips[0], frames))
        report.streams += [
            measure_streams(setup, configuration.label, clips[0], frames, count) for count in stream_counts
        ]
        log.info(f"timed {configuration.label}")
        if labels:
            if (key := (setup.name, setup.backend)) not in errors:
                errors[key] = measure_error(setup, labels_by_schema.get(setup.model.schema, labels))
            configuration.error, configuration.error_measure = errors[key]
    if layers:
        resolved_setups = [  # "auto" is replaced by the backend that it selected
            setup._replace(backend=configuration.backend)
            for setup, configuration in zip(setups, report.configurations, strict=True)
        ]
        report.layers = profile_layers(resolved_setups, frames)
    report.versions = _get_versions(report.configurations)
    return report


def _get_first_setups(setups: Sequence[BenchmarkSetup]) -> list[BenchmarkSetup]:
    """Return the first setup of each model, with the default model first."""
    setup_by_model: dict[str, BenchmarkSetup] = {}
    for setup in setups:
        setup_by_model.setdefault(setup.name, setup)
    return sorted(setup_by_model.values(), key=lambda setup: setup.name != "default")


def _compare_steadiness(
    first_setups: Sequence[BenchmarkSetup], peers: Sequence[PeerAdapter], first_frame: Array
) -> list[Steadiness]:
    setups = [setup for setup in first_setups if setup.model.schema.names == DEFAULT_SCHEMA.names]
    for setup in first_setups:
        if setup not in setups and not setup.model.traits.needs_box:
            log.warning(f"--steadiness: skipped {setup.name}, since it is measured on the 17 default landmarks")
    with ExitStack() as stack:
        subjects = [
            PupilmarkAdapter(
                stack.enter_context(open_landmarker(setup, first_frame, smooth=smooth)),
                get_subject_name(setup.name) + option,
            )
            for setup in setups
            for smooth, option in ((True, ""), (False, " --no-smooth"))
        ]
        return measure_steadiness([*subjects, *peers], render_blink_clips())


def _score_peers(
    peers: Sequence[PeerAdapter], test: Sequence[FaceAnnotation], directories: Sequence[Path]
) -> list[PeerAccuracy]:
    test_images = {face.image for face in test}
    faces = [face for directory in directories for face in filter_by_type(FaceAnnotation, read_labels(directory))]
    training = [face for face in faces if not face.is_test and face.image not in test_images]
    if not training:
        log.warning("the peers are not scored: --data has no training faces on which to map their points to ours")
        return []
    return [measure_peer_accuracy(peer, training, test) for peer in peers]


def _get_versions(configurations: Sequence[ConfigurationResult]) -> dict[str, str]:
    versions = {"pupilmark": version("pupilmark"), "Python": platform.python_version(), "NumPy": np.__version__}
    versions["OpenCV"] = cv2.__version__
    versions |= {
        f"{configuration.backend}:": BACKENDS[configuration.backend].get_version_string()
        for configuration in configurations
    }
    if jetpack := hardware.get_jetpack_version():
        versions["Jetson Linux"] = jetpack[1]
    return versions
