"""The export report: the measurements of each graph, and their text format."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from pupilmark.verification.drift import Drift


class VariantReport(msgspec.Struct):
    size_bytes: int
    macs: int
    """Multiply-accumulates for one input."""
    precision: dict[str, str]
    spatial_model: str | None
    spatial_shift_cells: float | None
    drift: Drift
    verified_on: str
    latency_ms: float | None
    """The median for one batch, on one thread of the exporting machine. None for a TensorRT variant."""
    batch_size: int = 1
    layer_macs: dict[str, int] = {}
    """Each layer's part of `macs`."""
    int8_sensitivity: dict[str, float] = {}
    """The drift in percent with only that layer in INT8. Empty unless the graph is INT8."""


class ExportReport(msgspec.Struct):
    format_version: int
    target: str
    precision: str
    batch_size: int
    calibration: str | None
    verified_on: str
    max_drift_percent: float
    hardware: str
    graphs: dict[str, VariantReport]

    def format_lines(self) -> Iterator[str]:
        yield f"target {self.target}, {self.precision}, batch {self.batch_size}"
        if self.calibration:
            yield f"calibration: {self.calibration}"
        yield f"verified against PyTorch on {self.verified_on}"
        for name, variant in self.graphs.items():
            drift = variant.drift
            layers_by_precision = defaultdict(list)
            for layer, precision in variant.precision.items():
                layers_by_precision[precision].append(layer)
            yield f"\n{name}: {variant.size_bytes / 1e6:.2f} MB, {variant.macs / 1e6:.1f} million MACs"
            yield from (f"  {precision:<14}{', '.join(names)}" for precision, names in layers_by_precision.items())
            if variant.spatial_model:
                shift = f"{variant.spatial_shift_cells:.3f} cell"
                yield f"  SpatialModel  {variant.spatial_model}, within {shift} of the literal lowering"
            yield (
                f"  drift         {drift.mean_percent:.3f}% of {drift.unit} (tolerance "
                f"{drift.get_tolerance(self.max_drift_percent):g}%, worst input {drift.worst_face_percent:.2f}%); "
                f"{drift.mean_px:.3f} px of the input, at most {drift.max_px:.2f} px"
            )
            if variant.verified_on != self.verified_on:
                yield f"  verified on   {variant.verified_on}"
            batch = f" for a batch of {variant.batch_size}" if variant.batch_size > 1 else ""
            latency = (
                f"{variant.latency_ms:.3f} ms{batch} on one thread of {self.hardware}" if variant.latency_ms else None
            )
            yield f"  latency       {latency or 'not measured: run `pupilmark bench` on the device'}"
