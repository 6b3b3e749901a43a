"""Face proposals: the search network, run on multi-scale tiles of an image."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.pyramid import ImagePyramid
from pupilmark.inference.tasks import Task

if TYPE_CHECKING:
    from pupilmark.backends.base import Runner

MIN_SEARCH_FACE_SIDE = 20
"""The smallest face that the search network is trained to find, as a crop side in its input pixels."""

_MIN_FACE_PX = 32
_MIN_FACE_FRACTION = 1 / 50  # of the image's longer side; this bounds the number of tiles
_MAX_ZOOM_STEP = 2.6
_TILE_OVERLAP = 0.25
_MIN_SCORE = 0.25


class Proposal(NamedTuple):
    crop: Crop
    score: float


@lru_cache(maxsize=16)
def get_search_levels(height: int, width: int, input_size: int) -> list[list[Crop]]:
    """Return tiles by level, in search order: the whole image, finer tilings, then zoomed-out and rotated copies."""
    full_image = Crop(complex(width - 1, height - 1) / 2, max(height, width))
    max_tile_side = abs(full_image.side)
    min_tile_side = max(_MIN_FACE_PX, max_tile_side * _MIN_FACE_FRACTION) * input_size / MIN_SEARCH_FACE_SIDE
    tiling_count = (
        math.ceil(math.log(max_tile_side / min_tile_side, _MAX_ZOOM_STEP)) if max_tile_side > min_tile_side * 1.2 else 0
    )
    tilings = [
        [
            Crop(complex(x, y), side)
            for y in _compute_tile_centers(height, side)
            for x in _compute_tile_centers(width, side)
        ]
        for side in np.geomspace(max_tile_side, min_tile_side, tiling_count + 1)[1:].tolist()
    ]
    # Zoomed out for a face that overflows the image, and rotated, since the network is most accurate on upright faces.
    return [[full_image], *tilings, [full_image.transform(factor=factor) for factor in (2, 1j, -1j, -1)]]


def propose_faces(search: "Runner", image: Pixels | ImagePyramid, tiles: Iterable[Crop]) -> Task[list[Proposal]]:
    """Return candidate face crops from `tiles`, in descending order of score times size."""
    pyramid = image if isinstance(image, ImagePyramid) else ImagePyramid(image)
    return run_search(search, list(tiles), pyramid.extract)


def run_search(
    search: "Runner", tiles: Sequence[Crop], extract_tile: Callable[[Crop, int], Pixels]
) -> Task[list[Proposal]]:
    """Like `propose_faces`, where `extract_tile(tile, size)` returns the network input for each tile."""
    size, proposals = search.input_spec.size, []
    crops, scores = yield search, [extract_tile(tile, size) for tile in tiles]
    for row, tile in enumerate(tiles):
        origin, step = tile.get_pixel_grid(size)
        for index, score in enumerate(scores[row].tolist()):
            if score < _MIN_SCORE:
                break
            x, y, side_x, side_y = crops[row, index].tolist()
            if abs(side := complex(side_x, side_y)) > MIN_SEARCH_FACE_SIDE / 2:
                proposals.append(Proposal(Crop(complex(x, y) * step + origin, side * step), score))
    return sorted(proposals, key=lambda proposal: -proposal.score * abs(proposal.crop.side))


def _compute_tile_centers(length: int, side: float) -> list[float]:
    if length <= side:
        return [(length - 1) / 2]
    tile_count = math.ceil((length - side) / (side * (1 - _TILE_OVERLAP))) + 1
    return np.linspace((side - 1) / 2, length - (side + 1) / 2, tile_count).tolist()
