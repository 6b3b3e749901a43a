"""Array type aliases shared by every stage."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

Pixels = NDArray[Any]
"""uint8, (height, width) gray or (height, width, 3) RGB."""

Points = NDArray[Any]
"""Complex x + iy, so that a similarity transform is `points * factor + shift`. (0, 0) is the top-left pixel's center.
"""
