"""The interface of the sample generators, and the collation of their samples into batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pupilmark.arrays import Array, Pixels
from pupilmark_train.data import augment
from pupilmark_train.data.image_store import DataSplit

Sample = dict[str, Array]
Batch = dict[str, Tensor]


class Sampler(ABC):
    """Draws augmented samples from the training or the validation split."""

    def __init__(self, split: DataSplit, size: int) -> None:
        self.split = split
        self.size = size

    def prepare_samples(self) -> None:  # noqa: B027 (optional hook)
        """Precompute the data that `sample` draws from."""

    @abstractmethod
    def sample(self, rng: Generator) -> Sample: ...

    def create_validation_samples(self, rng: Generator) -> list[Sample]:
        return [self.sample(rng) for _ in range(min(len(self.split.faces), 1000))]

    def sample_background(self, rng: Generator) -> Pixels:
        """Return a (size, size) image with no face: a background crop, or a highly magnified region of a face image."""
        split = self.split
        if split.backgrounds and (rng.random() < 0.85 or not split.faces):
            image = split.store[augment.choose_random(rng, split.backgrounds)]
            return augment.sample_random_crop(image, rng, min_side=self.size / 4).extract(image, self.size)
        face = augment.choose_random(rng, split.faces)
        region = face.crop.transform(complex(*rng.uniform(-0.9, 0.9, 2)), rng.uniform(0.15, 0.35))
        return region.extract(split.store[face.image_index], self.size)


def collate_samples(samples: Iterable[Sample], device: torch.device) -> Batch:
    samples = list(samples)
    return {key: torch.from_numpy(np.stack([sample[key] for sample in samples])).to(device) for key in samples[0]}
