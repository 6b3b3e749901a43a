"""Training samples for the search network: crops of scenes, and mosaics of faces over backgrounds.

A scene is an image with a bounding box for every face.
"""

import cmath
import math

import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.inference.proposals import MIN_SEARCH_FACE_SIDE
from pupilmark_train.data import augment
from pupilmark_train.data.generators.base import Sample, Sampler
from pupilmark_train.data.image_store import DataSplit, StoredCrop

_MAX_FACE_COUNT = 12
_SCENE_PROBABILITY = 0.6
_UNIFORM_ROLL_PROBABILITY = 0.3
_MIN_FACE_SIDE = MIN_SEARCH_FACE_SIDE * 0.8
_MAX_UPSAMPLING = 1.6


class SearchSampler(Sampler):
    """A sample has `pixels`, `crops`, and two masks of the heatmap cells.

    `crops` is (faces, 4): center x, y and side vector x, y in input pixels, padded with NaN. `ignored` marks the cells
    near bounding boxes, so that a face with no crop does not count as background. `from_photo` marks the cells of
    pasted photographs, which may show unlabeled faces.
    """

    def __init__(self, split: DataSplit, size: int, stride: int) -> None:
        super().__init__(split, size)
        self._cell_slices = np.s_[stride // 2 :: stride, stride // 2 :: stride]
        self._cell_centers = (np.arange(size) + 1j * np.arange(size)[:, None])[self._cell_slices] - (0.5 + 0.5j)
        self._stride = stride
        self._scene_faces = [(scene, crop) for scene in split.scenes for crop in scene.crops]

    def sample(self, rng: Generator) -> Sample:
        ignored = from_photo = np.zeros(self._cell_centers.shape, bool)
        if self._scene_faces and rng.random() < _SCENE_PROBABILITY:
            pixels, faces, ignored = self._sample_scene(rng)
        else:
            pixels, faces, from_photo = self._sample_mosaic(rng)
        crops = np.full((_MAX_FACE_COUNT, 4), np.nan, np.float32)
        for row, crop in zip(crops, faces, strict=False):
            row[:] = crop.center.real, crop.center.imag, crop.side.real, crop.side.imag
        if rng.random() < 0.5:
            pixels, ignored, from_photo = pixels[:, ::-1].copy(), ignored[:, ::-1], from_photo[:, ::-1]
            crops[:, 0], crops[:, 3] = self.size - 1 - crops[:, 0], -crops[:, 3]
        pixels = (
            augment.apply_gamma(pixels, rng)
            if rng.random() < 0.5
            else augment.apply_degradation(pixels, rng, min_scale=0.55)
        )
        return {"pixels": pixels[None], "crops": crops, "ignored": ignored, "from_photo": from_photo}

    def _sample_scene(self, rng: Generator) -> tuple[Pixels, list[Crop], Array]:
        """Crop a scene. Return its pixels, its faces in input pixels, and the cells to ignore."""
        size, (scene, target_face) = self.size, augment.choose_random(rng, self._scene_faces)
        image = self.split.store[scene.image_index]
        if rng.random() < 0.15:
            input_crop = augment.sample_random_crop(image, rng, min_side=size)
        else:
            side = augment.sample_log_uniform(
                rng, _MIN_FACE_SIDE, np.clip(abs(target_face.side) * _MAX_UPSAMPLING, _MIN_FACE_SIDE, size)
            )
            roll = rng.uniform(0, math.tau) if rng.random() < _UNIFORM_ROLL_PROBABILITY else rng.normal(0, 0.1)
            input_crop = Crop(target_face.center, cmath.rect(size * abs(target_face.side) / side, roll))
            input_crop = input_crop.transform(complex(*rng.uniform(-0.5, 0.5, 2)) * (1 - 0.4 * side / size))
        origin, step = input_crop.get_pixel_grid(size)
        crops = [Crop((crop.center - origin) / step, crop.side / step) for crop in scene.crops]
        faces = [
            crop
            for crop in crops
            if _MIN_FACE_SIDE * 0.99 <= abs(crop.side) <= size * 1.2
            and 0 <= crop.center.real < size
            and 0 <= crop.center.imag < size
        ]
        centers = ((scene.boxes[:, :2] + scene.boxes[:, 2:] / 2) @ (1, 1j) - origin) / step
        sizes = scene.boxes[:, 2:].max(axis=1) / abs(step)
        is_relevant = (sizes > _MIN_FACE_SIDE / 2) & (np.abs(centers - size * (0.5 + 0.5j)) < size)
        radii = np.maximum(0.35 * sizes[is_relevant], self._stride)
        ignored = (np.abs(self._cell_centers[..., None] - centers[is_relevant]) < radii).any(axis=2)
        return input_crop.extract(image, size), faces, ignored

    def _sample_mosaic(self, rng: Generator) -> tuple[Pixels, list[Crop], Array]:
        """Combine one or four photographs. Return the pixels, the faces in input pixels, and the photographs' cells."""
        size = self.size
        pixels = self.sample_background(rng)
        from_photo = np.zeros((size, size), bool)
        faces: list[Crop] = []

        if rng.random() < 0.4:
            tiles = [(0, 0, size, size)]
        else:
            x, y = (rng.uniform(0.3, 0.7, 2) * size).astype(int).tolist()
            tiles = [(0, 0, x, y), (x, 0, size, y), (0, y, x, size), (x, y, size, size)]
        for left, top, right, bottom in tiles:
            tile = np.s_[top:bottom, left:right]
            random_value = rng.random()
            if random_value < 0.12:
                pixels[tile] = self.sample_background(rng)[tile]
                continue
            tile_side = min(right - left, bottom - top)
            side = augment.sample_log_uniform(rng, max(MIN_SEARCH_FACE_SIDE * 0.85, tile_side * 0.2), tile_side * 1.15)
            margin = min(side * (0.15 if len(tiles) == 1 else 0.4), tile_side / 2)
            center = complex(rng.uniform(left + margin, right - margin), rng.uniform(top + margin, bottom - margin))
            if random_value < 0.42 and self.split.hard_negatives:
                destination = Crop(center, cmath.rect(side, rng.normal(0, 0.4)))
                self._paste_crop(self.split.sample_hard_negative(rng), pixels, tile, destination, rng)
                continue
            face = augment.choose_random(rng, self.split.faces)
            is_rolled = rng.random() < _UNIFORM_ROLL_PROBABILITY
            roll = rng.uniform(0, math.tau) if is_rolled else cmath.phase(face.crop.side) + rng.normal(0, 0.12)
            faces.append(Crop(center, cmath.rect(side, roll)))
            from_photo[tile] = self._paste_crop(face, pixels, tile, faces[-1], rng)

        if rng.random() < 0.15:
            _apply_letterbox(pixels, faces, rng)
        return pixels, faces, from_photo[self._cell_slices]

    def _paste_crop(
        self, source: StoredCrop, pixels: Pixels, tile: tuple[slice, slice], destination: Crop, rng: Generator
    ) -> Array:
        """Fill `tile` with the image of `source`, so that its crop maps to `destination`. Return the pasted mask."""
        size, image = self.size, self.split.store[source.image_index]
        step = source.crop.side / destination.side
        input_crop = Crop(source.crop.center + ((size - 1) * (0.5 + 0.5j) - destination.center) * step, step * size)
        patch = input_crop.extract(image, size)
        if rng.random() < 0.25:
            occlusion_center = destination.transform(complex(*rng.uniform(-0.45, 0.45, 2))).center
            augment.apply_occlusion(
                patch, pixels, rng, occlusion_center, abs(destination.side) * rng.uniform(0.1, 0.27)
            )
        mask = np.ones((size, size), bool)
        if rng.random() < 0.6:
            # Keep the background beyond the photograph's border. Otherwise the border is replicated, as in deployment.
            (a, b, c), (d, e, f) = input_crop.get_affine_matrix(size).astype(np.float32)
            x, y = np.arange(size, dtype=np.float32), np.arange(size, dtype=np.float32)[:, None]
            height, width = image.shape
            mask = (abs(a * x + c - width / 2 + b * y) < width / 2) & (abs(d * x + f - height / 2 + e * y) < height / 2)
        np.copyto(pixels[tile], patch[tile], where=mask[tile])
        return mask[tile]


def _apply_letterbox(pixels: Pixels, faces: list[Crop], rng: Generator) -> None:
    """Replicate one row to the bottom or one column to the right, as for an input that extends beyond its image."""
    size = len(pixels)
    is_horizontal = rng.random() < 0.5
    face_ends = [(face.center.real if is_horizontal else face.center.imag) + abs(face.side) * 0.3 for face in faces]
    border_index = int(max([size * rng.uniform(0.5, 0.9), *face_ends]))
    if border_index < size:
        lines = pixels.T if is_horizontal else pixels
        lines[border_index:] = lines[border_index]
