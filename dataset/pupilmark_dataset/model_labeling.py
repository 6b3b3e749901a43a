"""Landmarks predicted with test-time augmentation, for use as training labels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark_dataset.labels import FaceAnnotation

# Shift in crop sides, and scale and roll as a complex factor. Each crop is also mirrored.
_CROP_PERTURBATIONS = ((0.015 + 0.015j, 0.97 + 0.04j), (-0.015 - 0.015j, 1.04 - 0.04j))
_BATCH_FACE_COUNT = 64
# Mean distance from the existing labels, in frontal interpupillary distances. Definitions differ by half of this.
_MAX_LABEL_DISTANCE = 0.1


@dataclass(frozen=True)
class Labeler:
    run_network: Callable[[Pixels], Array]
    """Maps (n, size, size) grayscale crops to (n, points, 2) landmarks in crop pixels."""
    input_size: int
    schema: LandmarkSchema = DEFAULT_SCHEMA

    def predict_points(self, faces: Iterable[tuple[Pixels, Crop]]) -> Iterator[Points]:
        """Yield the landmarks in image pixels for each image and face crop. The result is mirror-consistent."""
        size = self.input_size
        samples = (self._extract_crops(image, crop) for image, crop in faces)
        while batch := list(islice(samples, _BATCH_FACE_COUNT)):
            pixels = np.concatenate([crop_pixels for _, crop_pixels in batch])
            unmirrored, mirrored = np.split(
                xy_to_points(self.run_network(np.concatenate([pixels, pixels[..., ::-1]]))), 2
            )
            means = (unmirrored + size - 1 - mirrored[:, self.schema.mirror_indices].conjugate()) / 2
            for (crops, _), points in zip(batch, np.split(means, len(batch)), strict=True):
                yield np.mean([crop.to_image(row, size) for crop, row in zip(crops, points, strict=True)], axis=0)

    def _extract_crops(self, image: Pixels, face_crop: Crop) -> tuple[list[Crop], Pixels]:
        crops = [face_crop.transform(shift, factor) for shift, factor in _CROP_PERTURBATIONS]
        return crops, np.stack([crop.extract(image, self.input_size) for crop in crops])


def complete_labels(face: FaceAnnotation, predicted: Points, label_weight: float = 1.0) -> FaceAnnotation | None:
    """Return `face` with all points supervised, or None if `predicted` disagrees with its labels.

    A supervised point becomes `label_weight * label + (1 - label_weight) * prediction`.
    """
    if np.nanmean(np.abs(predicted - face.points)) > _MAX_LABEL_DISTANCE * abs(face.crop.side) / face.schema.crop_side:
        return None
    points = np.where(face.supervised_mask, predicted + label_weight * (face.points - predicted), predicted)
    return replace(face, points=points, supervised_mask=np.ones(len(points), bool))
