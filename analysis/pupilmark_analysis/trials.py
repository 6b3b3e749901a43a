"""One trial per stimulus and eye, and their averages by participant and condition."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from pupilmark.arrays import Array
from pupilmark_analysis.reflex import BASELINE_S, RECOVERY_WINDOW_S, Response, measure_light_reflex
from pupilmark_analysis.series import EyeTimeSeries
from pupilmark_analysis.stimuli import Stimulus

MIN_STIMULUS_INTERVAL_S = 1.0


class Trial(msgspec.Struct, kw_only=True):
    """One eye's response to one stimulus. `null_reasons` explains each measure that is None."""

    participant: str
    records: str | None = None
    source: str
    face: int | None = None
    eye: str = ""
    trial: int | None = None
    condition: str
    stimulus_s: float | None
    duration_s: float | None
    valid: bool
    reason: str | None
    baseline_mm: float | None = None
    baseline_px: float | None = None
    latency_s: float | None = None
    minimum_mm: float | None = None
    time_to_minimum_s: float | None = None
    amplitude_mm: float | None = None
    amplitude_percent: float | None = None
    peak_speed_mm_s: float | None = None
    peak_speed_percent_s: float | None = None
    mean_speed_mm_s: float | None = None
    dilation_speed_mm_s: float | None = None
    recovery_75_s: float | None = None
    pipr_mm: float | None = None
    pipr_percent: float | None = None
    baseline_difference_mm: float | None = None
    latency_difference_s: float | None = None
    amplitude_difference_percent: float | None = None
    note: str = ""
    null_reasons: dict[str, str] = {}


MEASURE_COLUMNS = Trial.__struct_fields__[Trial.__struct_fields__.index("baseline_mm") : -2]
_DIFFERENCE_COLUMNS = {
    column: column.replace("_difference", "") for column in MEASURE_COLUMNS if "_difference" in column
}
_MEASURE_AND_UNIT_BY_COLUMN = {
    column: next(
        (column.removesuffix(f"_{unit}"), unit.partition("_")[0])
        for unit in ("mm_s", "percent_s", "mm", "px", "percent", "s")
        if column.endswith(f"_{unit}")
    )
    for column in MEASURE_COLUMNS
    if column not in _DIFFERENCE_COLUMNS
}


class Epoch(NamedTuple):
    """A trial with its sizes."""

    trial: Trial
    times: Array
    """Seconds from the stimulus."""
    change_percent: Array
    """The change from the baseline, with short gaps filled; NaN in the others, and everywhere without a baseline."""


def measure_trials(all_series: Sequence[EyeTimeSeries], stimuli: Sequence[Stimulus], participant: str) -> list[Epoch]:
    """Measure each of one recording's sorted `stimuli` in each of its series."""
    times = np.array([*(stimulus.time_s for stimulus in stimuli if not math.isnan(stimulus.time_s)), math.inf])
    epochs = []
    for _, group in groupby(all_series, lambda series: series.face):
        eyes = list(group)
        name = get_subject_name(eyes[0], participant)
        for number, stimulus in enumerate(stimuli, 1):
            next_s = float(times[min(int(np.searchsorted(times, stimulus.time_s, "right")), len(times) - 1)])
            subject_epochs = [_measure_trial(series, stimulus, next_s, name, number) for series in eyes]
            _set_differences([epoch.trial for epoch in subject_epochs])
            epochs += subject_epochs
    return epochs


def get_subject_name(series: EyeTimeSeries, participant: str) -> str:
    """Name anyone but the main subject apart, so that a bystander is never averaged with the participant."""
    return participant if series.is_main_subject else f"{participant} (face {series.face})"


def create_unmatched_trial(stimulus: Stimulus) -> Trial:
    response = Response().invalidate("no_recording", "none of the records is of this source")
    return _create_trial(stimulus, response, "mm", participant=stimulus.participant, source=stimulus.source)


def _measure_trial(series: EyeTimeSeries, stimulus: Stimulus, next_s: float, participant: str, number: int) -> Epoch:
    timeline, recording, onset_s = series.timeline, series.recording, stimulus.time_s
    end_s = min(next_s, onset_s + (stimulus.duration_s or 0) + RECOVERY_WINDOW_S)
    window = slice(*np.searchsorted(timeline.times, [onset_s - BASELINE_S, end_s]))
    sizes, unit = series.select_sizes(window)
    times = timeline.times[window] - onset_s
    response = measure_light_reflex(times, sizes.measured[window], stimulus.duration_s, timeline.max_step_s)
    first_s, last_s = recording.time_range_s
    if math.isnan(onset_s):
        response = Response().invalidate("no_onset", "the stimulus has no time")
    elif not first_s <= onset_s <= last_s:
        explanation = f"the recording is from {first_s:g} to {last_s:g} s"
        response = Response().invalidate("outside_recording", explanation)
    elif response.reason and next_s - onset_s < MIN_STIMULUS_INTERVAL_S:
        response.invalidate("overlap", f"the next stimulus follows after {next_s - onset_s:.2f} s")
    elif response.reason in ("no_baseline", "no_data"):
        around = slice(*np.searchsorted(timeline.times, [onset_s - BASELINE_S, onset_s + 2]))
        if len(causes := series.samples["reason"][around].drop_nulls().cast(pl.String).mode().sort()):
            response.invalidate(response.reason, f"{response.null_reasons['latency']} ({causes[0]})")

    keys = {"records": str(recording.path), "source": recording.source, "face": series.face, "eye": series.eye}
    trial = _create_trial(stimulus, response, unit, participant=participant, trial=number, **keys)
    baseline_px = series.pixels.measured[window][times <= 0]
    if "baseline" in response.values and np.isfinite(baseline_px).any():
        trial.baseline_px = float(np.nanmedian(baseline_px))
        trial.null_reasons.pop("baseline_px", None)
    change_percent = 100 * (sizes.filled[window] / response.values.get("baseline", np.nan) - 1)
    return Epoch(trial, times.astype(np.float32), change_percent.astype(np.float32))


def _create_trial(stimulus: Stimulus, response: Response, size_unit: str, **keys: Any) -> Trial:
    """Convert the `response`, which is in `size_unit`, to the units of the columns."""
    values: dict[str, Any] = {}
    null_reasons = {}
    for column, (measure, unit) in _MEASURE_AND_UNIT_BY_COLUMN.items():
        if measure not in response.values:
            null_reasons[column] = response.null_reasons[measure]
        elif unit in ("mm", "px") and unit != size_unit:
            null_reasons[column] = "no sizes in millimeters" if unit == "mm" else "no sizes in pixels"
        else:
            values[column] = response.values[measure] * (100 / response.values["baseline"] if unit == "percent" else 1)
    notes = [text for column, text in null_reasons.items() if column != "baseline_px"]
    return Trial(
        condition=stimulus.condition,
        stimulus_s=None if math.isnan(stimulus.time_s) else stimulus.time_s,
        duration_s=stimulus.duration_s,
        valid=response.reason is None,
        reason=response.reason,
        note="; ".join(dict.fromkeys(notes)),
        null_reasons=null_reasons | dict.fromkeys(_DIFFERENCE_COLUMNS, "not measured in both eyes"),
        **keys,
        **values,
    )


def _set_differences(trials: list[Trial]) -> None:
    """Give both eyes' `trials` of one stimulus the right eye's measures minus the left's."""
    by_eye = {trial.eye: trial for trial in trials}
    for column, measure_column in _DIFFERENCE_COLUMNS.items():
        right, left = (getattr(by_eye.get(side), measure_column, None) for side in ("right", "left"))
        if right is not None and left is not None:
            for trial in trials:
                setattr(trial, column, right - left)
                del trial.null_reasons[column]


def create_trial_frame(trials: Sequence[Trial]) -> pl.DataFrame:
    schema: dict[str, Any] = dict.fromkeys(Trial.__struct_fields__[:-1], pl.String)
    schema |= dict.fromkeys(["stimulus_s", "duration_s", *MEASURE_COLUMNS], pl.Float64)
    schema |= {"face": pl.Int64, "trial": pl.Int64, "valid": pl.Boolean}
    return pl.DataFrame([msgspec.structs.astuple(trial)[:-1] for trial in trials], schema, orient="row")


def average_trials(trials: Sequence[Trial]) -> pl.DataFrame:
    """Return each measure's mean, standard deviation and count over the valid trials of a participant and condition.

    The two eyes of a trial are not independent, so they are averaged first.
    """
    keys, is_valid = ["participant", "condition"], pl.col("valid")
    stimuli = (
        create_trial_frame([trial for trial in trials if trial.records is not None])
        .group_by(*keys, "records", "source", "trial", maintain_order=True)
        .agg(pl.col(MEASURE_COLUMNS).filter(is_valid).mean(), is_valid.any())
    )
    statistics = [
        statistic
        for column in map(pl.col, MEASURE_COLUMNS)
        for statistic in (column.mean(), column.std().name.suffix("_sd"), column.count().name.suffix("_n"))
    ]
    counts = pl.len().alias("trials"), is_valid.sum().alias("valid_trials")
    return stimuli.group_by(keys, maintain_order=True).agg(*counts, *statistics)
