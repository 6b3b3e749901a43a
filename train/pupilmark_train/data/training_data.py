"""Reads the `--data` and `--background` directories, and creates the training and validation splits."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.imaging.file_types import list_image_files
from pupilmark.log import log
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation, ImageAnnotation, filter_by_type
from pupilmark_dataset.loading import find_labels, read_training_sets
from pupilmark_dataset.mean_shape import fit_label_schema
from pupilmark_train.data.image_store import (
    DataSplit,
    ImageCacheSpec,
    ImageStore,
    store_backgrounds,
    store_eyes,
    store_faces,
)


@dataclass(frozen=True)
class TrainingData:
    faces: list[FaceAnnotation]
    backgrounds: list[Path]
    eyes: Sequence[EyeAnnotation] = ()

    @classmethod
    def read(
        cls,
        directories: Sequence[Path],
        background_directories: Sequence[Path],
        schema: LandmarkSchema = DEFAULT_SCHEMA,
    ) -> "TrainingData":
        """Read labels with the points of `schema`, and fit its mean shape to them if it has none."""
        labels = fit_label_schema(read_training_sets(directories, schema))
        backgrounds = [path for directory in background_directories for path in _list_background_images(directory)]
        return cls(filter_by_type(FaceAnnotation, labels), backgrounds, filter_by_type(EyeAnnotation, labels))

    @property
    def schema(self) -> LandmarkSchema:
        return self.faces[0].schema if self.faces else DEFAULT_SCHEMA

    @cached_property
    def digest(self) -> str:
        """A hash of the labels and the number of backgrounds, independent of their paths and order."""
        labels = [face.points.tobytes() for face in self.faces] + [_encode_ellipse(eye.pupil) for eye in self.eyes]
        return hashlib.sha256(b"".join(sorted(labels)) + str(len(self.backgrounds)).encode()).hexdigest()

    @cached_property
    def split_digest(self) -> str:
        """A hash of what `digest` omits: the people, the supervision masks and the image file sizes."""
        labels: list[ImageAnnotation] = [*self.faces, *self.eyes]
        parts = [f"{label.person} {label.image.stat().st_size}" for label in labels]
        parts += [f"{face.person} {face.supervised_mask.tobytes().hex()}" for face in self.faces]
        parts += [str(path.stat().st_size) for path in self.backgrounds]
        return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()

    def split(
        self, validation_fraction: float, temporary_directory: Path, cache_spec: ImageCacheSpec
    ) -> tuple[DataSplit, DataSplit]:
        """Decode the images into `temporary_directory`, and return the training and validation splits, by person."""
        if self.eyes and not cache_spec.close_ups:
            raise PupilmarkError(f"{self.eyes[0].image}: a close-up of an eye; only the eye recipe trains on those")
        validation_people = _select_validation_people(self.faces, validation_fraction) | _select_validation_people(
            self.eyes, validation_fraction
        )
        store = ImageStore(temporary_directory)
        backgrounds = store_backgrounds(store, self.backgrounds)

        def create_split(is_validation: bool) -> DataSplit:
            faces = [face for face in self.faces if (face.person in validation_people) == is_validation]
            eyes = [eye for eye in self.eyes if (eye.person in validation_people) == is_validation]
            stored_faces, scenes = store_faces(store, faces, cache_spec)
            return DataSplit(store, stored_faces, backgrounds, eyes=store_eyes(store, eyes), scenes=scenes)

        training, validation = create_split(False), create_split(True)
        log.info(
            f"{len(training)} training labels, {len(validation)} validation labels, {len(backgrounds)} backgrounds"
        )
        return training, validation


def _select_validation_people(labels: Sequence[ImageAnnotation], fraction: float) -> set[str]:
    people = {label.person: label.split_rank for label in labels}
    if len(people) == 1:
        raise PupilmarkError("--data has 1 person; expected at least 2, since one is held out for validation")
    ranked = sorted(people, key=people.__getitem__)
    return {person for person in ranked[:-1] if people[person] < fraction} or set(ranked[:1])


def _list_background_images(directory: Path) -> list[Path]:
    if find_labels(directory):
        raise PupilmarkError(f"{directory}: contains labeled faces; --background expects images with no faces")
    paths = list_image_files(directory)
    if not paths:
        raise PupilmarkError(f"{directory}: no images; --background expects a directory of images with no faces")
    return paths


def _encode_ellipse(ellipse: Ellipse) -> bytes:
    """Checkpoints store a digest of this exact text, so it must not change when a field is renamed."""
    return f"Ellipse(centre={ellipse.center!r}, major={ellipse.major!r}, flattening={ellipse.flattening!r})".encode()
