"""Mappings from each public dataset's points to the 17 landmarks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pupilmark.arrays import Points
from pupilmark.geometry.schema import NAMES
from pupilmark_dataset.labels import CUSTOM_DATASET, MISSING_POINT, FaceAnnotation


@dataclass(frozen=True)
class PointMapping:
    """Converts a dataset's original points to the 17 landmarks."""

    sources: Sequence[int | Sequence[int] | None]
    """For each landmark: the index of the original point, several indices to average, or None."""
    supervised_names: Collection[str]
    outlines_jaw: bool = False
    dataset: str = CUSTOM_DATASET
    has_schema: bool = False
    """Whether the original points are those of a built-in schema."""

    def create_annotation(
        self, image: Path, original_points: Points, person: str, is_test: bool = False
    ) -> FaceAnnotation:
        points = np.array(
            [MISSING_POINT if index is None else original_points[np.array(index)].mean() for index in self.sources]
        )
        supervised = np.array([name in self.supervised_names for name in NAMES]) & np.isfinite(points)
        x, y = original_points.real, original_points.imag
        extent = (
            (complex(np.nanmin(x), np.nanmin(y)), complex(np.nanmax(x), np.nanmax(y))) if self.outlines_jaw else None
        )
        return FaceAnnotation(
            image=image,
            person=person,
            is_test=is_test,
            points=points,
            supervised_mask=supervised,
            extent=extent,
            dataset=self.dataset,
            original_points=original_points if self.has_schema else None,
        )


_PUPIL_NAMES = {"right_pupil", "left_pupil"}
_MOUTH_NAMES = {"mouth_right", "mouth_left"}

# 300W defines its 15 points. Other datasets define the brows, eyelids, eye corners and nose tip differently, by up to
# 8% of the interpupillary distance, so only their pupils and mouth corners are supervised.
IBUG_MAPPING = PointMapping(
    [17, 21, 22, 26, 36, (37, 38), 39, (40, 41), 42, (43, 44), 45, (46, 47), range(36, 42), range(42, 48), 30, 48, 54],
    supervised_names=set(NAMES) - _PUPIL_NAMES,
    outlines_jaw=True,
    dataset="300w",
    has_schema=True,
)
WFLW_MAPPING = PointMapping(
    [33, 37, 42, 46, 60, 62, 64, 66, 68, 70, 72, 74, 96, 97, 54, 76, 82],
    supervised_names=NAMES,
    outlines_jaw=True,
    dataset="wflw",
    has_schema=True,
)
MUCT_MAPPING = PointMapping(
    [21, 24, 18, 15, 27, 28, 29, 30, 34, 33, 32, 35, 31, 36, 67, 48, 54],
    _PUPIL_NAMES | _MOUTH_NAMES,
    outlines_jaw=True,
    dataset="muct",
)
LONDON_MAPPING = PointMapping(
    [71, 76, 77, 82, 18, 20, 22, 29, 23, 25, 27, 32, 0, 1, None, 87, 93],
    supervised_names=_PUPIL_NAMES | _MOUTH_NAMES,
    dataset="london",
)
# MTFL labels eye centers, not pupils.
MTFL_MAPPING = PointMapping([*[None] * 12, 0, 1, 2, 3, 4], supervised_names=_MOUTH_NAMES, dataset="mtfl")
WIDER_MAPPING = replace(MTFL_MAPPING, dataset="wider")
BIOID_MAPPING = PointMapping(
    [*[None] * 4, 2, None, 3, None, 4, None, 5, None, 1, 0, None, None, None],
    supervised_names=_PUPIL_NAMES,
    dataset="bioid",
)
