"""Rotated square crops. Training, calibration, evaluation and inference all extract them with this module."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import mul

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.schema import DEFAULT_SCHEMA, STANDARD_CROP_CENTER, LandmarkSchema
from pupilmark.geometry.schema import SIDE_IN_PUPIL_DISTANCES as SIDE_IN_PUPIL_DISTANCES

# The mouth corners get extra weight. A fit to the eyes alone shrinks with yaw and leaves the mouth outside the crop.
_MOUTH_FIT_WEIGHT = 3

# In source pixels per sample. Bilinear sampling aliases above this step, which turns sensor noise into jitter.
_MAX_STEP = 1.7
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


# Ridge weight, in squared crop sides. Collinear landmarks do not determine the foreshortening, which then stays 0.
_FORESHORTENING_RIDGE = 0.002
# Frontal faces differ from the template's aspect ratio by up to this much, which must not change their crop.
_FRONTAL_FORESHORTENING = 0.08
_MAX_FORESHORTENING = 1.5


def get_crop_template(schema: LandmarkSchema = DEFAULT_SCHEMA) -> Points:
    """Return the (n,) landmarks of a typical face, in crop sides from the crop's center."""
    return (schema.template - schema.crop_center) / schema.crop_side


@lru_cache(maxsize=256)
def _build_affine_solver(schema: LandmarkSchema, presence_mask: bytes) -> Array:
    """Return the (3, n) matrix from landmarks to the least-squares `center`, `similarity` and `foreshortening` of
    `points = center + similarity * template + foreshortening * conj(template)`.

    `presence_mask` has a byte for each landmark, which is 0 for one that is missing.
    """
    template, weights = get_crop_template(schema), np.frombuffer(presence_mask, bool).astype(float)
    weights[schema.mouth_indices] *= _MOUTH_FIT_WEIGHT
    basis = np.stack([np.ones(len(template)), template, template.conjugate()], axis=1)
    weighted = basis.conjugate().T * (weights / weights.sum())
    return np.linalg.pinv(weighted @ basis + np.diag([0, 0, _FORESHORTENING_RIDGE])) @ weighted


@cache
def _get_solver_rows(schema: LandmarkSchema) -> list[list[complex]]:
    """Return the solver for a complete landmark set as lists: for so few points, Python is faster than NumPy."""
    return _build_affine_solver(schema, bytes([1] * len(schema.names))).tolist()


def fit_template(points: Points, schema: LandmarkSchema = DEFAULT_SCHEMA) -> tuple[complex, complex, complex]:
    """Fit the affine map from the crop template to (n,) landmarks, which are NaN where missing.

    Returns (center, similarity, foreshortening).
    `abs(foreshortening / similarity)` is 0 for a frontal face, and approaches 1 in profile.
    """
    return tuple((_build_affine_solver(schema, np.isfinite(points).tobytes()) @ np.nan_to_num(points)).tolist())


@dataclass(frozen=True, slots=True)
class Crop:
    """A rotated square in image pixels."""

    center: complex
    side: complex
    """The vector along the top edge: its length is the size, and its angle the roll."""

    @classmethod
    def from_landmarks(cls, points: Points | list[complex], schema: LandmarkSchema = DEFAULT_SCHEMA) -> "Crop":
        """Return the face crop for (n,) landmarks. Its size and roll are invariant to the head's yaw."""
        values = points if isinstance(points, list) else points.tolist()
        center_row, similarity_row, foreshortening_row = _get_solver_rows(schema)
        if len(values) != len(center_row):
            raise ValueError(f"points has {len(values)} landmarks; expected {len(center_row)}")
        return cls._from_affine(
            sum(map(mul, center_row, values)),
            sum(map(mul, similarity_row, values)),
            sum(map(mul, foreshortening_row, values)),
        )

    @classmethod
    def from_partial_landmarks(cls, points: Points, schema: LandmarkSchema = DEFAULT_SCHEMA) -> "Crop":
        """Like `from_landmarks`, with NaN for missing landmarks. At least two must be present."""
        return cls._from_affine(*fit_template(points, schema))

    @classmethod
    def _from_affine(cls, center: complex, similarity: complex, foreshortening: complex) -> "Crop":
        # Yaw and pitch shorten one axis. The other keeps its scale: the map's largest singular value, which is
        # abs(similarity) + abs(foreshortening).
        ratio = abs(foreshortening) / abs(similarity) if similarity else 0.0
        return cls(center, similarity * (1 + min(max(ratio - _FRONTAL_FORESHORTENING, 0.0), _MAX_FORESHORTENING)))

    @classmethod
    def from_box(cls, x: float, y: float, width: float, height: float) -> "Crop":
        return cls(complex(x + (width - 1) / 2, y + (height - 1) / 2), complex((width + height) / 2))

    def transform(self, shift: complex = 0, factor: complex = 1) -> "Crop":
        """Return this crop shifted by `shift` sides along its own axes, then scaled and rotated by `factor`."""
        return Crop(self.center + shift * self.side, self.side * factor)

    def to_schema_crop(self, schema: LandmarkSchema) -> "Crop":
        """Convert a standard face crop, such as a search proposal, to the crop that a network of `schema` takes."""
        shift = (schema.crop_center - STANDARD_CROP_CENTER) / SIDE_IN_PUPIL_DISTANCES
        return self.transform(shift, schema.crop_side / SIDE_IN_PUPIL_DISTANCES)

    def get_distance(self, other: "Crop") -> float:
        """Return an upper bound on the distance between corresponding corners, in sides of this crop."""
        return (abs(self.center - other.center) + abs(self.side - other.side) * 0.71) / abs(self.side)

    def to_image(self, points: Points, size: int) -> Points:
        """Map `points` from pixels of the crop, extracted at `size` x `size`, to image pixels."""
        origin, step = self.get_pixel_grid(size)
        return points * step + origin

    def from_image(self, points: Points, size: int) -> Points:
        """The inverse of `to_image`."""
        origin, step = self.get_pixel_grid(size)
        return (points - origin) / step

    def ellipse_from_image(self, ellipse: Ellipse, size: int) -> Ellipse:
        origin, step = self.get_pixel_grid(size)
        return ellipse.transform(1 / step, -origin / step)

    def extract(
        self,
        image: Pixels,
        size: int,
        *,
        keep_color: bool = False,
        channel: int | None = None,
        max_step: float = _MAX_STEP,
        skip_rows: bool = False,
    ) -> Pixels:
        """Resample the crop to (size, size) pixels, replicating the image's border.

        The result is gray by default, the RGB channel `channel` if that is set, or in the image's format with
        `keep_color`. The image is halved until samples are at most `max_step` pixels apart. With `skip_rows`, a pixel
        that averages more than two rows reads only two of them, which bounds the latency of a large crop.
        """
        origin, step = self.get_pixel_grid(size)
        center, side, shape = self.center, self.side, image.shape
        halving_count = count_halvings(abs(step), shape, max_step)
        block_size = 1 << halving_count
        half_extent = (abs(side.real) + abs(side.imag)) / 2
        left, right = _compute_block_span(center.real, half_extent, block_size, shape[1])
        top, bottom = _compute_block_span(center.imag, half_extent, block_size, shape[0])

        row_step = block_size // 2 if skip_rows and halving_count > 1 else 1
        region = image[top + row_step // 2 : bottom : row_step, left:right]
        if halving_count:  # halving three channels costs less than converting four times as many pixels
            region = halve_image(region)
        if len(shape) == 3 and not keep_color:
            region = cv2.cvtColor(region, cv2.COLOR_RGB2GRAY) if channel is None else region[..., channel].copy()
        for _ in range(halving_count - 1):
            region = halve_image(region.repeat(2, axis=0) if row_step > 1 else region)

        # The middle of a block's two rows is half a pixel below that of all its rows.
        corner = complex(left, top + 0.5 if row_step > 1 else top)
        origin = (origin - corner - (block_size - 1) * (0.5 + 0.5j)) / block_size
        matrix = _create_affine_matrix(origin, step / block_size)
        return cv2.warpAffine(region, matrix, (size, size), None, _WARP_FLAGS, cv2.BORDER_REPLICATE)

    def get_affine_matrix(self, size: int) -> Array:
        """Return the (2, 3) matrix that is equivalent to `to_image`."""
        return _create_affine_matrix(*self.get_pixel_grid(size))

    def get_pixel_grid(self, size: int) -> tuple[complex, complex]:
        """Return the image position of the extracted crop's pixel (0, 0), and the step to pixel (1, 0)."""
        step = self.side / size
        return self.center - step * (size - 1) * (0.5 + 0.5j), step


def compute_pupil_distance(points: Points, schema: LandmarkSchema) -> float:
    """Return the distance between the eyes of (n,) landmarks, which are NaN where missing.

    If the schema or the face lacks an eye, it is estimated from the size of the face crop.
    """
    if schema.eye_center_indices:
        right, left = (points[indices].sum() / len(indices) for indices in schema.eye_center_indices)
        if math.isfinite(distance := float(abs(right - left))):
            return distance
    return abs(Crop.from_partial_landmarks(points, schema).side) / schema.crop_side


def count_halvings(step: float, shape: tuple[int, ...], max_step: float = _MAX_STEP) -> int:
    """Return how many times to halve an image of `shape` so that `step` pixels become at most `max_step`."""
    halving_count = 0
    while step > max_step * (1 << halving_count) and shape[0] >> halving_count > 1 and shape[1] >> halving_count > 1:
        halving_count += 1
    return halving_count


def halve_image(image: Pixels) -> Pixels:
    """Average each 2x2 block. The height and width must be even."""
    return cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA)


def _create_affine_matrix(origin: complex, step: complex) -> Array:
    return np.array(((step.real, -step.imag, origin.real), (step.imag, step.real, origin.imag)))


def _compute_block_span(center: float, half_extent: float, block_size: int, length: int) -> tuple[int, int]:
    """Return the pixel range (start, stop) that covers `center` ± `half_extent`.

    It is aligned to the image's own block grid, so that a moving crop averages the same blocks and does not jitter.
    """
    block_count = length // block_size
    first = min(max(math.floor((center - half_extent) / block_size) - 1, 0), block_count - 1)
    last = max(min(math.ceil((center + half_extent) / block_size) + 2, block_count), first + 1)
    return first * block_size, last * block_size
