"""The metrics of Wang et al. (2016), section 5.2: the input is a face box, and errors are relative to its width."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.points import is_inside_image
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA
from pupilmark.imaging.image_io import read_image
from pupilmark.utils.tables import Table, format_tables
from pupilmark_bench.evaluation.accuracy import report_skipped_faces
from pupilmark_dataset.five_points import BOX_MARGIN, BOX_MARGIN_JITTER, compute_face_box, get_five_point_labels
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.metrics import compute_percentage

_REPORT_INPUT_SPEC = InputSpec("lowres", 20, 20)


class BoxedFace(NamedTuple):
    pixels: Pixels
    points: Points
    """(5,), in the coordinates of `pixels`. NaN where unlabeled."""


class BoxAccuracy(msgspec.Struct):
    """Metrics for each landmark and for "all". Errors are in % of the box width, and a missed face is a failure."""

    format_version: int
    faces: int
    missed_percent: float
    mean_error_of_found: dict[str, float]
    over_5_percent: dict[str, float]
    over_10_percent: dict[str, float]

    def build_tables(self) -> Iterator[Table]:
        metric_values = (self.mean_error_of_found, self.over_5_percent, self.over_10_percent)
        title = f"{self.faces} faces as boxes, {self.missed_percent:.1f}% missed; errors in % of the box's width"
        rows = [[name, *(values[name] for values in metric_values)] for name in self.over_5_percent]
        yield Table(title, ["", "mean error", "% over 5", "% over 10"], rows)

    def format_lines(self) -> Iterator[str]:
        return format_tables(self.build_tables())


def extract_boxed_faces(faces: Sequence[FaceAnnotation], width: int | None = None) -> list[BoxedFace]:
    """Crop the box of each face, as in Wang et al. or, with `width`, area-resampled to that many pixels."""
    rng, boxed_faces, skipped = np.random.default_rng(0), [], []
    for face in faces:
        box, image = (
            compute_face_box(face, BOX_MARGIN + rng.uniform(-BOX_MARGIN_JITTER, BOX_MARGIN_JITTER)),
            read_image(face.image),
        )
        points, supervised_mask = get_five_point_labels(face)
        if not (supervised_mask & is_inside_image(points, image.shape)).any():
            skipped.append(face)
            continue
        if width:
            pixels = cv2.resize(
                box.extract(image, 4 * width, keep_color=True), (width, width), interpolation=cv2.INTER_AREA
            )
        else:
            pixels = _REPORT_INPUT_SPEC.extract(box, image)
        boxed_faces.append(BoxedFace(pixels, np.where(supervised_mask, box.from_image(points, len(pixels)), np.nan)))
    report_skipped_faces(skipped, len(faces))
    return boxed_faces


def score_boxes(detect: Callable[[Pixels], list[Points]], faces: Sequence[BoxedFace]) -> BoxAccuracy:
    """Score `detect`, which receives a face box as the full image and returns five points for each detected face."""
    rows = []
    for pixels, points in faces:
        detections = detect(pixels)
        rows.append(
            100 * np.abs(detections[0] - points) / len(pixels)
            if detections
            else np.where(np.isnan(points), np.nan, np.inf)
        )
    errors = np.array(rows)
    columns: dict[str, Array] = dict(zip(FIVE_POINT_SCHEMA.names, errors.T, strict=True)) | {"all": errors.ravel()}
    columns = {
        name: labeled_errors for name, column in columns.items() if len(labeled_errors := column[~np.isnan(column)])
    }
    finite_columns = {name: column[np.isfinite(column)] for name, column in columns.items()}
    return BoxAccuracy(
        format_version=1,
        faces=len(faces),
        missed_percent=compute_percentage(np.isinf(errors).any(axis=1)),
        mean_error_of_found={
            name: float(column.mean()) if len(column) else np.inf for name, column in finite_columns.items()
        },
        over_5_percent={name: compute_percentage(column > 5) for name, column in columns.items()},
        over_10_percent={name: compute_percentage(column > 10) for name, column in columns.items()},
    )
