"""The analysis of a set of recordings and their stimuli."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from pupilmark.utils.tables import Table, format_tables
from pupilmark_analysis.matching import name_participants
from pupilmark_analysis.quality import EyeSummary, generate_advice, summarize_series
from pupilmark_analysis.records import Recording
from pupilmark_analysis.series import EyeTimeSeries, create_series
from pupilmark_analysis.stimuli import Stimulus
from pupilmark_analysis.timeline import DEFAULT_MAX_GAP_S
from pupilmark_analysis.trials import (
    Epoch,
    Trial,
    average_trials,
    create_unmatched_trial,
    get_subject_name,
    measure_trials,
)

FORMAT_VERSION = 1
_MAX_PRINTED_TRIALS = 40
_EYE_COLUMNS = ["source", "face", "eye", "frames", "measured_percent", "filled_percent", "median_mm", "iris_px"]
_BLINK_COLUMNS = ["blinks_per_minute", "blink_duration_s", "perclos_percent", "visible_percent"]
_MEASURE_COLUMNS = ["baseline_mm", "latency_s", "amplitude_mm", "amplitude_percent", "peak_speed_mm_s", "recovery_75_s"]


class StudyReport(msgspec.Struct):
    format_version: int
    eyes: list[EyeSummary]
    reflexes: list[Trial]
    averages: list[dict[str, Any]]

    def build_tables(self) -> Iterator[Table]:
        yield Table("Eyes", _EYE_COLUMNS, [[getattr(eye, name) for name in _EYE_COLUMNS] for eye in self.eyes])
        rows = [
            [eye.source, eye.face, eye.eye, len(eye.blinks_s), len(eye.long_closures_s)]
            + [getattr(eye, name) for name in _BLINK_COLUMNS]
            for eye in self.eyes
        ]
        yield Table("Blinks", [*_EYE_COLUMNS[:3], "blinks", "long_closures", *_BLINK_COLUMNS], rows)
        if 0 < len(self.reflexes) <= _MAX_PRINTED_TRIALS:
            columns = [*_EYE_COLUMNS[:3], "stimulus_s", *_MEASURE_COLUMNS, "note"]
            rows = [[getattr(trial, name) for name in columns] for trial in self.reflexes]
            yield Table("Light reflexes", columns, rows, 3)
        if self.averages:
            columns = ["participant", "condition", "trials", "valid_trials", *_MEASURE_COLUMNS, "pipr_percent"]
            yield Table("Averages", columns, [[row[name] for name in columns] for row in self.averages], 3)

    def format_lines(self) -> Iterator[str]:
        yield from format_tables(self.build_tables())
        if advice := [f"{eye.participant}: {text}" for eye in self.eyes for text in eye.advice]:
            yield from ["", "Advice", *dict.fromkeys(advice)]


class Subject(NamedTuple):
    """The eyes of one person in one recording."""

    series: list[EyeTimeSeries]
    summaries: list[EyeSummary]
    durations_by_stimulus_s: dict[float, float]


class Study(NamedTuple):
    series: list[EyeTimeSeries]
    """In the order of `report.eyes`."""
    epochs: list[Epoch]
    report: StudyReport

    def list_subjects(self) -> list[Subject]:
        stimuli: dict[tuple[str | None, str], dict[float, float]] = {}
        for trial in self.report.reflexes:
            if trial.stimulus_s is not None:
                stimuli.setdefault((trial.records, trial.source), {})[trial.stimulus_s] = trial.duration_s or 0
        subjects: dict[tuple[Recording, int | None], Subject] = {}
        for series, summary in zip(self.series, self.report.eyes, strict=True):
            new_subject = Subject([], [], stimuli.get((summary.records, summary.source), {}))
            subject = subjects.setdefault((series.recording, series.face), new_subject)
            subject.series.append(series)
            subject.summaries.append(summary)
        return list(subjects.values())


def analyze_study(
    stimuli_by_recording: dict[Recording, list[Stimulus]],
    unmatched_stimuli: Sequence[Stimulus] = (),
    max_gap_s: float = DEFAULT_MAX_GAP_S,
) -> Study:
    """Analyze each recording with its stimuli, which are sorted and on its clock."""
    all_series, summaries, epochs = [], [], []
    for recording, participant in name_participants(stimuli_by_recording).items():
        recording_series = create_series(recording, max_gap_s)
        all_series += recording_series
        for _, eyes in groupby(recording_series, lambda series: series.face):
            subject_summaries = [summarize_series(series, get_subject_name(series, participant)) for series in eyes]
            advice = list(generate_advice(min(subject_summaries, key=lambda summary: summary.measured_percent)))
            summaries += [msgspec.structs.replace(summary, advice=advice) for summary in subject_summaries]
        epochs += measure_trials(recording_series, stimuli_by_recording[recording], participant)
    trials = [*(epoch.trial for epoch in epochs), *map(create_unmatched_trial, unmatched_stimuli)]
    return Study(all_series, epochs, StudyReport(FORMAT_VERSION, summaries, trials, average_trials(trials).to_dicts()))
