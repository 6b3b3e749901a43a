"""The capture settings that a user requests from a camera."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from pupilmark.errors import PupilmarkError


@dataclass(frozen=True)
class CameraSettings:
    """`resolution` is (width, height) in pixels. None keeps the camera's default."""

    resolution: tuple[int, int] | None = None
    fps: float | None = None
    exposure_ms: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("fps", self.fps), ("exposure_ms", self.exposure_ms)):
            if value is not None and not (isinstance(value, Real) and 0 < value < math.inf):
                raise PupilmarkError(f"{name} is {value!r}; expected a positive number or None")
        sizes = self.resolution
        if sizes is not None and not (
            isinstance(sizes, tuple | list)
            and len(sizes) == 2
            and all(isinstance(size, Integral) and size > 0 for size in sizes)
        ):
            raise PupilmarkError(f"resolution is {sizes!r}; expected (width, height) in pixels, such as (1280, 720)")
