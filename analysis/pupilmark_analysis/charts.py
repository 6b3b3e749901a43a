"""Geometry for the SVG line charts of the HTML report. Matplotlib would take 0.2 s for each of a thousand trials."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from pupilmark.arrays import Array


class Chart:
    """Maps data to a plot area of `width` x `height` SVG units, whose y axis points down."""

    def __init__(self, width: int, height: int, x_range: tuple[float, float], values: Iterable[Array]) -> None:
        """The y axis covers the finite elements of `values`."""
        finite = np.concatenate([array[np.isfinite(array)] for array in values])
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        padding = max(0.05 * (high - low), 0.01 * abs(high), 0.01)
        self.width, self.height = width, height
        self._x_range, self._y_range = (x_range[0], max(x_range[1], x_range[0] + 0.1)), (low - padding, high + padding)

    def map_x(self, x: Array | float) -> Array:
        return np.round(np.interp(x, self._x_range, (0, self.width)), 1)

    def map_y(self, y: Array | float) -> Array:
        return np.round(np.interp(y, self._y_range, (self.height, 0)), 1)

    def list_x_ticks(self) -> list[float]:
        return _list_ticks(self._x_range, self.width // 70)

    def list_y_ticks(self) -> list[float]:
        return _list_ticks(self._y_range, self.height // 35)

    def format_line(self, x: Array, y: Array) -> str:
        """Return the path data of a line that breaks at each NaN in `y`."""
        return "".join(f"M{self._format_points(x[run], y[run])}" for run in _find_finite_runs(y))

    def format_band(self, x: Array, low: Array, high: Array) -> str:
        return "".join(
            f"M{self._format_points(x[run], low[run])} {self._format_points(x[run][::-1], high[run][::-1])}Z"
            for run in _find_finite_runs(low)
        )

    def format_spans(self, intervals: Sequence[tuple[float, float]], min_width: float = 0.5) -> str:
        """Return the path data of a full-height rectangle for each of the x `intervals` that is in the chart."""
        low, high = self._x_range
        edges = self.map_x(
            np.reshape([(start, end) for start, end in intervals if end >= low and start <= high], (-1, 2))
        )
        return "".join(
            f"M{left},0V{self.height}H{max(right, left + min_width):.1f}V0Z" for left, right in edges.tolist()
        )

    def _format_points(self, x: Array, y: Array) -> str:
        return " ".join(map("{},{}".format, self.map_x(x).tolist(), self.map_y(y).tolist()))


def _list_ticks(limits: tuple[float, float], max_count: int) -> list[float]:
    ticks = MaxNLocator(max_count, steps=[1, 2, 5, 10]).tick_values(*limits)
    return [round(float(tick), 9) + 0.0 for tick in ticks if limits[0] <= tick <= limits[1]]


def _find_finite_runs(values: Array) -> list[slice]:
    edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False))
    return [slice(first, end) for first, end in edges.reshape(-1, 2).tolist()]
