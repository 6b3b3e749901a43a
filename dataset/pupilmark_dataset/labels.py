"""Face and eye annotations, independent of their file format."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.crop import Crop, compute_pupil_distance, fit_template
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.points import get_resize_offset
from pupilmark.geometry.schema import DEFAULT_SCHEMA, SIDES, LandmarkSchema

MISSING_POINT = complex(np.nan, np.nan)
CUSTOM_DATASET = "custom"
DATASETS = ("300w", "wflw", "wider", "mtfl", "muct", "london", "bioid", CUSTOM_DATASET)


@dataclass(frozen=True, kw_only=True)
class ImageAnnotation:
    image: Path
    person: str
    """Labels with the same value stay on one side of the validation split."""
    is_test: bool = False

    @property
    def split_rank(self) -> float:
        """A hash of `person` from 0 to 1, so that adding data moves no person across the validation split."""
        return zlib.crc32(self.person.encode()) / 2**32


@dataclass(frozen=True, kw_only=True)
class FaceAnnotation(ImageAnnotation):
    points: Points
    """(n,), in the order of `schema` and in pixels of the upright image; NaN where the dataset has no label."""
    supervised_mask: Array
    """(n,) bool: the points with the schema's definitions. The others position crops; no loss or metric uses them."""
    extent: tuple[complex, complex] | None = None
    """The top-left and bottom-right corners of the dataset's original points, if those outline the jaw."""
    attributes: tuple[str, ...] = ()
    """The subsets that the face belongs to, such as WFLW's "blur"."""
    iris_widths: tuple[float, ...] = ()
    """The right and left iris widths in pixels, if the dataset outlines the irises."""
    dataset: str = CUSTOM_DATASET
    """The member of `DATASETS` whose definitions the points follow."""
    scene_boxes: Array | None = None
    """(n, 4) x, y, width and height of every face in the image, if the dataset has a box for each."""
    schema: LandmarkSchema = DEFAULT_SCHEMA
    original_points: Points | None = None
    """300W's 68 or WFLW's 98 points as they were read, from which the label is converted to another schema."""

    def rescale(self, corner: complex, scale: float) -> "FaceAnnotation":
        """Return the annotation for the image cropped at top-left `corner` and then resized by `scale`."""
        shift = get_resize_offset(scale) - corner * scale
        extent = self.extent and (self.extent[0] * scale + shift, self.extent[1] * scale + shift)
        widths = tuple(width * scale for width in self.iris_widths)
        boxes = None if self.scene_boxes is None else self.scene_boxes * scale + (shift.real, shift.imag, 0, 0)
        return replace(
            self,
            points=self.points * scale + shift,
            extent=extent,
            iris_widths=widths,
            scene_boxes=boxes,
            original_points=None,
        )

    @property
    def crop(self) -> Crop:
        return Crop.from_partial_landmarks(self.points, self.schema)

    @property
    def foreshortening_ratio(self) -> float:
        """0 for a frontal face, about 0.3 at 60 degrees of yaw or pitch, and 1 in full profile."""
        _, similarity, foreshortening = fit_template(self.points, self.schema)
        return abs(foreshortening) / abs(similarity) if similarity else 0.0

    @property
    def pupil_distance(self) -> float:
        """The interpupillary distance in pixels, estimated from the crop size if a pupil is missing."""
        return compute_pupil_distance(self.points, self.schema)

    @property
    def outer_corner_distance(self) -> float:
        """The distance between the outer eye corners in pixels, which normalizes 300W's published errors; or NaN."""
        corners = [self.schema.role_indices.get(f"{side}_eye_outer") for side in SIDES]
        right, left = (self.points[indices].mean() if indices else MISSING_POINT for indices in corners)
        return float(abs(right - left))


AnnotationType = TypeVar("AnnotationType", bound=ImageAnnotation)


@dataclass(frozen=True, kw_only=True)
class EyeAnnotation(ImageAnnotation):
    pupil: Ellipse
    iris: Ellipse | None = None


def filter_by_type(annotation_type: type[AnnotationType], labels: Iterable[ImageAnnotation]) -> list[AnnotationType]:
    return [label for label in labels if isinstance(label, annotation_type)]
