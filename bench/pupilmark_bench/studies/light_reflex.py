"""The accuracy of `trace` on synthetic traces and on rendered video (`make bench-reflex`)."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.landmarker import Landmarker
from pupilmark.outputs.record_schema import FORMAT_VERSION, FaceRecord, FrameRecord
from pupilmark.utils.tables import Cell, Table
from pupilmark_analysis.records import read_recordings
from pupilmark_analysis.stimuli import Stimulus
from pupilmark_analysis.study import StudyReport, analyze_study
from pupilmark_bench.synthetic import reflex_traces
from pupilmark_bench.synthetic.rendered_reflex import FPS, SyntheticReflex, render_reflex_frames

_NOISE_LEVELS_MM = (0.01, 0.02, 0.04)
_TRACE_COUNT, _STEADY_TRACE_COUNT, _VIDEO_COUNT = 40, 500, 20
# Minima and maxima of: baseline in mm, constriction as a fraction of it, latency in s, iris diameter in px.
_VIDEO_RANGES = (4.5, 0.25, 0.2, 36), (7, 0.38, 0.3, 64)
_VIDEO_LIMITS = {"amplitude, within 5%": 5, "latency, within 1 frame": 1, "blinks, within 0": 0}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["traces", "steady", "video"]))
@click.option(
    "--development", is_flag=True, help="Use the seeds that settings are chosen on, and not those that are published."
)
def main(parts: tuple[str, ...], development: bool) -> None:
    """Print the tables of PARTS, by default all."""
    studies: dict[str, Callable[[], Table]] = {
        "traces": lambda: score_traces(0 if development else 10_000, include_unseen=not development),
        "steady": lambda: score_steady_traces(0 if development else 10_000),
        "video": lambda: score_videos(0 if development else 100),
    }
    for part in parts or studies:
        click.echo("\n".join([*studies[part]().format_lines(), ""]))


def analyze_records(records: list[FrameRecord], stimulus: Stimulus) -> StudyReport:
    """Analyze `records` as `trace` does, with `stimulus` in each source."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "records.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
        return analyze_study({recording: [stimulus] for recording in read_recordings(path)}).report


def analyze_traces(traces: list[tuple[Array, Array]], stimulus: Stimulus) -> StudyReport:
    """Analyze each pair of times and diameters (mm) as a recording of its own."""
    records = [
        record
        for index, (times, diameters) in enumerate(traces)
        for record in reflex_traces.create_records(str(index), times, diameters)
    ]
    return analyze_records(records, stimulus)


def score_traces(first_seed: int, include_unseen: bool, trace_count: int = _TRACE_COUNT) -> Table:
    groups = {"three onset shapes": reflex_traces.ONSET_SHAPES}
    groups |= {"three unseen shapes": reflex_traces.UNSEEN_ONSET_SHAPES} if include_unseen else {}
    rows: list[list[Cell]] = []
    for name, shapes in groups.items():
        for noise_mm in _NOISE_LEVELS_MM:
            traces = [
                reflex_traces.create_reflex_trace(shape, first_seed + index * trace_count + offset, noise_mm)
                for index, shape in enumerate(shapes.values())
                for offset in range(trace_count)
            ]
            trials = analyze_traces([trace[:2] for trace in traces], Stimulus(reflex_traces.STIMULUS_S, 0)).reflexes
            actual = np.array([(trial.latency_s, trial.amplitude_mm, trial.peak_speed_mm_s) for trial in trials], float)
            expected = np.array([trace[2:] for trace in traces])
            latency_ms = 1000 * np.abs(actual - expected)[:, 0]
            percent_errors = np.nanmedian(100 * np.abs(actual / expected - 1), axis=0)[1:]
            counts = len(traces), int(np.isnan(latency_ms).sum()), int((latency_ms > 40).sum())
            rows.append(
                [f"{name}, {noise_mm} mm", *counts, np.nanmedian(latency_ms), np.nanmax(latency_ms), *percent_errors]
            )
    columns = ["traces", "no latency", "over 40 ms", "latency, ms: median", "worst", "amplitude, %", "peak speed, %"]
    return Table("Errors on traces with drift, at 30 fps", ["shapes, noise", *columns], rows, 1)


def score_steady_traces(first_seed: int, trace_count: int = _STEADY_TRACE_COUNT) -> Table:
    traces = [reflex_traces.create_steady_trace(first_seed + index) for index in range(trace_count)]
    trials = analyze_traces(traces, Stimulus(reflex_traces.STIMULUS_S)).reflexes
    return Table("A steady pupil with a blink", ["trials", "reflexes"], [[len(trials), sum(t.valid for t in trials)]])


def measure_video_errors(seed: int) -> list[list[float]]:
    """Return the signed errors of each eye, in the order of `_VIDEO_LIMITS`."""
    errors = []
    baseline, fraction, latency, iris_px = np.random.default_rng(seed).uniform(*_VIDEO_RANGES)
    reflex, records = SyntheticReflex(baseline, baseline * fraction, latency_s=latency), []
    with Landmarker(backend="cpu", pupils=True) as landmarker:
        for index, frame in enumerate(render_reflex_frames(reflex, iris_px=iris_px, seed=seed)):
            faces = [FaceRecord(id=face.id, eyes=face.eyes) for face in landmarker.track(frame, index / FPS)]
            records.append(FrameRecord(FORMAT_VERSION, str(seed), index, index / FPS, faces=faces))
    report = analyze_records(records, Stimulus(reflex.stimulus_s))
    for eye, trial in zip(report.eyes, report.reflexes, strict=True):
        amplitude, onset = np.array([trial.amplitude_mm, trial.latency_s], float)
        errors.append([100 * (amplitude / reflex.amplitude_mm - 1), FPS * (onset - latency), len(eye.blinks_s) - 1])
    return errors


def score_videos(first_seed: int) -> Table:
    errors = [row for seed in range(first_seed, first_seed + _VIDEO_COUNT) for row in measure_video_errors(seed)]
    rows: list[list[Cell]] = [
        [
            name,
            len(signed),
            int((np.abs(signed) <= limit).sum()),
            *map(float, (np.nanmedian(signed), np.nanmedian(np.abs(signed)), np.nanmax(np.abs(signed)))),
        ]
        for (name, limit), signed in zip(_VIDEO_LIMITS.items(), np.array(errors).T, strict=True)
    ]
    return Table("Rendered video, with one blink", ["error", "eyes", "within", "bias", "median", "worst"], rows)


if __name__ == "__main__":
    main()
