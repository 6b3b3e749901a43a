"""Training crops for the eye network."""

import cmath
import math
from collections import Counter
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from tqdm import tqdm

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.eye_proportions import EYE_CROP_SIDE_IN_IRISES
from pupilmark_dataset.synthesis import occluders
from pupilmark_dataset.synthesis.eye_renderer import EyeGroundTruth, compute_visible_pupil_fraction, render_eye
from pupilmark_train.data import augment
from pupilmark_train.data.generators.base import Sample, Sampler
from pupilmark_train.data.generators.eye_degradation import apply_camera_effects
from pupilmark_train.data.generators.eye_images import EyeImage, augment_close_up, extract_face_eyes, prepare_close_up
from pupilmark_train.data.image_store import DataSplit
from pupilmark_train.recipe import EyeSpec

_SOURCE_FRACTIONS = {"close-ups": 0.34, "rendered": 0.44, "faces": 0.22}
_HARD_RENDER_FRACTION = 0.7
_NEGATIVE_FRACTION = 0.1
_COARSE_CROP_FRACTION = 0.22
_OVEREXPOSED_FRACTION = 0.1
# The fractions of crops at a uniformly random roll. In a face, the crop follows the head's roll.
_CLOSE_UP_ROTATED_FRACTION, _FACE_ROTATED_FRACTION = 0.55, 0.12
_MIN_OPENNESS = 0.2
# The visible fractions above which a pupil is unoccluded. A face's pupil has a nominal size, and gives only a center.
_MIN_UNOCCLUDED_FRACTION, _MIN_UNOCCLUDED_FACE_FRACTION = 0.8, 0.65


@dataclass(frozen=True, slots=True)
class _StoredEye:
    image_index: int
    truth: EyeGroundTruth


class EyeSampler(Sampler):
    """Edited and rendered eyes are precomputed, since creating one costs more than training on it."""

    def __init__(self, split: DataSplit, size: int, spec: EyeSpec) -> None:
        super().__init__(split, size)
        self._spec = spec
        self._pools: list[list[_StoredEye]] = []
        self._thresholds = np.zeros(0)

    def prepare_samples(self) -> None:
        rng, store = np.random.default_rng(0), self.split.store
        # Each person's close-ups are a separate pool, so that a person with many does not outweigh the others.
        pools: dict[tuple[str, str], list[_StoredEye]] = {}

        def add_to_pool(source: str, eye: EyeImage, person: str = "", repeat_count: int = 1) -> None:
            pools.setdefault((source, person), []).extend([_StoredEye(store.add(eye[0]), eye[1])] * repeat_count)

        for stored in tqdm(self.split.eyes, "editing eyes", leave=False, disable=None):
            original = prepare_close_up(store[stored.image_index], stored.label)
            add_to_pool("close-ups", original, stored.label.person, repeat_count=1 + self._spec.edits // 2)
            for _ in range(self._spec.edits):
                add_to_pool("close-ups", augment_close_up(*original, rng), stored.label.person)
        for face in self.split.faces:
            for _ in range(8 if face.label.iris_widths else 1):
                for eye in extract_face_eyes(store[face.image_index], face.label, rng):
                    add_to_pool("faces", eye)
        for _ in tqdm(range(self._spec.rendered), "rendering eyes", leave=False, disable=None):
            add_to_pool("rendered", render_eye(rng, hard=rng.random() < _HARD_RENDER_FRACTION))
        self._pools = list(pools.values())
        counts = Counter(source for source, _ in pools)
        fractions = np.array([_SOURCE_FRACTIONS[source] / counts[source] for source, _ in pools])
        self._thresholds = np.cumsum(fractions / fractions.sum())[:-1]

    def sample(self, rng: Generator) -> Sample:
        eye = augment.choose_random(rng, self._pools[int(np.searchsorted(self._thresholds, rng.random()))])
        image, truth = self.split.store[eye.image_index], eye.truth
        is_rotated = rng.random() < (_CLOSE_UP_ROTATED_FRACTION if truth.has_pupil_size else _FACE_ROTATED_FRACTION)
        crop = _create_centered_crop(truth, rng.uniform(0, 2 * math.pi) if is_rotated else rng.normal(0, 0.2))
        if rng.random() < _NEGATIVE_FRACTION:
            return _create_sample(self._sample_negative(image, truth, crop, rng), None, 0)
        is_overexposed = rng.random() < _OVEREXPOSED_FRACTION
        if rng.random() < _COARSE_CROP_FRACTION:
            crop = _sample_coarse_crop(crop, rng)
        else:
            # If the crop's size predicted an invisible iris, the network would be confident of a guess.
            is_size_uncertain = truth.has_faint_iris or is_overexposed or rng.random() < 0.2
            crop = _jitter_crop(crop, rng, zoom_sigma=0.26 if is_size_uncertain else 0.11)
        pixels, truth = self._add_obstruction(*self._extract_eye(image, truth, crop), rng)
        pixels = apply_camera_effects(pixels, rng, overexposed=is_overexposed)
        sample = _create_sample(pixels, truth, -cmath.phase(crop.side))
        return _mirror_sample(sample, self.size) if rng.random() < 0.5 else sample

    def create_validation_samples(self, rng: Generator) -> list[Sample]:
        """Return each validation eye upright, and at a random roll."""
        eyes = [prepare_close_up(self.split.store[eye.image_index], eye.label) for eye in self.split.eyes[:500]]
        samples = []
        for image, truth in eyes or [render_eye(rng) for _ in range(50)]:
            for roll in (0, rng.uniform(0, 2 * math.pi)):
                crop = _jitter_crop(_create_centered_crop(truth, roll), rng, zoom_sigma=0.12)
                samples.append(_create_sample(*self._extract_eye(image, truth, crop), -roll))
        return samples

    def _extract_eye(self, image: Pixels, truth: EyeGroundTruth, crop: Crop) -> EyeImage:
        """Return the pixels of `crop`, and `truth` in those pixels."""
        pupil, iris = (crop.ellipse_from_image(ellipse, self.size) for ellipse in (truth.pupil, truth.iris))
        return crop.extract(image, self.size), replace(truth, pupil=pupil, iris=iris)

    def _add_obstruction(self, pixels: Pixels, truth: EyeGroundTruth, rng: Generator) -> EyeImage:
        """Sometimes add the frame's edge, a goggle's rim, or a scene's reflection in eyeglasses."""
        random_value = rng.random()
        if random_value < 0.08:
            return _cut_by_frame_edge(pixels, truth, rng)
        if random_value < 0.12:
            clearance = truth.pupil.major / 2 + 3 + truth.iris.major * rng.uniform(0, 0.7)
            return occluders.add_goggle_rim(pixels, truth.pupil.center, clearance, rng), truth
        if random_value < 0.18 and self.split.backgrounds:
            weight = rng.uniform(0.05, 0.35) * cv2.mean(pixels)[0] / 128
            return cv2.addWeighted(pixels, 0.9, self.sample_background(rng), weight, 0), truth
        return pixels, truth

    def _sample_negative(self, image: Pixels, truth: EyeGroundTruth, crop: Crop, rng: Generator) -> Pixels:
        """Return an image with no visible eye. `crop` is centered on the eye in `image`."""
        split, random_value = self.split, rng.random()
        if random_value < 0.1:
            return occluders.render_blank_frame(self.size, rng)
        if random_value < 0.22:
            pixels = occluders.render_fingers(self.size, rng)
        elif random_value < 0.55 and split.backgrounds:
            pixels = np.rot90(self.sample_background(rng), int(rng.integers(4))).copy()
        elif random_value < 0.65 and split.backgrounds:
            pixels, truth = self._extract_eye(image, truth, _sample_coarse_crop(crop, rng))
            pixels = occluders.add_opaque_lens(pixels, truth.iris, self.sample_background(rng), rng)
        elif random_value < 0.9 and split.faces:
            face = augment.choose_random(rng, split.faces)
            # The eyes are 0.15 crop sides above the face's center: this is the nose, cheeks, mouth or forehead.
            y = rng.uniform(0.08, 0.45) if rng.random() < 0.7 else rng.uniform(-0.55, -0.36)
            zoom = augment.sample_log_uniform(rng, 0.08, 0.25) * crop.side / abs(crop.side)
            region = face.crop.transform(complex(rng.uniform(-0.4, 0.4), y), zoom)
            pixels = region.extract(split.store[face.image_index], self.size, channel=0)
        else:  # the skin above or below the eye
            offset = complex(rng.normal(0, 0.3), rng.choice([-1, 1]) * rng.uniform(0.75, 1)) * abs(crop.side)
            pixels = Crop(crop.center + offset, crop.side * rng.uniform(0.3, 0.6)).extract(image, self.size)
        if rng.random() < 0.12:
            pixels = occluders.add_goggle_rim(pixels, complex(self.size, self.size) / 2, rng.uniform(-10, 25), rng)
        return apply_camera_effects(pixels, rng, overexposed=rng.random() < _OVEREXPOSED_FRACTION)


def _create_centered_crop(truth: EyeGroundTruth, roll: float) -> Crop:
    return Crop(truth.iris.center, cmath.rect(EYE_CROP_SIDE_IN_IRISES * truth.iris.major, roll))


def _jitter_crop(crop: Crop, rng: Generator, zoom_sigma: float) -> Crop:
    x, y, zoom = rng.standard_normal(3).tolist()
    return crop.transform(complex(x, y) * 0.045, math.exp(zoom * zoom_sigma))


def _sample_coarse_crop(crop: Crop, rng: Generator) -> Crop:
    """Return a crop like the first one of a search."""
    crop = crop.transform(factor=augment.sample_log_uniform(rng, 0.55, 4))
    return crop.transform(complex(*rng.uniform(-0.36, 0.36, 2)))


def _cut_by_frame_edge(pixels: Pixels, truth: EyeGroundTruth, rng: Generator) -> EyeImage:
    """Replace one side of the crop by a replicated border, as `Crop.extract` does, or by black padding."""
    size, turn_count = len(pixels), int(rng.integers(4))
    rotation, center = (-1j) ** turn_count, complex(size - 1, size - 1) / 2
    pupil = truth.pupil.transform(rotation, center - center * rotation)
    row = int(np.clip(pupil.center.imag - truth.iris.major * rng.uniform(-0.05, 0.7), 0, size - 1))
    pixels = pixels.copy()
    rotated_view = np.rot90(pixels, turn_count)
    rotated_view[:row] = rotated_view[row] if rng.random() < 0.8 else 0
    fraction = compute_visible_pupil_fraction(row - 0.5, math.inf, pupil)
    return pixels, replace(truth, visible_pupil_fraction=min(truth.visible_pupil_fraction, fraction))


def _encode_ellipse(ellipse: Ellipse) -> list[float]:
    center, flattening = ellipse.center, ellipse.flattening
    return [center.real, center.imag, math.log(ellipse.major), flattening.real, flattening.imag]


def _create_sample(pixels: Pixels, truth: EyeGroundTruth | None, roll: float) -> Sample:
    """Encode the targets of `EyeTask`. `truth` is in crop pixels, or None without an eye; `roll` is in radians."""
    is_visible = truth is not None
    if truth is None:
        placeholder = Ellipse(0j, 1)
        truth = EyeGroundTruth(
            placeholder, placeholder, has_pupil_size=False, has_iris=False, openness=0, visible_pupil_fraction=0
        )
    is_open = truth.openness is None or truth.openness > _MIN_OPENNESS
    # Under a lowered eyelid of unknown opening, the eye is open if the pupil is visible, and otherwise unknown.
    has_open_label = truth.openness is not None or truth.visible_pupil_fraction > 0.3
    is_pupil_visible = is_open and truth.visible_pupil_fraction > 0.25
    min_fraction = _MIN_UNOCCLUDED_FRACTION if truth.has_pupil_size else _MIN_UNOCCLUDED_FACE_FRACTION
    known = [
        is_pupil_visible,
        is_pupil_visible and truth.has_pupil_size,
        truth.has_iris,
        truth.openness is not None,
        has_open_label,
    ]
    return {
        "pixels": pixels[None],
        "ellipses": np.array([_encode_ellipse(truth.pupil), _encode_ellipse(truth.iris)], np.float32),
        "openness": np.array(truth.openness or 0, np.float32),
        "roll": np.array([math.cos(roll), math.sin(roll)], np.float32) * is_visible,
        "flags": np.array([is_open, is_open and truth.visible_pupil_fraction > min_fraction, is_visible], np.float32),
        "known": np.array(known, np.float32),  # pupil center, pupil size, iris, openness, is_open
    }


def _mirror_sample(sample: Sample, size: int) -> Sample:
    ellipses = sample["ellipses"]
    ellipses[:, 0], ellipses[:, 4] = size - 1 - ellipses[:, 0], -ellipses[:, 4]
    sample["roll"][1] *= -1
    return sample | {"pixels": sample["pixels"][..., ::-1]}
