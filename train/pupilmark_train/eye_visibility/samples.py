"""Face crops for the eye visibility classifier, with synthetic occluders and degradations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, PUPIL_INDICES
from pupilmark_dataset.synthesis import eye_occluders, eye_warps
from pupilmark_train.data import augment

CROP_SIZE, PADDED_SIZE = 96, 144
# Between these fractions of occlusion, an eye may count as either visible or hidden, so it has no label.
_MAX_VISIBLE_COVERAGE, _MIN_HIDDEN_COVERAGE = 0.15, 0.8
_MIN_RESOLUTION_SCALE = 0.55


@dataclass
class FaceCrop:
    """A face whose eyes are both visible."""

    pixels: Pixels
    """(PADDED_SIZE, PADDED_SIZE): the face's crop, with a margin."""
    points: Points
    """(17,) the landmark network's prediction, in `pixels`."""


def get_eye_centers(points: Points) -> Points:
    return points[EYE_OUTLINE_INDICES][:, ::2].mean(axis=1)


def create_sample(face: FaceCrop, textures: Sequence[Pixels], rng: Generator) -> tuple[Pixels, Array]:
    """Return a random (CROP_SIZE, CROP_SIZE) variant of `face`, and the (2,) visibility of its eyes.

    That is 1 for a visible eye, 0 for a hidden one, and NaN for one that is partly hidden.
    """
    crop = augment.jitter_crop(Crop.from_landmarks(face.points), rng, strength=0.6)
    points = crop.from_image(face.points, CROP_SIZE)
    if rng.random() < 0.15:
        padded = crop.transform(factor=PADDED_SIZE / CROP_SIZE).extract(face.pixels, PADDED_SIZE)
        pixels, points = augment.apply_pose_warp(padded, points, CROP_SIZE, rng)
    else:
        pixels = crop.extract(face.pixels, CROP_SIZE)
    pixels = _vary_visible_eyes(pixels, points, textures, rng)
    pixels, coverage = _apply_random_occluder(pixels, get_eye_centers(points), textures, rng)
    visibility = np.select([coverage > _MIN_HIDDEN_COVERAGE, coverage > _MAX_VISIBLE_COVERAGE], [0, np.nan], 1)
    if rng.random() < 0.5:
        return augment.apply_gamma(pixels, rng), visibility
    return augment.apply_degradation(pixels, rng, _MIN_RESOLUTION_SCALE), visibility


def _sample_texture(textures: Sequence[Pixels], rng: Generator) -> Pixels:
    image = augment.choose_random(rng, textures)
    return augment.sample_random_crop(image, rng, CROP_SIZE / 2).extract(image, CROP_SIZE)


def _vary_visible_eyes(pixels: Pixels, points: Points, textures: Sequence[Pixels], rng: Generator) -> Pixels:
    """Vary the gaze, the eyelids and the lighting, and add clear glasses. None of these hides an eye."""
    eyes, random_value = get_eye_centers(points), rng.random()
    if random_value < 0.15:
        shift = rng.uniform(-0.5, 0.5)
        for side in range(2):
            eye_warps.shift_gaze(pixels, points, side, shift)
    elif random_value < 0.27:
        pixels = eye_occluders.simulate_infrared(pixels, eyes, points[PUPIL_INDICES], rng)
    if rng.random() < 0.2:
        fraction = min(1.0, rng.uniform(0.5, 1.4))
        for side in range(2):
            eye_warps.close_eyelid(pixels, points, side, fraction)
    if rng.random() < 0.15:
        pixels = eye_occluders.paint_glasses(pixels, eyes, rng, _sample_texture(textures, rng), opaque=False)
    return pixels


def _apply_random_occluder(
    pixels: Pixels, eyes: Points, textures: Sequence[Pixels], rng: Generator
) -> tuple[Pixels, Array]:
    """Return the image, with or without an occluder, and the (2,) fraction of each eye that is occluded."""
    random_value, mask = rng.random(), np.zeros(pixels.shape, np.float32)
    if random_value < 0.17:
        pixels = eye_occluders.paint_glasses(pixels, eyes, rng, _sample_texture(textures, rng), opaque=True)
        mask += 1
    elif random_value < 0.29:
        pixels, mask = eye_occluders.paint_hand(pixels, eyes, rng)
    elif random_value < 0.39:
        center = eyes[rng.integers(2)] + complex(*rng.normal(0, 4, 2))
        mask = augment.apply_occlusion(pixels, _sample_texture(textures, rng), rng, center, rng.uniform(7, 30))
    elif random_value < 0.43:
        # Beyond a frame's edge, a crop repeats the last row or column.
        turn_count = augment.choose_random(rng, [0, 1, 3])  # the top, right or left edge
        rows, mask_rows = np.rot90(pixels, turn_count), np.rot90(mask, turn_count)
        edge = int(rng.integers(CROP_SIZE // 4, CROP_SIZE // 2 + 4))
        rows[:edge], mask_rows[:edge] = rows[edge], 1
    return pixels, eye_occluders.compute_coverage(mask, eyes)
