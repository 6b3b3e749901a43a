"""Ellipses, which describe the outline of a pupil or an iris."""

import cmath
import math
from dataclasses import dataclass

import numpy as np

from pupilmark.arrays import Array, Points


@dataclass(frozen=True, slots=True)
class Ellipse:
    center: complex
    major: float
    """The full length of the major axis."""
    flattening: complex = 0j
    """Magnitude log(major / minor), and phase twice the major axis's angle. This is continuous at a circle."""

    @classmethod
    def from_axes(cls, center: complex, first_axis: float, second_axis: float, radians: float) -> "Ellipse":
        """Create an ellipse from full axis lengths. `radians` is the angle of `first_axis`, from x toward y."""
        return cls(center, max(first_axis, second_axis), cmath.rect(math.log(first_axis / second_axis), 2 * radians))

    @property
    def minor(self) -> float:
        return self.major * math.exp(-abs(self.flattening))

    @property
    def radians(self) -> float:
        return cmath.phase(self.flattening) / 2

    def transform(self, factor: complex, shift: complex) -> "Ellipse":
        """Apply the similarity transform `z * factor + shift`."""
        scale = abs(factor)
        return Ellipse(self.center * factor + shift, self.major * scale, self.flattening * (factor / scale) ** 2)

    def to_unit_circle(self, points: Points) -> Array:
        """Map `points` to the coordinate frame in which this ellipse is the unit circle."""
        rotated = (points - self.center) * cmath.rect(2 / self.major, -self.radians)
        return rotated.real + 1j * np.float32(self.major / self.minor) * rotated.imag
