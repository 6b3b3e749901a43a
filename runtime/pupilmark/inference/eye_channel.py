"""Selects the color channel in which an eye is measured."""

import numpy as np

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop

RED_CHANNEL = 0
"""The default: it shows a pupil in a brown iris best, and is the nearest of the three to infrared."""

# About the iris, in a crop that is centered on it.
_REGION_IN_CROP_SIDES, _REGION_SIZE = 0.65, 24
_CLIPPED_LEVEL, _NOISE_LEVEL = 250, 32
_MIN_ADVANTAGE = 1.3


def select_channel(image: Pixels, crop: Crop, preferred_channel: int = RED_CHANNEL) -> int:
    """Return the channel of `image` with the most contrast between the darkest and the median pixels in `crop`.

    Clipped pixels count against a channel, as in the red of infrared on a color sensor. Another channel replaces
    `preferred_channel` only if it is clearly better, so that a video does not alternate between two.
    """
    if image.ndim == 2:
        return preferred_channel
    region = crop.transform(factor=_REGION_IN_CROP_SIDES).extract(image, _REGION_SIZE, keep_color=True, max_step=np.inf)
    scores = []
    for levels in np.sort(region.reshape(-1, 3).T, kind="stable"):
        darkest, median = levels.item(len(levels) // 100), levels.item(len(levels) // 2)
        unclipped_fraction = int(levels.searchsorted(_CLIPPED_LEVEL)) / len(levels)
        scores.append(unclipped_fraction * (median - darkest) / (median + _NOISE_LEVEL))
    best_channel = scores.index(max(scores))
    return best_channel if scores[best_channel] > _MIN_ADVANTAGE * scores[preferred_channel] else preferred_channel
