"""Training crops for the landmark network."""

import cmath
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import is_inside_image, points_to_xy
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, PUPIL_INDICES
from pupilmark_dataset.labels import MISSING_POINT, FaceAnnotation
from pupilmark_dataset.schema_conversion import to_default_points
from pupilmark_train.data import augment
from pupilmark_train.data.eye_augmentation import EyeAugmentation
from pupilmark_train.data.generators.base import Sample, Sampler
from pupilmark_train.data.image_store import DataSplit, StoredFace

_NEGATIVE_FRACTION = 0.15
# These faces get only a small crop jitter and a gamma change: no pose warp, occlusion or degradation.
_CLEAN_FRACTION = 0.35
_MIN_RESOLUTION_SCALE = 0.25
_POSE_WARP_FRACTION = 0.3  # of the faces that are not clean
# A face's sampling weight rises from 1 to the maximum as its foreshortening ratio goes through the range.
_MAX_POSE_WEIGHT, _POSE_WEIGHT_RANGE = 3, (0.1, 0.3)
# In full profile the pupils coincide, and a tolerance that is relative to their distance would be 0.
_MIN_PUPIL_DISTANCE_RATIO = 0.3
_MAX_VALIDATION_FACES = 2000


def compute_face_weights(labels: Sequence[FaceAnnotation], dataset_weights: Mapping[str, float]) -> Array:
    """Return the (faces,) probabilities of drawing each face."""
    if not dataset_weights:
        # A large dataset with few points must not dominate the small datasets that supervise the other landmarks.
        supervised = np.array([label.supervised_mask for label in labels])
        weights = (supervised @ (1 / supervised.sum(axis=0).clip(min=1))) ** 0.85
        return weights / weights.sum()
    weights = np.interp([label.foreshortening_ratio for label in labels], _POSE_WEIGHT_RANGE, (1, _MAX_POSE_WEIGHT))
    datasets = np.array([label.dataset for label in labels])
    for dataset in np.unique(datasets):
        is_member = datasets == dataset
        weights[is_member] *= dataset_weights.get(dataset, is_member.mean()) / weights[is_member].sum()
    return weights / weights.sum()


class LandmarkSampler(Sampler):
    def __init__(self, split: DataSplit, size: int, dataset_weights: Mapping[str, float]) -> None:
        super().__init__(split, size)
        self._face_weights = compute_face_weights([face.label for face in split.faces], dataset_weights)
        self._thresholds = np.cumsum(self._face_weights)[:-1]
        self._schema = split.faces[0].label.schema
        self._eye_augmentation = EyeAugmentation(self._schema)

    def sample(self, rng: Generator) -> Sample:
        face = self.split.faces[int(np.searchsorted(self._thresholds, rng.random()))]
        if rng.random() < _NEGATIVE_FRACTION:
            return self._sample_negative(face, rng)
        is_clean = rng.random() < _CLEAN_FRACTION
        crop = augment.jitter_crop(face.crop, rng, strength=0.7) if is_clean else self.sample_perturbed_crop(face, rng)
        image, corner = self._apply_random_truncation(face, rng)
        shifted_crop, points = Crop(crop.center - corner, crop.side), crop.from_image(face.label.points, self.size)
        if not is_clean and rng.random() < _POSE_WARP_FRACTION:
            padded = shifted_crop.transform(factor=1.5).extract(image, self.size * 3 // 2)
            pixels, points = augment.apply_pose_warp(padded, points, self.size, rng)
        else:
            pixels = shifted_crop.extract(image, self.size)
        supervised = face.label.supervised_mask.copy()

        self._eye_augmentation.apply(pixels, points, supervised, rng)
        in_frame = is_inside_image(face.label.points - corner, image.shape) & is_inside_image(points, pixels.shape)
        visible = in_frame if is_clean else in_frame & ~self._apply_random_occlusion(pixels, points, rng)
        supervised &= in_frame
        if rng.random() < 0.5:
            pixels, points = augment.flip_horizontally(pixels, points)
            order = self._schema.mirror_indices
            points, supervised, visible = points[order], supervised[order], visible[order]
        pixels = (
            augment.apply_gamma(pixels, rng)
            if is_clean
            else augment.apply_degradation(pixels, rng, _MIN_RESOLUTION_SCALE)
        )
        return self._create_sample(pixels, points, supervised, visible, is_face=True)

    def create_validation_samples(self, rng: Generator) -> list[Sample]:
        """Return unaugmented samples. Each also has `face_weight`, the probability that `sample` draws its face."""
        samples, step = [], math.ceil(len(self.split.faces) / _MAX_VALIDATION_FACES)
        for face, weight in zip(self.split.faces[::step], self._face_weights[::step], strict=True):
            image, crop = self.split.store[face.image_index], augment.jitter_crop(face.crop, rng, strength=0.5)
            supervised = face.label.supervised_mask & is_inside_image(face.label.points, image.shape)
            points = crop.from_image(face.label.points, self.size)
            sample = self._create_sample(crop.extract(image, self.size), points, supervised, supervised, is_face=True)
            samples.append(sample | {"face_weight": np.array(weight, np.float32)})
        return samples

    @staticmethod
    def sample_perturbed_crop(face: StoredFace, rng: Generator) -> Crop:
        return augment.jitter_crop(face.crop, rng, strength=2.3 if rng.random() < 0.4 else 1.0)

    def _sample_negative(self, face: StoredFace, rng: Generator) -> Sample:
        random_value = rng.random()
        if random_value < 0.68 and self.split.hard_negatives:
            negative = self.split.sample_hard_negative(rng)
            crop = augment.jitter_crop(negative.crop, rng, strength=1.5)
            crop = crop.transform(factor=cmath.rect(1, rng.uniform(0, math.tau))) if rng.random() < 0.15 else crop
            pixels = crop.extract(self.split.store[negative.image_index], self.size)
            pixels = pixels[:, ::-1].copy() if rng.random() < 0.5 else pixels
        elif random_value > 0.9:
            # The search network can mispredict a face's roll, and the landmarks in such a crop would be wrong.
            rolled = face.crop.transform(factor=cmath.rect(1, rng.uniform(1.4, math.tau - 1.4)))
            pixels = augment.jitter_crop(rolled, rng, strength=1.5).extract(
                self.split.store[face.image_index], self.size
            )
        elif rng.random() < 0.55 and face.label.scene_boxes is None:
            # Hair, ears, neck and clothes. A larger offset could reach an unlabeled face.
            adjacent_crop = face.crop.transform(
                cmath.rect(rng.uniform(0.55, 0.9), rng.uniform(0, 7)), rng.uniform(0.5, 0.9)
            )
            pixels = adjacent_crop.extract(self.split.store[face.image_index], self.size)
        else:
            pixels = self.sample_background(rng)
        pixels = (
            augment.apply_gamma(pixels, rng)
            if rng.random() < _CLEAN_FRACTION
            else augment.apply_degradation(pixels, rng, _MIN_RESOLUTION_SCALE)
        )
        empty_mask = np.zeros(len(self._schema.names), bool)
        return self._create_sample(pixels, np.full(len(empty_mask), MISSING_POINT), empty_mask, empty_mask, False)

    def _apply_random_truncation(self, face: StoredFace, rng: Generator) -> tuple[Pixels, complex]:
        """Return the face's image and its top-left offset. With probability 0.08, its border crosses the face."""
        image = self.split.store[face.image_index]
        if rng.random() > 0.08:
            return image, 0
        distance = abs(face.crop.side) * rng.uniform(0.08, 0.45)
        edge = rng.integers(4)
        position = (face.crop.center.imag, face.crop.center.real)[edge % 2] + (distance if edge < 2 else -distance)
        position = int(np.clip(position, 1, image.shape[edge % 2] - 1))
        return [
            (image[:position], 0j),
            (image[:, :position], 0j),
            (image[position:], position * 1j),
            (image[:, position:], position + 0j),
        ][edge]

    def _apply_random_occlusion(self, pixels: Pixels, points: Points, rng: Generator) -> Array:
        """With probability 0.45, occlude part of `pixels` in place. Return the (n,) mask of occluded landmarks."""
        if rng.random() > 0.45:
            return np.zeros(len(points), bool)
        center = complex(*rng.uniform(0.1, 0.9, 2)) * self.size
        mask = augment.apply_occlusion(
            pixels, self.sample_background(rng), rng, center, self.size * rng.uniform(0.08, 0.27)
        )
        x, y = np.nan_to_num(points_to_xy(points)).round().clip(0, self.size - 1).astype(int).T
        return mask[y, x] > 0

    def _create_sample(
        self, pixels: Pixels, points: Points, supervised: Array, visible: Array, is_face: bool
    ) -> Sample:
        schema, default_points = self._schema, to_default_points(points, self._schema)
        eyes, frontal_distance = default_points[PUPIL_INDICES], len(pixels) / schema.crop_side
        pupil_distance = abs(eyes[0] - eyes[1]) if np.isfinite(eyes).all() else frontal_distance
        # A five-point label has the eye center at the pupil's index, and no eye outline.
        has_eye_center = np.zeros(2, bool)
        if schema.pupil_indices and schema.eye_outline_indices:
            has_outline = np.isfinite(default_points[EYE_OUTLINE_INDICES]).any(axis=1)
            has_eye_center = (visible & ~supervised)[schema.pupil_indices] & ~has_outline
        return {
            "pixels": pixels[None],
            "points": np.nan_to_num(points_to_xy(points)).astype(np.float32),
            "supervised_mask": supervised,
            "visible": visible,
            "known": np.isfinite(points) | (not is_face),
            "is_face": np.array(is_face, np.float32),
            "pupil_distance": np.array(max(pupil_distance, _MIN_PUPIL_DISTANCE_RATIO * frontal_distance), np.float32),
            "eye_centers": np.nan_to_num(points_to_xy(eyes)).astype(np.float32),
            "has_eye_center": has_eye_center,
        }
