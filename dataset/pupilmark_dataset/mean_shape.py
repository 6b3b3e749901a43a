"""Fits a schema's mean shape to labels, in the frame of the standard face crop, which the search network proposes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pupilmark.arrays import Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import FACE_TEMPLATE, SIDE_IN_PUPIL_DISTANCES, STANDARD_CROP_CENTER, LandmarkSchema
from pupilmark.imaging.image_io import read_image
from pupilmark.log import log
from pupilmark_dataset.labels import FaceAnnotation, ImageAnnotation, filter_by_type
from pupilmark_dataset.schema_conversion import to_default_points
from pupilmark_dataset.schema_files import MIN_SHAPE_EXTENT, check_mean_shape, measure_extent

if TYPE_CHECKING:
    from pupilmark.landmarker import Landmarker

_MAX_FACES_PER_POINT = 100
_MAX_FACES_PER_IMAGE = 10


def fit_label_schema(labels: Sequence[ImageAnnotation]) -> list[ImageAnnotation]:
    """Return `labels` with a schema that has a mean shape. If theirs has none, it is fitted to the training faces."""
    faces = filter_by_type(FaceAnnotation, labels)
    if not faces or faces[0].schema.spec.mean_shape:
        return list(labels)
    schema = fit_mean_shape([face for face in faces if not face.is_test] or faces)
    return [replace(label, schema=schema) if isinstance(label, FaceAnnotation) else label for label in labels]


def fit_mean_shape(faces: Sequence[FaceAnnotation]) -> LandmarkSchema:
    """Return the schema of `faces` with their median shape, made symmetric.

    Raises:
        PupilmarkError: A point has no label, no face can be located, or the shape cannot define a crop.
    """
    schema, is_known = faces[0].schema, np.isfinite([face.points for face in faces])
    if missing := [name for name, column in zip(schema.names, is_known.T, strict=True) if not column.any()]:
        raise PupilmarkError(f"no face labels {', '.join(missing)}; label them, or remove them from {schema.name}")
    columns = map(np.flatnonzero, is_known.T)
    indices = sorted({index for column in columns for index in column[:: -(-len(column) // _MAX_FACES_PER_POINT)]})
    shapes = _normalize_shapes([faces[index] for index in indices])
    if missing := [name for name, column in zip(schema.names, shapes.T, strict=True) if np.isnan(column).all()]:
        raise PupilmarkError(
            f"the default model detects no face that labels {', '.join(missing)}, so the mean shape of {schema.name} "
            "cannot be fitted; label both eyes and name them under [roles], or give [mean_shape]"
        )
    shape = np.nanmedian(shapes.real, axis=0) + 1j * np.nanmedian(shapes.imag, axis=0)
    check_mean_shape(schema, shape)
    log.info(f"fitted the mean shape of {schema.name} to {len(shapes)} faces")
    return schema.with_template((shape - shape[schema.mirror_indices].conjugate()) / 2)


def _normalize_shapes(faces: Sequence[FaceAnnotation]) -> Points:
    """Return (located faces, n) points in the template's frame. Roles locate a face, or else the default model does."""
    shapes, landmarker = [], None
    for face in faces:
        anchors = to_default_points(face.points, face.schema)
        crop: Crop | None
        if measure_extent(FACE_TEMPLATE[np.isfinite(anchors)]) >= MIN_SHAPE_EXTENT:
            crop = Crop.from_partial_landmarks(anchors)
        else:
            from pupilmark.landmarker import Landmarker  # slow to import, and most schemas do not need it

            landmarker = landmarker or Landmarker(backend="cpu", max_faces=_MAX_FACES_PER_IMAGE)
            crop = _detect_face_crop(landmarker, face)
        if crop and crop.side:
            shapes.append((face.points - crop.center) / crop.side * SIDE_IN_PUPIL_DISTANCES + STANDARD_CROP_CENTER)
    return np.array(shapes, complex).reshape(-1, len(faces[0].points))


def _detect_face_crop(landmarker: "Landmarker", face: FaceAnnotation) -> Crop | None:
    crops = [Crop.from_landmarks(xy_to_points(found.points)) for found in landmarker.detect(read_image(face.image))]

    def get_distance(crop: Crop) -> float:
        return float(np.nanmean(np.abs(face.points - crop.center)) / abs(crop.side))

    return min((crop for crop in crops if get_distance(crop) < 1), key=get_distance, default=None)
