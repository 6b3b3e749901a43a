"""Loads the labels in a directory, and keeps test sets out of training."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA, FIVE_POINT_SCHEMA, LandmarkSchema
from pupilmark.imaging.file_types import is_image_name, list_visible_files
from pupilmark.log import log
from pupilmark.utils.output_policy import is_unmodified_output
from pupilmark_dataset.labels import AnnotationType, EyeAnnotation, FaceAnnotation, ImageAnnotation, filter_by_type
from pupilmark_dataset.readers import coco, custom_faces, cvat, eyes, public_faces, pupil_table, wider
from pupilmark_dataset.readers.annotations import MIN_POINTS
from pupilmark_dataset.readers.base import LabelReader, NoImagesError, NoLabelsError
from pupilmark_dataset.readers.image_index import ImageIndex
from pupilmark_dataset.readers.run_tables import select_predictions
from pupilmark_dataset.schema_conversion import convert_public_label
from pupilmark_dataset.splits import SplitRule, check_splits_are_disjoint

_TABLE_PATTERN = "*.[ct]sv"


def _create_readers(schema: LandmarkSchema) -> dict[str, LabelReader | None]:
    """The first pattern that matches a file's lowercase name selects its reader.

    A reader that takes no `schema` returns labels in the default one.
    """
    return {
        "bioid_*.pts": None,  # BioID's pupils are defined by its .eye files
        "*.pts": partial(public_faces.read_pts, schema=schema),
        "*.eye": public_faces.read_bioid,
        "*.tem": public_faces.read_london,
        "muct76-opencv.csv": public_faces.read_muct,
        "muct76*.csv": None,  # the same labels, relative to the image center
        "training.txt": public_faces.read_mtfl,
        "testing.txt": public_faces.read_mtfl,
        "list_98pt_rect_attr_*.txt": public_faces.read_wflw,
        "label.txt": wider.read_wider,
        f"*{eyes.MASK_SUFFIX}.png": eyes.read_mask,
        "ellipses.csv": eyes.read_ellipses,
        _TABLE_PATTERN: partial(custom_faces.read_face_table, schema=schema),
        "*.json": partial(coco.read_coco, schema=schema),
        "*annotations*.xml": partial(cvat.read_cvat, schema=schema),
    }


def find_labels(directory: Path, schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[ImageAnnotation]:
    """Return every labeled face and eye below `directory`, or an empty list if it has no labels.

    Faces have the points of `schema`, except that the five-point schema gets default labels, from which it derives.

    Raises:
        PupilmarkError: If `directory` does not exist, or a label file is invalid.
    """
    labels, empty_file_errors = _scan_directory(directory, schema)
    _log_notices(empty_file_errors)
    return labels


def find_test_images(directory: Path, schema: LandmarkSchema = DEFAULT_SCHEMA) -> set[Path]:
    """Return the images below `directory` that have a test label, even one with none of the points of `schema`."""
    labels, empty_file_errors = _read_directory(directory, schema)
    _log_notices(empty_file_errors)
    return {label.image for label in labels if label.is_test}


def _log_notices(errors: Iterable[PupilmarkError]) -> None:
    for error in errors:
        log.warning(str(error))


def _scan_directory(directory: Path, schema: LandmarkSchema) -> tuple[list[ImageAnnotation], list[PupilmarkError]]:
    """Like `_read_directory`, with every face converted to `schema`."""
    labels, empty_file_errors = _read_directory(directory, schema)
    if schema in (DEFAULT_SCHEMA, FIVE_POINT_SCHEMA):
        return labels, empty_file_errors
    faces, sparse_faces = list[FaceAnnotation](), list[FaceAnnotation]()
    for face in filter_by_type(FaceAnnotation, labels):
        converted = face if face.schema is schema else convert_public_label(face, schema)
        (faces if np.isfinite(converted.points).sum() >= MIN_POINTS else sparse_faces).append(converted)
    if sparse_faces:
        problem = f"skipped {len(sparse_faces)} faces with fewer than two of the points of {schema.name}"
        empty_file_errors.append(NoLabelsError(f"{directory}: {problem}, the first in {sparse_faces[0].image.name}"))
    return [*faces, *filter_by_type(EyeAnnotation, labels)], empty_file_errors


def _read_directory(directory: Path, schema: LandmarkSchema) -> tuple[list[ImageAnnotation], list[PupilmarkError]]:
    """Return the labels as their readers do, and an error for each valid label file that has no usable label."""
    if not directory.is_dir():
        raise PupilmarkError(f"{directory}: not a directory; expected one that contains images and their label files")
    files = list_visible_files(directory)
    schema = DEFAULT_SCHEMA if schema is FIVE_POINT_SCHEMA else schema
    readers = _create_readers(schema)
    readers_by_regex = {re.compile(fnmatch.translate(pattern)): reader for pattern, reader in readers.items()}
    label_files = {path: reader for path in files if (reader := _select_reader(path, readers_by_regex))}
    images = ImageIndex(directory, filter(is_image_name, files), label_files)
    tables = [path for path, reader in label_files.items() if reader is readers[_TABLE_PATTERN]]
    pupil_tables = set(filter(pupil_table.is_pupil_table, tables))
    run_tables = {path for path in tables if custom_faces.is_run_table(path, schema)}

    split_rule, labels_by_file = SplitRule(directory), {}
    empty_file_errors: list[PupilmarkError] = []
    for path, reader in label_files.items():
        try:
            if path not in pupil_tables:
                labels_by_file[path] = _read_file(path, reader, images, split_rule)
        except (NoLabelsError, NoImagesError) as error:
            if isinstance(error, NoImagesError) and not is_unmodified_output(path):  # such as a run on other images
                raise
            empty_file_errors.append(error)
    labels = [label for path, labels in labels_by_file.items() if path not in run_tables for label in labels]
    labels += select_predictions(
        {path: file_labels for path, file_labels in labels_by_file.items() if path in run_tables}, labels
    )

    faces = filter_by_type(FaceAnnotation, labels)
    for path in sorted(pupil_tables):
        try:
            pupil_table.add_pupils(faces, path, images)
        except (NoLabelsError, NoImagesError) as error:
            empty_file_errors.append(error)
    check_splits_are_disjoint(labels)
    return [*faces, *filter_by_type(EyeAnnotation, labels)], empty_file_errors


def _select_reader(path: Path, readers: dict[re.Pattern[str], LabelReader | None]) -> LabelReader | None:
    name = path.name.lower()
    return next((reader for pattern, reader in readers.items() if pattern.match(name)), None)


def _read_file(path: Path, reader: LabelReader, images: ImageIndex, split_rule: SplitRule) -> list[ImageAnnotation]:
    labels, is_test_file = [], split_rule.is_test_label_file(path)
    for label in reader(path, images):
        if isinstance(label, FaceAnnotation) and _has_coincident_eyes(label):
            raise PupilmarkError(f"{path}: both eyes of {label.image.name} have the same coordinates; repair the label")
        is_test = is_test_file or split_rule.is_in_test_directory(label.image)
        labels.append(replace(label, is_test=True) if is_test else label)
    return labels


def _has_coincident_eyes(face: FaceAnnotation) -> bool:
    eyes = face.schema.eye_center_indices
    return bool(eyes and face.points[eyes[0]].mean() == face.points[eyes[1]].mean())


def read_labels(directory: Path, schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[ImageAnnotation]:
    """Return the labels as `find_labels` does, but raise PupilmarkError if there are none."""
    labels, empty_file_errors = _scan_directory(directory, schema)
    if empty_file_errors and not labels:
        raise empty_file_errors[0]
    _log_notices(empty_file_errors)
    if not labels:
        expected = ", ".join(pattern for pattern, reader in _create_readers(schema).items() if reader)
        raise PupilmarkError(
            f"{directory}: no label files; expected one of {expected}, such as exported COCO keypoints"
        )
    return labels


def read_faces(directory: Path, schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[FaceAnnotation]:
    """Return the faces of both splits below `directory`. Raise PupilmarkError if there are none."""
    faces = filter_by_type(FaceAnnotation, read_labels(directory, schema))
    if not faces:
        raise PupilmarkError(f"{directory}: contains only close-ups of eyes; expected labeled faces")
    return faces


def read_training_labels(directory: Path, schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[ImageAnnotation]:
    """Return the labels below `directory` that are not test data. Raise PupilmarkError if there are none."""
    return _drop_test_labels(directory, read_labels(directory, schema))


def _drop_test_labels(directory: Path, labels: list[ImageAnnotation]) -> list[ImageAnnotation]:
    training = [label for label in labels if not label.is_test]
    if not training:
        raise PupilmarkError(f"{directory}: contains only a test set, for `pupilmark eval`; pass training data")
    if len(training) < len(labels):
        log.warning(f"{directory}: skipped {len(labels) - len(training)} labels that belong to a test set")
    return training


def read_training_sets(directories: Sequence[Path], schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[ImageAnnotation]:
    """Return the training labels of `directories`. Raise PupilmarkError if an image is test data in any of them."""
    labels_by_directory = [read_labels(directory, schema) for directory in directories]
    check_splits_are_disjoint([label for labels in labels_by_directory for label in labels])
    return [label for pair in zip(directories, labels_by_directory, strict=True) for label in _drop_test_labels(*pair)]


def read_training_faces(directory: Path, schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[FaceAnnotation]:
    return filter_by_type(FaceAnnotation, read_training_labels(directory, schema))


def select_test_labels(labels: list[AnnotationType]) -> list[AnnotationType]:
    """Return the test labels. If there are none, log a warning and return the training labels."""
    check_splits_are_disjoint(labels)
    test_labels = [label for label in labels if label.is_test]
    if labels and not test_labels:
        log.warning(
            f"scoring {len(labels)} training labels, since none is test data: a model that was trained on them "
            "will score optimistically; put other people's images in a directory called test"
        )
    elif len(test_labels) < len(labels):
        log.info(f"scoring the {len(test_labels)} test labels, and not the {len(labels) - len(test_labels)} others")
    return test_labels or labels
