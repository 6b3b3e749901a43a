"""The summary of one eye's series: coverage, blinks, and advice on how to record it better."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import polars as pl

from pupilmark.arrays import Array
from pupilmark.inference.eye_prediction import MIN_IRIS_PX
from pupilmark_analysis.cleaning import REJECTION_REASONS
from pupilmark_analysis.record_parsers import NOT_REQUESTED_REASON
from pupilmark_analysis.series import NO_FACE_REASON, EyeTimeSeries

_GOOD_IRIS_PX = 40
_MIN_FPS = 24
_MIN_ADVICE_PERCENT = 10
_ADVICE_BY_REASON = {
    NO_FACE_REASON: "has no face: keep the subject in the frame, facing the camera",
    "missing_frames": "has no frames: check the camera's connection, and the load on the computer",
    "not_visible": "shows no eye that can be judged: remove dark glasses, light the eyes, and face the camera",
    "covered": "has the pupil under an eyelid: lower the camera, and ask the subject to open the eyes wide",
    "low_contrast": "has too little contrast at the pupil's edge: use infrared light, above all for a dark iris",
    "unclear": "has an unclear pupil: focus on the iris, add light, and move reflections off the pupil's edge",
    "speed_outlier": "has sizes that jump: steady the head, and move reflections off the pupil's edge",
    "out_of_range": "has sizes outside 1 to 10 mm: check --iris-mm or --mm-per-pixel",
}


class EyeSummary(msgspec.Struct, kw_only=True):
    """Percentages are of the whole recording's time, including absences and missing frames."""

    participant: str
    records: str
    source: str
    face: int | None
    face_ids: list[int]
    eye: str
    frames: int
    duration_s: float
    fps: float
    measured_percent: float
    filled_percent: float
    lost_percent: dict[str, float]
    """The time without a measured size, by reason."""
    unit: str
    median_mm: float | None
    median_px: float | None
    iris_px: float | None
    visible_percent: float
    blinks_s: list[tuple[float, float]]
    blinks_per_minute: float | None
    blink_duration_s: float | None
    perclos_percent: float | None
    long_closures_s: list[tuple[float, float]]
    settings: dict[str, Any]
    advice: list[str] = []
    """For the subject's worse eye."""


def get_reasons(series: EyeTimeSeries) -> pl.Series:
    """Return why each frame has no measured size: the record's reason, or else the cleaning's. Null if it has one."""
    names = pl.Series([None, *REJECTION_REASONS], dtype=pl.Categorical)
    return series.samples["reason"].fill_null(names.gather(series.select_sizes()[0].rejections))


def _compute_median(values: Array) -> float | None:
    return float(np.nanmedian(values)) if np.isfinite(values).any() else None


def summarize_series(series: EyeTimeSeries, participant: str) -> EyeSummary:
    timeline, closures, recording = series.timeline, series.closures, series.recording
    first_s, last_s = recording.time_range_s
    duration_s = last_s - first_s + timeline.interval_s
    percents, (sizes, unit) = 100 * timeline.durations_s / duration_s, series.select_sizes()

    lost = pl.DataFrame({"reason": get_reasons(series), "percent": percents}).filter(np.isnan(sizes.measured))
    lost = lost.group_by("reason").sum().with_columns(pl.col("reason").cast(pl.String).fill_null("no_millimeters"))
    lost_percent = dict(lost.rows())
    span_percent = 100 * timeline.duration_s / duration_s
    lost_percent["missing_frames"] = span_percent - float(percents.sum())
    lost_percent[NO_FACE_REASON] = lost_percent.get(NO_FACE_REASON, 0) + 100 - span_percent
    blink_durations_s = np.diff(closures.blinks_s).ravel()
    return EyeSummary(
        participant=participant,
        records=str(recording.path),
        source=recording.source,
        face=series.face,
        face_ids=series.samples["face_id"].drop_nulls().unique(maintain_order=True).to_list(),
        eye=series.eye,
        frames=len(timeline.times),
        duration_s=duration_s,
        fps=1 / timeline.interval_s,
        measured_percent=round(float(percents[~np.isnan(sizes.measured)].sum()), 6),
        filled_percent=float(percents[sizes.interpolated_mask].sum()),
        lost_percent={
            reason: percent
            for reason, percent in sorted(lost_percent.items(), key=lambda item: (-item[1], item[0]))
            if percent > 1e-4
        },
        unit=unit,
        median_mm=_compute_median(series.millimeters.measured),
        median_px=_compute_median(series.pixels.measured),
        iris_px=_compute_median(series.get_column("iris_diameter_px")),
        visible_percent=round(100 * closures.visible_s / duration_s, 6),
        blinks_s=list(map(tuple, closures.blinks_s.tolist())),
        blinks_per_minute=60 * len(blink_durations_s) / closures.visible_s if closures.visible_s else None,
        blink_duration_s=float(blink_durations_s.mean()) if len(blink_durations_s) else None,
        perclos_percent=closures.perclos_percent,
        long_closures_s=list(map(tuple, closures.long_closures_s.tolist())),
        settings=recording.provenance,
    )


def generate_advice(summary: EyeSummary) -> Iterator[str]:
    if NOT_REQUESTED_REASON in summary.lost_percent:
        yield "the records have no pupil sizes, so only blinks are measured: for sizes, use `pupilmark run --pupils`"
    iris_px = summary.iris_px
    if iris_px and (iris_px < MIN_IRIS_PX or summary.lost_percent.get("too_small", 0) >= _MIN_ADVICE_PERCENT):
        required = f"{iris_px / MIN_IRIS_PX:.0%} of the distance at most, and " if iris_px < MIN_IRIS_PX else ""
        yield (
            f"the iris is {iris_px:.0f} pixels wide, and a pupil size needs {MIN_IRIS_PX}: sit at {required}"
            f"{min(iris_px / _GOOD_IRIS_PX, 1):.0%} of the distance for the recommended {_GOOD_IRIS_PX} pixels, "
            f"or zoom in {max(_GOOD_IRIS_PX / iris_px, 1):.1f} times"
        )
    for reason, percent in summary.lost_percent.items():
        if percent >= _MIN_ADVICE_PERCENT and reason in _ADVICE_BY_REASON:
            yield f"{percent:.0f}% of the recording {_ADVICE_BY_REASON[reason]}"
    if summary.unit == "px":
        yield (
            "most sizes have no millimeters, so changes are measured in pixels, which vary with distance: "
            "fix the head, and show the iris's edge or use `pupilmark run --mm-per-pixel`"
        )
    if summary.fps < _MIN_FPS:
        yield f"at {summary.fps:.0f} fps, latencies are coarse and blinks are missed: record at 30 or more"
