"""The CSV tables of `trace`: samples, trials and averages."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from pupilmark.outputs.records import escape_formula
from pupilmark.utils.atomic_write import atomic_path
from pupilmark_analysis.quality import get_reasons
from pupilmark_analysis.series import EyeTimeSeries
from pupilmark_analysis.study import FORMAT_VERSION, Study
from pupilmark_analysis.timeline import TIME_TOLERANCE_S
from pupilmark_analysis.trials import average_trials, create_trial_frame

_BATCH_ROWS = 50_000


def write_sample_table(path: Path, study: Study) -> None:
    """Write one row per eye and frame."""
    frames = (
        _create_sample_frame(series, summary.participant)
        for series, summary in zip(study.series, study.report.eyes, strict=True)
    )
    _write_frames(path, frames)


def write_trial_table(path: Path, study: Study) -> None:
    """Write one row per stimulus and eye."""
    _write_frames(path, [_round_floats(create_trial_frame(study.report.reflexes))])


def write_average_table(path: Path, study: Study) -> None:
    """Write one row per participant and condition."""
    _write_frames(path, [_round_floats(average_trials(study.report.reflexes))])


def _round_floats(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.Float64).round(4))


def _create_sample_frame(series: EyeTimeSeries, participant: str) -> pl.DataFrame:
    starts_s, ends_s = series.closures.blinks_s.T
    return series.samples.select(
        pl.lit(series.recording.source).alias("source"),
        pl.lit(series.face, pl.Int64).alias("face"),
        pl.lit(series.eye).alias("eye"),
        *("frame", "time_s", "captured_at"),
        pl.Series("diameter_mm", series.millimeters.filled.round(4), nan_to_null=True),
        pl.Series("filled", series.select_sizes()[0].interpolated_mask),
        pl.Series("blink", series.timeline.create_mask(starts_s, ends_s - 2 * TIME_TOLERANCE_S)),
        get_reasons(series),
        *("pupil_diameter_px", "iris_diameter_px", "openness", "confidence"),
        pl.Series("diameter_px", series.pixels.filled.round(3), nan_to_null=True),
        *("open", "face_id"),
        pl.lit(participant).alias("participant"),
        pl.lit(str(series.recording.path)).alias("records"),
    )


def _write_frames(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    """Write `frames`, which have the same columns, after a `version` column. Booleans become 1 and 0."""
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        for frame in frames:
            for batch in frame.iter_slices(_BATCH_ROWS) if len(frame) else [frame]:
                batch = batch.with_columns(pl.col(pl.Boolean).cast(pl.Int8), pl.col(pl.Categorical).cast(pl.String))
                batch = batch.with_columns(_escape_formulas(column) for column in batch if column.dtype == pl.String)
                batch = batch.with_columns(version=FORMAT_VERSION).select("version", *frame.columns)
                # Text is always quoted, for the reason in `encode_csv_lines`.
                batch.write_csv(file, include_header=not file.tell(), quote_style="non_numeric")


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Escape text that a spreadsheet would evaluate. A signed number, such as the condition -1, is no formula."""
    texts = column.unique().drop_nulls()
    texts = texts.filter(~texts.str.contains(r"^[+-]\d+(\.\d+)?$"))
    is_path = column.name in ("source", "records")
    escaped = {text: escape_formula(text) if is_path else f"'{text}" for text in texts if escape_formula(text) != text}
    return column.replace(escaped) if escaped else column
