"""A grayscale image pyramid, shared by the crops that a face search extracts from one image."""

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop, count_halvings, halve_image
from pupilmark.imaging.conversion import to_gray


class ImagePyramid:
    """`extract` returns the same pixels as `Crop.extract`, but computes each downscaled level only once."""

    def __init__(self, image: Pixels) -> None:
        self.shape = image.shape
        self._levels = [image]

    def extract(self, crop: Crop, size: int) -> Pixels:
        level = count_halvings(abs(crop.side) / size, self.shape)
        while len(self._levels) <= level:
            height, width = self._levels[-1].shape[:2]
            self._levels.append(to_gray(halve_image(self._levels[-1][: height & ~1, : width & ~1])))
        scale = 1 << level
        level_crop = Crop((crop.center - (scale - 1) * (0.5 + 0.5j)) / scale, crop.side / scale)
        return level_crop.extract(self._levels[level], size)
