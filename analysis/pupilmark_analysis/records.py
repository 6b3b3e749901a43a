"""Read the records of `pupilmark run` into one data frame per recording."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from pupilmark.errors import PupilmarkError
from pupilmark_analysis.record_parsers import RECORDS_ADVICE, parse_csv_records, parse_json_records


@dataclass(frozen=True, eq=False)
class Recording:
    """The records of one source in one file."""

    path: Path
    source: str
    frames: pl.DataFrame
    """One row per frame, in order: frame, time_s and captured_at."""
    eyes: pl.DataFrame
    """One row per frame and eye, with its `frame_index` in `frames` and the eye's columns of `SAMPLE_SCHEMA`."""
    provenance: dict[str, Any]
    """The frame size and settings of the first record; empty for the records of pupilmark 0.1.0."""

    @cached_property
    def time_range_s(self) -> tuple[float, float]:
        """The times of the first and the last frame."""
        return self.frames["time_s"][0], self.frames["time_s"][-1]


def read_recordings(path: Path) -> list[Recording]:
    """Read a JSON Lines or CSV file, whose sources may be interleaved. Frames may share a timestamp.

    Raises:
        PupilmarkError: The file is not records, a frame has no timestamp, or a source's time restarts.
    """
    provenance_by_source: dict[str, dict[str, Any]] = {}
    parse_records = parse_csv_records if path.suffix.lower() == ".csv" else parse_json_records
    batches_by_source: dict[str, list[pl.DataFrame]] = {}
    try:
        for batch in parse_records(path, provenance_by_source):
            _check_timestamps(path, batch)
            for (source,), samples in batch.partition_by("source", as_dict=True, include_key=False).items():
                batches_by_source.setdefault(source, []).append(samples)
    except PupilmarkError as error:
        if isinstance(error.__cause__, UnicodeError):
            raise PupilmarkError(f"{path}: cannot be read as records (not text); {RECORDS_ADVICE}") from error
        raise
    if not batches_by_source:
        raise PupilmarkError(f"{path}: no records; {RECORDS_ADVICE}")
    return list(_create_recordings(path, batches_by_source, provenance_by_source))


def _create_recordings(
    path: Path, batches_by_source: dict[str, list[pl.DataFrame]], provenance_by_source: dict[str, dict[str, Any]]
) -> Iterator[Recording]:
    for source, batches in batches_by_source.items():
        samples = pl.concat(batches)
        is_new_frame = (pl.col("frame").diff() != 0) | (pl.col("time_s").diff() != 0)
        samples = samples.with_columns(frame_index=is_new_frame.fill_null(False).cum_sum())
        _check_order(path, source, samples)
        frames = samples.select("frame", "time_s", "captured_at").filter(is_new_frame.fill_null(True))
        eyes = samples.drop("frame", "time_s", "captured_at").filter(pl.col("eye").is_not_null())
        yield Recording(path, source, frames, eyes, provenance_by_source[source])


def _check_timestamps(path: Path, samples: pl.DataFrame) -> None:
    for source, frame in samples.filter(pl.col("time_s").is_null()).select("source", "frame").head(1).rows():
        raise PupilmarkError(
            f"{path}: frame {frame} of {source} has no timestamp, like a still image; "
            "trace a video, or give numbered images their frame rate with `pupilmark run --fps`"
        )


def _check_order(path: Path, source: str, samples: pl.DataFrame) -> None:
    time_step, frame_step = pl.col("time_s").diff(), pl.col("frame").diff()
    is_backward = (time_step < 0) | ((time_step == 0) & (frame_step < 0))
    is_repeated = ~pl.struct("frame_index", "face_id", "eye").hash().is_first_distinct()
    for index in samples.select(pl.arg_where(is_backward | is_repeated).head(1)).to_series():
        (previous_frame, previous_s), (frame, time_s) = samples[index - 1 : index + 1, ["frame", "time_s"]].rows()
        raise PupilmarkError(
            f"{path}: frame {frame} of {source} at {time_s:g} s follows frame {previous_frame} at {previous_s:g} s; "
            "expected increasing times, so write one run per file"
        )
