"""Summary statistics of a labeled dataset."""

from collections.abc import Iterator, Sequence

import imagesize
import msgspec
import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.points import is_inside_image, points_to_xy
from pupilmark.imaging.image_io import read_image_shape
from pupilmark.log import log
from pupilmark.utils.tables import Table, format_tables
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation, ImageAnnotation, filter_by_type


class DatasetSummary(msgspec.Struct):
    format_version: int
    tables: list[Table]

    def format_lines(self) -> Iterator[str]:
        return format_tables(self.tables)


def summarize_labels(labels: Sequence[ImageAnnotation]) -> DatasetSummary:
    faces, eyes = filter_by_type(FaceAnnotation, labels), filter_by_type(EyeAnnotation, labels)
    counts = [
        [name, len(group), len({label.image for label in group}), len({label.person for label in group})]
        for kind, members in (("faces", faces), ("eyes", eyes))
        for name, is_test in ((f"training {kind}", False), (f"test {kind}", True))
        if (group := [label for label in members if label.is_test == is_test])
    ]
    sizes = {
        "between the pupils": [face.pupil_distance for face in faces],
        "pupil diameter": [eye.pupil.major for eye in eyes],
        "iris diameter": [eye.iris.major for eye in eyes if eye.iris],
    }
    size_rows = [[name, *np.percentile(values, [0, 50, 100]).tolist()] for name, values in sizes.items() if values]
    tables = [
        Table("Contents", ["", "labels", "images", "people"], counts),
        Table("Sizes, pixels", ["", "least", "median", "most"], size_rows, digits=1),
    ]
    if faces:
        points, supervised = (
            np.array([face.points for face in faces]),
            np.array([face.supervised_mask for face in faces]),
        )
        is_known = np.isfinite(points)
        outside = _find_outside_points(faces, points)
        if (is_outside := (outside == is_known).all(axis=1)).any():
            image = faces[int(is_outside.argmax())].image
            log.warning(f"{is_outside.sum()} faces lie outside their images, the first in {image}; was it resized?")
        columns = [mask.sum(axis=0).tolist() for mask in (supervised, is_known & ~supervised, ~is_known, outside)]
        headers = ["", "labelled", "only places crops", "missing", "outside its image"]
        tables.append(Table("Landmarks", headers, list(zip(faces[0].schema.names, *columns, strict=True))))
    return DatasetSummary(1, tables)


def _find_outside_points(faces: Sequence[FaceAnnotation], points: Points) -> Array:
    """Return a (faces, n) mask. Pillow defines the image size but is 3x slower, so it only confirms outliers."""
    xy, sizes = points_to_xy(points), np.array([imagesize.get(face.image) for face in faces])
    outside = ((xy < 0) | (xy > sizes[:, None] - 1)).any(axis=2)
    for index in np.flatnonzero(outside.any(axis=1)).tolist():
        outside[index] = np.isfinite(points[index]) & ~is_inside_image(
            points[index], read_image_shape(faces[index].image)
        )
    return outside
