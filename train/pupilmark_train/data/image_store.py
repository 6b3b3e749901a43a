"""Training images, decoded once into a temporary file so that a large dataset is never held in memory."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from tqdm import tqdm

from pupilmark.arrays import Array, Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import get_resize_offset, is_inside_image
from pupilmark.imaging.conversion import to_gray
from pupilmark.imaging.image_io import read_image
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation

_MAX_BACKGROUND_SIDE = 512
_MAX_CLOSE_UP_SIDE = 400
_MAX_DECODER_THREADS = 8
_IMAGES_PER_THREAD = 4

Result = TypeVar("Result")


@dataclass(frozen=True)
class ImageCacheSpec:
    """The region and resolution of each face's image that a task needs. Limits are in pixels."""

    color: bool = False
    context_sides: float = 2.5
    """The half width of the stored region, in crop sides from the center of the face's crop."""
    max_face_side: float = 200
    max_image_side: float = math.inf
    close_ups: bool = False
    """Whether the task accepts labeled close-ups of eyes, in addition to faces."""
    scenes: bool = False
    """Whether the task uses whole images with a bounding box for every face, and hard negatives."""


class ImageStore:
    """An append-only sequence of uint8 arrays, backed by a temporary file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (lives as long as the store)
        self._offsets_and_shapes: list[tuple[int, tuple[int, ...]]] = []

    def add(self, image: Pixels) -> int:
        self._offsets_and_shapes.append((self._file.seek(0, 2), image.shape))
        self._file.write(image.tobytes())
        self._file.flush()
        return len(self._offsets_and_shapes) - 1

    def get_shape(self, index: int) -> tuple[int, ...]:
        return self._offsets_and_shapes[index][1]

    def __getitem__(self, index: int) -> Pixels:
        start, shape = self._offsets_and_shapes[index]
        # Forked workers share the file offset, so reads must not move it.
        return np.frombuffer(os.pread(self._file.fileno(), math.prod(shape), start), np.uint8).reshape(shape)


@dataclass(frozen=True)
class StoredCrop:
    image_index: int
    crop: Crop


@dataclass(frozen=True)
class StoredFace(StoredCrop):
    label: FaceAnnotation
    """In pixels of the stored image."""


@dataclass(frozen=True)
class HardNegative(StoredCrop):
    score: float
    """The search network's face score."""


@dataclass(frozen=True)
class StoredScene:
    """A whole image with a bounding box for every face."""

    image_index: int
    boxes: Array
    """(n, 4) x, y, width and height."""
    crops: Sequence[Crop]
    """The crops of the faces that have landmarks."""


@dataclass(frozen=True)
class StoredEye:
    image_index: int
    label: EyeAnnotation


@dataclass(frozen=True)
class DataSplit:
    store: ImageStore
    faces: Sequence[StoredFace]
    backgrounds: Sequence[int]
    hard_negatives: Sequence[HardNegative] = ()
    eyes: Sequence[StoredEye] = ()
    scenes: Sequence[StoredScene] = ()

    def __len__(self) -> int:
        return len(self.faces) + len(self.eyes)

    def sample_hard_negative(self, rng: np.random.Generator) -> HardNegative:
        """Draw a hard negative with a probability that is proportional to its score."""
        cumulative = self._cumulative_scores
        return self.hard_negatives[int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))]

    @cached_property
    def _cumulative_scores(self) -> Array:
        return np.cumsum([negative.score for negative in self.hard_negatives])


def store_faces(
    store: ImageStore, faces: Iterable[FaceAnnotation], cache_spec: ImageCacheSpec
) -> tuple[list[StoredFace], list[StoredScene]]:
    """Add the faces' regions and, if `cache_spec.scenes`, their images to `store`. Each image is decoded once."""
    faces_by_image: dict[Path, list[FaceAnnotation]] = defaultdict(list)
    for face in faces:
        faces_by_image[face.image].append(face)

    def extract_faces(path: Path) -> tuple[list[tuple[Pixels, FaceAnnotation]], Pixels | None]:
        image = read_image(path) if cache_spec.color else to_gray(read_image(path))
        is_scene = cache_spec.scenes and any(face.scene_boxes is not None for face in faces_by_image[path])
        return [_extract_face(image, face, cache_spec) for face in faces_by_image[path]], image if is_scene else None

    stored, scenes = [], []
    for path, (regions, image) in zip(
        faces_by_image, _map_images(extract_faces, list(faces_by_image), "faces"), strict=True
    ):
        stored += [StoredFace(store.add(region), label.crop, label) for region, label in regions]
        if image is not None:
            boxed_faces = [face for face in faces_by_image[path] if face.scene_boxes is not None]
            scenes.append(
                StoredScene(
                    store.add(image), np.asarray(boxed_faces[0].scene_boxes), [face.crop for face in boxed_faces]
                )
            )
    return stored, scenes


def store_eyes(store: ImageStore, eyes: Iterable[EyeAnnotation]) -> list[StoredEye]:
    stored = []
    for eye in tqdm(eyes, "reading eyes", leave=False, disable=None):
        image = read_image(eye.image)
        scale = min(1.0, _MAX_CLOSE_UP_SIDE / max(image.shape))
        shift = get_resize_offset(scale)
        label = replace(
            eye, pupil=eye.pupil.transform(scale, shift), iris=eye.iris and eye.iris.transform(scale, shift)
        )
        stored.append(StoredEye(store.add(_downsample(image, scale)), label))
    return stored


def store_backgrounds(store: ImageStore, paths: Sequence[Path]) -> list[int]:
    def read_background(path: Path) -> Pixels:
        image = to_gray(read_image(path))
        return _downsample(image, _MAX_BACKGROUND_SIDE / max(image.shape))

    return [store.add(image) for image in _map_images(read_background, paths, "backgrounds")]


def _map_images(function: Callable[[Path], Result], paths: Sequence[Path], description: str) -> Iterator[Result]:
    """Yield `function(path)` in order, computed on several threads in chunks that bound the memory use."""
    thread_count = min(max(cv2.getNumThreads(), 1), _MAX_DECODER_THREADS)
    chunk_size = thread_count * _IMAGES_PER_THREAD
    with ThreadPoolExecutor(thread_count) as pool:
        for start in tqdm(range(0, len(paths), chunk_size), f"reading {description}", leave=False, disable=None):
            yield from pool.map(function, paths[start : start + chunk_size])


def _extract_face(image: Pixels, face: FaceAnnotation, cache_spec: ImageCacheSpec) -> tuple[Pixels, FaceAnnotation]:
    if not is_inside_image(face.points, image.shape).any():
        raise PupilmarkError(
            f"{face.image}: every label lies outside the image; check that the labels are this image's"
        )
    crop = face.crop
    radius = min(abs(crop.side) * cache_spec.context_sides, 2 * max(image.shape))
    left, top = max(0, int(crop.center.real - radius)), max(0, int(crop.center.imag - radius))
    region = image[top : int(crop.center.imag + radius) + 1, left : int(crop.center.real + radius) + 1]
    scale = min(1.0, cache_spec.max_face_side / abs(crop.side), cache_spec.max_image_side / max(region.shape))
    return _downsample(region, scale), face.rescale(complex(left, top), scale)


def _downsample(image: Pixels, scale: float) -> Pixels:
    return image if scale >= 1 else cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
