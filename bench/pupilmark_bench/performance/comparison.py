"""Times the models and the peers interleaved, on the same frames.

Machine speed varies over time, and so does the ratio between two programs. Each ratio is therefore computed within a
round, in which every subject runs the same clip, and the median over the rounds is reported.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.geometry.crop import Crop
from pupilmark.inference.eye_prediction import MIN_IRIS_PX
from pupilmark.landmarker import Landmarker
from pupilmark.log import log
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.baselines.subjects import BenchmarkSubject, PupilmarkAdapter, RunResult
from pupilmark_bench.performance.configurations import BenchmarkSetup, find_face, open_landmarker
from pupilmark_bench.performance.latency import Timing
from pupilmark_bench.synthetic import clips

TRACKING, SINGLE_IMAGE = "tracking", "single image"
_PUPILS_STAGE, _PUPILS_ENLARGED_STAGE, _PUPILS_RENDERED_STAGE = (
    f"tracking with --pupils{frames}" for frames in ("", ", faces enlarged", ", rendered eyes")
)
_EMPTY_STAGE, _EMPTY_PANNING_STAGE = "empty 1080p frame", "empty 1080p frame, camera panning"
_WARM_UP_FRAMES = 10
_SINGLE_IMAGE_STRIDE = 4  # the slowest peer takes 30 times as long for an image as for a tracked frame
_MAX_ENLARGEMENT = 2.5


class SpeedRatio(msgspec.Struct):
    """The relative speed of one subject at one stage. Frames with an incorrect result are excluded."""

    stage: str
    subject: str = msgspec.field(name="contender")
    reference: str
    round_ratios: list[float]
    """Per round: reference latency / subject latency. For an empty frame: its latency / the tracking latency."""
    counted_percent: float
    """Percentage of frames with a correct result: a detected face or, for an empty frame, none."""
    large_iris_percent: float | None = None
    """Percentage of eyes whose iris is large enough for the full pupil measurement to run."""
    sized_percent: float | None = None


class _SubjectRun(NamedTuple):
    """One subject's result at one stage of one round."""

    result: RunResult
    counted: Array
    """(frames,) bool: whether each frame's result is correct."""

    @property
    def median_seconds(self) -> float:
        return float(np.median(self.result.seconds[self.counted])) if self.counted.mean() >= 0.5 else math.nan


_Round = dict[tuple[str, str], _SubjectRun]
"""Keyed by stage and subject name."""


def get_subject_name(model_name: str) -> str:
    return f"pupilmark {model_name}"


def compare_speeds(
    setups: Sequence[BenchmarkSetup], peers: Sequence[BenchmarkSubject], videos: Sequence[Array], frame_count: int
) -> tuple[list[Timing], list[SpeedRatio]]:
    """Time about `frame_count` tracked frames for each subject, spread evenly over `videos`.

    The reference is the first peer or, with none, the first setup.
    """
    clip_length = min(frame_count, clips.CLIP_FRAMES)
    rounds_per_video = math.ceil(frame_count / (clip_length * len(videos)))
    has_eye_network = any(setup.model.has_network("eye") for setup in setups)
    rendered = {_PUPILS_RENDERED_STAGE: clips.render_measurable_eyes_clip(clip_length)} if has_eye_network else {}
    rounds: list[_Round] = []
    for video in videos:
        stages = _prepare_stages(video[:clip_length], find_face(video[0])) | rendered
        with ExitStack() as stack:
            subjects = _open_subjects(stack, setups, peers, video[0])
            for _ in range(rounds_per_video):
                rounds.append(
                    {
                        (stage, subject.name): _run_stage(stage, subject, frames)
                        for stage, frames in stages.items()
                        for subject in subjects[stage]
                    }
                )
                log.info(f"timed round {len(rounds)} of {rounds_per_video * len(videos)}")
    return _summarize_rounds(rounds, peers[0].name if peers else get_subject_name(setups[0].name))


def _prepare_stages(video: Array, face: Crop) -> dict[str, Array]:
    stages = {TRACKING: video, SINGLE_IMAGE: video[::_SINGLE_IMAGE_STRIDE], _PUPILS_STAGE: video}
    if 1 < clips.MEASURABLE_FACE_SIDE_PX / abs(face.side) <= _MAX_ENLARGEMENT:
        stages[_PUPILS_ENLARGED_STAGE] = clips.enlarge_face(video, face)
    empty = {_EMPTY_STAGE: 0, _EMPTY_PANNING_STAGE: 12}
    return stages | {stage: clips.render_empty_clip(video, face, pan_px) for stage, pan_px in empty.items()}


def _open_subjects(
    stack: ExitStack, setups: Sequence[BenchmarkSetup], peers: Sequence[BenchmarkSubject], first_frame: Array
) -> Mapping[str, list[BenchmarkSubject]]:
    """Return the subjects of each stage. `stack` closes their landmarkers."""

    def create_adapter(setup: BenchmarkSetup, landmarker: Landmarker) -> BenchmarkSubject:
        return PupilmarkAdapter(stack.enter_context(landmarker), get_subject_name(setup.name))

    trackers = [create_adapter(setup, open_landmarker(setup, first_frame)) for setup in setups]
    search_subjects = [
        tracker for tracker, setup in zip(trackers, setups, strict=True) if setup.model.has_network("search")
    ]
    pupil_subjects = [
        create_adapter(setup, open_landmarker(setup, first_frame, pupils=True))
        for setup in setups
        if setup.model.has_network("eye")
    ]
    groups = {
        (TRACKING, SINGLE_IMAGE): [*trackers, *peers],
        (_PUPILS_STAGE, _PUPILS_ENLARGED_STAGE, _PUPILS_RENDERED_STAGE): [*pupil_subjects, *peers[:1]]
        if pupil_subjects
        else [],
        (_EMPTY_STAGE, _EMPTY_PANNING_STAGE): search_subjects,
    }
    return {stage: group for stages, group in groups.items() for stage in stages}


def _run_stage(stage: str, subject: BenchmarkSubject, frames: Array) -> _SubjectRun:
    still = stage == SINGLE_IMAGE
    # Reversed, so that the last warm-up frame is adjacent to the first timed frame.
    subject.run_frames(frames[1 if still else _WARM_UP_FRAMES : 0 : -1], still=still, restart=True)
    result = subject.run_frames(frames, still=still)
    return _SubjectRun(result, np.isnan(result.points[:, 0]) == (stage in (_EMPTY_STAGE, _EMPTY_PANNING_STAGE)))


def _summarize_rounds(rounds: Sequence[_Round], reference: str) -> tuple[list[Timing], list[SpeedRatio]]:
    runs_by_key: dict[tuple[str, str], list[_SubjectRun]] = defaultdict(list)
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for round_runs in rounds:
        for (stage, name), run in round_runs.items():
            runs_by_key[stage, name].append(run)
            if stage in (_EMPTY_STAGE, _EMPTY_PANNING_STAGE):
                ratios[stage, name].append(run.median_seconds / round_runs[TRACKING, name].median_seconds)
            elif (stage, reference) in round_runs:
                ratios[stage, name].append(round_runs[stage, reference].median_seconds / run.median_seconds)

    timings, results = [], []
    for (stage, name), runs in runs_by_key.items():
        counted = np.concatenate([run.counted for run in runs])
        if not counted.any():
            log.warning(f"{name} has no time for the stage {stage!r}: its result was wrong on every frame")
            continue
        timings.append(Timing.from_seconds(name, stage, np.concatenate([run.result.seconds for run in runs])[counted]))
        finite = [ratio for ratio in ratios[stage, name] if math.isfinite(ratio)]
        is_empty = stage in (_EMPTY_STAGE, _EMPTY_PANNING_STAGE)
        results.append(SpeedRatio(stage, name, name if is_empty else reference, finite, 100 * float(counted.mean())))
        if eyes := [eye for run in runs for eye in run.result.eyes if "reason" in eye]:
            is_large = [(eye["iris_diameter_px"] or 0) >= MIN_IRIS_PX for eye in eyes]
            results[-1].large_iris_percent = 100 * float(np.mean(is_large))
            results[-1].sized_percent = 100 * float(np.mean([eye["reason"] is None for eye in eyes]))
    return timings, results


def build_tables(timings: Sequence[Timing], ratios: Sequence[SpeedRatio]) -> Iterator[Table]:
    """Yield one table for each stage. `timings` and `ratios` come from `compare_speeds`."""
    for stage in dict.fromkeys(ratio.stage for ratio in ratios):
        pairs = [(timing, ratio) for timing, ratio in zip(timings, ratios, strict=True) if ratio.stage == stage]
        has_eyes = any(ratio.sized_percent is not None for _, ratio in pairs)
        rows: list[list[Cell]] = []
        for timing, ratio in pairs:
            spread = np.percentile(ratio.round_ratios, [50, 0, 100]).tolist() if ratio.round_ratios else [None] * 3
            rows.append([ratio.subject, *timing.row[:3], *spread, len(ratio.round_ratios), ratio.counted_percent])
            rows[-1] += [ratio.large_iris_percent, ratio.sized_percent] * has_eyes
        is_empty = stage in (_EMPTY_STAGE, _EMPTY_PANNING_STAGE)
        unit = "tracked frames" if is_empty else f"times as fast as {pairs[0][1].reference}"
        columns = ["", "p50 ms", "p90 ms", "p99 ms", "ratio", "min", "max", "rounds", "frames counted %"]
        yield Table(
            f"Interleaved: {stage}; the ratio is {unit}", columns + ["large iris %", "sized %"] * has_eyes, rows
        )
