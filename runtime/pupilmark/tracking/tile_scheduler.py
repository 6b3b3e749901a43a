"""Selects the search tiles to run in each frame, from where the video changed."""

from collections.abc import Sequence
from itertools import chain, pairwise

import cv2
import numpy as np

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.thumbnail import Thumbnail

# Change is measured in units of the area of the smallest face that a tile can detect.
_SATURATION = 1.5
_COARSE_LEVEL_GAIN = 1.15
# A tile's baseline change, such as from foliage or a screen, gets a low weight.
_BASELINE_RATE, _BASELINE_MARGIN, _BASELINE_CHANGE_WEIGHT = 0.1, 1.5, 0.1
_DECAY_PER_FRAME = 0.7
# A searched tile keeps some priority, so a face missed through blur is retried when no other tile has changed.
_DECAY_PER_SEARCH = 0.05
_PRIORITY_PER_FRAME_WAITED = 0.002
_IDLE_PRIORITY = 0.05
_IDLE_TILE_COUNT = 2
_WHOLE_FRAME_INTERVAL = 3


class TileScheduler:
    """Ranks tiles by their change above baseline since they were last searched, and otherwise round-robin."""

    def __init__(self, levels: Sequence[Sequence[Crop]], thumbnail: Thumbnail, min_face_fraction: float) -> None:
        """`levels` are from `get_search_levels`. `min_face_fraction` is the smallest face's side over its tile's."""
        self._tiles = list(chain(*levels))
        regions = [region for tiles in levels for region in _compute_nearest_regions(tiles, thumbnail)]
        top, bottom, left, right = np.array(regions).T
        self._corners = np.ravel_multi_index(
            ([bottom, top, top, bottom], [right, left, right, left]), np.add(thumbnail.pixels.shape, 1)
        )
        sides = np.array([abs(tile.side) for tile in self._tiles])
        self._face_areas = (sides * min_face_fraction / thumbnail.stride) ** 2
        self._gains = (sides / sides.min()) ** np.log(_COARSE_LEVEL_GAIN)
        self._baseline, self._change_priorities, self._frames_since_search = np.zeros((3, len(sides)))
        self._frame_count = 0

    def record_change(self, mask: Pixels) -> None:
        """`mask` is 1 at the thumbnail's changed pixels."""
        corners = cv2.integral(mask).take(self._corners)
        change = (corners[0] + corners[1] - corners[2] - corners[3]) / self._face_areas
        excess_change = np.maximum(change - _BASELINE_MARGIN * self._baseline, 0)
        change_priority = np.minimum(excess_change, _SATURATION) + _BASELINE_CHANGE_WEIGHT * np.minimum(change, 1)
        self._change_priorities = self._change_priorities * _DECAY_PER_FRAME + change_priority * self._gains
        self._frame_count += 1
        self._baseline += max(_BASELINE_RATE, 1 / self._frame_count) * (change - self._baseline)

    def select_tiles(self, max_count: int) -> list[Crop]:
        """Return the tiles to search in this frame; fewer than `max_count` if little has changed."""
        self._frames_since_search += 1
        priorities = self._change_priorities + _PRIORITY_PER_FRAME_WAITED * self._frames_since_search
        if self._frames_since_search[0] >= _WHOLE_FRAME_INTERVAL:
            # Tile 0 is the whole frame. Most faces are large, so changing tiles must not starve it.
            priorities[0] = np.inf
        ranked = np.argsort(-priorities, kind="stable")[:max_count].tolist()
        if all(self._change_priorities[index] < _IDLE_PRIORITY for index in ranked):
            ranked = ranked[:_IDLE_TILE_COUNT]
        for index in ranked:
            self._change_priorities[index] *= _DECAY_PER_SEARCH
            self._frames_since_search[index] = 0
        return [self._tiles[index] for index in ranked]


def _compute_nearest_regions(tiles: Sequence[Crop], thumbnail: Thumbnail) -> list[tuple[int, int, int, int]]:
    """Return (top, bottom, left, right) of the thumbnail pixels that are nearest to each tile of one level."""

    def split_axis(centers: set[float], length: int) -> dict[float, tuple[int, int]]:
        sorted_centers = sorted(centers)
        boundaries = [round((first + second) / (2 * thumbnail.stride)) for first, second in pairwise(sorted_centers)]
        return dict(zip(sorted_centers, pairwise([0, *boundaries, length]), strict=True))

    rows = split_axis({tile.center.imag for tile in tiles}, thumbnail.pixels.shape[0])
    columns = split_axis({tile.center.real for tile in tiles}, thumbnail.pixels.shape[1])
    return [(*rows[tile.center.imag], *columns[tile.center.real]) for tile in tiles]
