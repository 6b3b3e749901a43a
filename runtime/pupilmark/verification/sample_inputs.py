"""Two public-domain portraits, for the demo, the benchmark and checks that need a real face."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.network_kinds import NetworkKind
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.imaging.image_io import read_image

_ASSETS_DIRECTORY = Path(__file__).parents[1] / "assets"


@dataclass(frozen=True)
class Portrait:
    path: Path
    crop: Crop
    """The approximate face crop."""
    pupils: tuple[complex, complex]

    @property
    def box(self) -> tuple[float, float, float, float]:
        """(x, y, width, height) in pixels, from above the brows to below the chin."""
        side = 1.1 * abs(self.crop.side)
        return self.crop.center.real - side / 2, self.crop.center.imag - 0.4 * side, side, side


PORTRAITS = (
    Portrait(_ASSETS_DIRECTORY / "grace_hopper.jpg", Crop(263 + 218j, 190 - 8j), (221 + 191j, 304 + 188j)),
    Portrait(_ASSETS_DIRECTORY / "eileen_collins.jpg", Crop(224 + 120j, 112 + 6j), (203 + 101j, 246 + 103j)),
)


class _InputPlacement(NamedTuple):
    """How a network's typical input differs from a portrait's face crop."""

    zoom_range: tuple[float, float] = (1, 1)
    shift_gain: float = 1
    shift_offset: complex = 0
    eye_crop_side: float | None = None
    """In face-crop sides, for an input that is centered on a pupil."""


_INPUT_PLACEMENTS: dict[NetworkKind, _InputPlacement] = {
    "landmarks": _InputPlacement(),
    "frame": _InputPlacement((3, 3), shift_gain=4),
    "lowres": _InputPlacement((1.1, 1.1), shift_offset=0.1j),
    "search": _InputPlacement((1.8, 4), shift_gain=8),
    "eye": _InputPlacement(eye_crop_side=0.125),
}


def generate_sample_inputs(
    input_spec: InputSpec, count: int, schema: LandmarkSchema = DEFAULT_SCHEMA
) -> Iterator[Pixels]:
    """Yield `count` deterministic inputs: the portraits with random shift, scale, rotation, flip, gamma and noise.

    `schema` is that of the network, and determines the size of a face crop.
    """
    rng, placement = np.random.default_rng(0), _INPUT_PLACEMENTS[input_spec.kind]
    min_zoom, max_zoom = placement.zoom_range
    images = [read_image(portrait.path) for portrait in PORTRAITS]
    for index in range(count):
        portrait = PORTRAITS[index % 2]
        shift, factor = complex(*rng.normal(0, 0.03, 2)), cmath.exp(complex(rng.normal(0, 0.06), rng.normal(0, 0.12)))
        shift = shift * placement.shift_gain + placement.shift_offset
        factor *= rng.uniform(min_zoom, max_zoom) if min_zoom < max_zoom else min_zoom
        crop = portrait.crop.to_schema_crop(schema) if input_spec.traits.uses_search else portrait.crop
        if placement.eye_crop_side:
            crop = Crop(portrait.pupils[index // 4 % 2], crop.side * placement.eye_crop_side)
        pixels: Array = input_spec.extract(crop.transform(shift, factor), images[index % 2]) / 255
        pixels = pixels ** rng.uniform(0.7, 1.4) * rng.uniform(100, 280) + rng.normal(
            0, rng.uniform(0, 3), pixels.shape
        )
        yield (pixels[:, ::-1] if index % 4 >= 2 else pixels).clip(0, 255).astype(np.uint8)


def generate_extreme_inputs(input_spec: InputSpec) -> list[Pixels]:
    """Return inputs that can overflow reduced precision: black, white, saturated patterns and one bright spot."""
    y, x = np.indices((input_spec.height, input_spec.width))
    masks = [
        x < 0,
        x >= 0,
        (x + y) % 2 == 0,
        (x // 8 + y // 8) % 2 == 0,
        x < input_spec.width // 2,
        np.hypot(x - 9, y - 9) < 3,
    ]
    gray_inputs = [mask.astype(np.uint8) * np.uint8(255) for mask in masks]
    return (
        gray_inputs
        if input_spec.channels == 1
        else [np.dstack([pixels] * input_spec.channels) for pixels in gray_inputs]
    )
