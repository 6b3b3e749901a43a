"""Hard negative mining: regions without a face that the search network proposes. Random crops are rarely hard."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from numpy.random import Generator
from tqdm import tqdm

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import is_inside_image
from pupilmark_train.data import augment
from pupilmark_train.data.image_store import DataSplit, HardNegative, StoredScene
from pupilmark_train.weights import SHIPPED_SEARCH_WEIGHTS, load_weights

_TILES_PER_IMAGE = 5
_MIN_TILE_PX = 128
_MAX_IMAGES = 10_000
_MIN_SCORE = 0.12
_BATCH_SIZE = 64
# A crop that differs from a face's box by this size ratio or more does not count as that face.
_MAX_SIZE_RATIO = 3


@torch.no_grad()
def mine_hard_negatives(split: DataSplit, device: torch.device) -> list[HardNegative]:
    """Run the shipped search network on the backgrounds and on the images with a bounding box for every face."""
    scenes = [*split.scenes, *(StoredScene(index, np.empty((0, 4)), ()) for index in split.backgrounds)]
    if not scenes:
        return []
    network = load_weights(SHIPPED_SEARCH_WEIGHTS).network.to(device)
    size, negatives = network.input_spec.size, []
    tiles = _sample_tiles(split, scenes, size, np.random.default_rng(0))
    while batch := list(islice(tiles, _BATCH_SIZE)):
        pixels = torch.from_numpy(np.stack([pixels for *_, pixels in batch])[:, None]).to(device)
        crops, scores = (output.cpu().numpy() for output in network(pixels))
        for row, column in np.argwhere(scores > _MIN_SCORE):
            scene, tile, _ = batch[row]
            x, y, side_x, side_y = crops[row, column].tolist()
            center = np.array(tile.to_image(np.array(complex(x, y)), size))
            crop = Crop(complex(center), complex(side_x, side_y) * tile.side / size)
            is_usable = abs(crop.side) > 8 and is_inside_image(center, split.store.get_shape(scene.image_index))
            if is_usable and not overlaps_face(crop, scene.boxes):
                negatives.append(HardNegative(scene.image_index, crop, float(scores[row, column])))
    return negatives


def overlaps_face(crop: Crop, boxes: Array) -> bool:
    """Return whether `crop` may contain one of the faces in `boxes`, (n, 4) as x, y, width and height."""
    centers, sizes = (boxes[:, :2] + boxes[:, 2:] / 2) @ (1, 1j), boxes[:, 2:].max(axis=1)
    larger, smaller = np.maximum(sizes, abs(crop.side)), np.minimum(sizes, abs(crop.side))
    return bool(((np.abs(centers - crop.center) < 0.6 * larger) & (larger < _MAX_SIZE_RATIO * smaller)).any())


def _sample_tiles(
    split: DataSplit, scenes: list[StoredScene], size: int, rng: Generator
) -> Iterator[tuple[StoredScene, Crop, Pixels]]:
    for index in tqdm(rng.permutation(len(scenes))[:_MAX_IMAGES], "mining hard negatives", leave=False, disable=None):
        image = split.store[scenes[index].image_index]
        for _ in range(_TILES_PER_IMAGE):
            tile = augment.sample_random_crop(image, rng, _MIN_TILE_PX)
            yield scenes[index], tile, tile.extract(image, size)
