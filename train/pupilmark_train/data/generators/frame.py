"""Whole-frame training samples, with the augmentation of Gdoura et al. (2023), section 4.2."""

import cmath
import math

import numpy as np
from numpy.random import Generator

from pupilmark.geometry.crop import Crop
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.points import is_inside_image, points_to_xy
from pupilmark_train.data import augment
from pupilmark_train.data.generators.base import Sample, Sampler
from pupilmark_train.data.image_store import DataSplit, StoredFace
from pupilmark_train.recipe import FrameSpec


class FrameSampler(Sampler):
    def __init__(self, split: DataSplit, input_spec: InputSpec, spec: FrameSpec) -> None:
        super().__init__(split, input_spec.size)
        self.input_spec, self.spec = input_spec, spec

    def sample(self, rng: Generator) -> Sample:
        face = augment.choose_random(rng, self.split.faces)
        return self._create_sample(face, self.sample_augmented_crop(face, rng), flip=rng.random() < 0.5)

    def create_validation_samples(self, rng: Generator) -> list[Sample]:
        return [
            self._create_sample(face, self._get_full_image_crop(face), flip=False) for face in self.split.faces[:200]
        ]

    def sample_augmented_crop(self, face: StoredFace, rng: Generator) -> Crop:
        spec, input_spec = self.spec, self.input_spec
        x, y = (
            rng.uniform(-spec.translation, spec.translation, 2)
            * (input_spec.width, input_spec.height)
            / input_spec.size
        )
        rotation = math.radians(rng.uniform(-spec.rotation_degrees, spec.rotation_degrees))
        return (
            self._get_full_image_crop(face)
            .transform(factor=cmath.rect(1 / rng.uniform(*spec.zoom), rotation))
            .transform(complex(x, y))
        )

    def _get_full_image_crop(self, face: StoredFace) -> Crop:
        return self.input_spec.get_full_image_crop(self.split.store.get_shape(face.image_index))

    def _create_sample(self, face: StoredFace, crop: Crop, flip: bool) -> Sample:
        image = self.split.store[face.image_index]
        pixels, points = self.input_spec.extract(crop, image), self.input_spec.from_image(crop, face.label.points)
        supervised = (
            face.label.supervised_mask
            & is_inside_image(face.label.points, image.shape)
            & is_inside_image(points, pixels.shape)
        )
        if flip:
            pixels, points = augment.flip_horizontally(pixels, points)
            order = face.label.schema.mirror_indices
            points, supervised = points[order], supervised[order]
        return {
            "pixels": pixels[None],
            "points": np.nan_to_num(points_to_xy(points)).astype(np.float32),
            "supervised_mask": supervised,
            "pupil_distance": np.array(face.label.pupil_distance * self.size / abs(crop.side), np.float32),
        }
