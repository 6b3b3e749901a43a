"""The time series of one eye of one subject."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from pupilmark.arrays import Array
from pupilmark_analysis.blinks import Closures, find_closures
from pupilmark_analysis.cleaning import MM_RANGE, PIXEL_RANGE, CleanedSizes, clean_sizes
from pupilmark_analysis.records import Recording
from pupilmark_analysis.subjects import assign_subjects
from pupilmark_analysis.timeline import DEFAULT_MAX_GAP_S, Timeline

NO_FACE_REASON = "no_face"
# Millimeters are preferred to pixels if at least this fraction of the sizes in pixels has them.
_MIN_MM_FRACTION = 0.8


@dataclass(eq=False)
class EyeTimeSeries:
    recording: Recording
    face: int | None
    """The subject's first face id; None for a close-up."""
    eye: str
    """Empty if the recording has no eye."""
    is_main_subject: bool
    """Whether no other subject is in more frames."""
    samples: pl.DataFrame
    """One row per frame: the whole recording for the main subject, and from first to last appearance for another."""
    max_gap_s: float

    def get_column(self, name: str) -> Array:
        """Return a column of `samples` as floats, with NaN for null."""
        return self.samples[name].cast(pl.Float64).to_numpy()

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.get_column("time_s"))

    @cached_property
    def closures(self) -> Closures:
        return find_closures(self.timeline, self.get_column("open"), self.get_column("openness"))

    @cached_property
    def millimeters(self) -> CleanedSizes:
        return self._clean_column("pupil_diameter_mm", MM_RANGE)

    @cached_property
    def pixels(self) -> CleanedSizes:
        return self._clean_column("pupil_diameter_px", PIXEL_RANGE)

    def _clean_column(self, name: str, valid_range: tuple[float, float]) -> CleanedSizes:
        is_closed = self.get_column("open") == 0
        return clean_sizes(self.timeline, self.get_column(name), is_closed, valid_range, self.max_gap_s)

    def select_sizes(self, window: slice = slice(None)) -> tuple[CleanedSizes, str]:
        """Return the sizes to analyze in the frames `window`, and their unit: "mm", or "px" if those are too few."""
        mm_count, pixel_count = (np.isfinite(sizes.measured[window]).sum() for sizes in (self.millimeters, self.pixels))
        return (self.millimeters, "mm") if mm_count >= _MIN_MM_FRACTION * pixel_count else (self.pixels, "px")


def create_series(recording: Recording, max_gap_s: float = DEFAULT_MAX_GAP_S) -> list[EyeTimeSeries]:
    """Return one series per subject and eye, the main subject's first, or one empty series if there is no eye."""
    subject_by_face_id = assign_subjects(recording.eyes, recording.frames["time_s"])
    subjects = pl.col("face_id").replace(subject_by_face_id) if subject_by_face_id else pl.col("face_id")
    eyes = recording.eyes.drop("face_x", "face_y", "face_width").with_columns(face=subjects)
    groups = eyes.partition_by("face", "eye", as_dict=True) or {(None, ""): eyes}
    main_face, _ = max(groups, key=lambda key: len(groups[key]))
    all_series = []
    for (face, eye), samples in sorted(groups.items(), key=lambda item: item[0][0] != main_face):
        indices = samples["frame_index"].to_numpy()
        first, end = (0, len(recording.frames)) if face == main_face else (int(indices[0]), int(indices[-1]) + 1)
        row_indices = pl.repeat(None, end - first, dtype=pl.UInt32, eager=True)
        if len(samples):
            row_indices.scatter(indices - first, np.arange(len(samples)))
        samples = samples.drop("frame_index", "face", "eye").select(pl.all().gather(row_indices))
        reasons = pl.when(row_indices.is_null()).then(pl.lit(NO_FACE_REASON, pl.Categorical)).otherwise("reason")
        samples = recording.frames[first:end].hstack(samples.with_columns(reason=reasons))
        all_series.append(EyeTimeSeries(recording, face, eye, face == main_face, samples, max_gap_s))
    return all_series
