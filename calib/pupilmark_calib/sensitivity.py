"""Per-layer sensitivity to reduced precision, and the selection of layers to keep in FP32."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")


def measure_layer_sensitivity(layers: Sequence[str], measure: Callable[[frozenset[str]], Result]) -> dict[str, Result]:
    """Return, for each of `layers`, `measure(float_layers)` with only that layer at reduced precision."""
    return {layer: measure(frozenset(layers) - {layer}) for layer in layers}


def select_float_layers(
    layers: Sequence[str], get_tolerance_ratio: Callable[[frozenset[str]], float]
) -> frozenset[str]:
    """Return a small subset of `layers` to keep in FP32, such that `get_tolerance_ratio(subset)` is at most 1.

    Greedily adds the layer that lowers the ratio most, then removes redundant ones. The result is a single layer
    whenever one suffices, and has no removable layer. If no subset meets the tolerance, it is all of `layers`.
    """
    float_layers: frozenset[str] = frozenset()
    while get_tolerance_ratio(float_layers) > 1 and len(float_layers) < len(layers):
        candidates = [layer for layer in layers if layer not in float_layers]
        float_layers |= {min(candidates, key=lambda layer: get_tolerance_ratio(float_layers | {layer}))}
    while redundant := next(
        (layer for layer in layers if layer in float_layers and get_tolerance_ratio(float_layers - {layer}) <= 1), None
    ):
        float_layers -= {redundant}
    return float_layers
