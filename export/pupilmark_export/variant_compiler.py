"""Compiles one network for one target: lowering, precision conversion, constraint checks and verification."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version

import numpy as np
import onnx_ir as ir

from pupilmark.backends.ort.cpu import BoundCpuRunner
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.errors import PupilmarkError
from pupilmark.model import Graph, Precision, get_graph_file_name
from pupilmark.verification.drift import Drift
from pupilmark_calib.qdq import ActivationRange, QuantizePass, find_quantizable_convolutions
from pupilmark_calib.sensitivity import measure_layer_sensitivity, select_float_layers
from pupilmark_export.float_graph import FloatGraph
from pupilmark_export.graph_description import describe_graph
from pupilmark_export.graph_statistics import count_layer_macs, find_reduced_precisions
from pupilmark_export.lowering.selection import ALL_LOWERINGS
from pupilmark_export.lowering.strategies import Lowering
from pupilmark_export.passes.convert_fp16 import ConvertFp16Pass
from pupilmark_export.passes.symbolic_batch import SymbolicBatchPass
from pupilmark_export.report import VariantReport
from pupilmark_export.targets import TargetSpec
from pupilmark_export.verification.target_constraints import check_target_constraints
from pupilmark_export.verification.verifier import Verifier
from pupilmark_graph.layers import get_layer_name, list_hidden_layers
from pupilmark_graph.serialization import copy_model

_REPORTED_LAYER_COUNT = 3
_LATENCY_RUN_COUNT = 200
# Enough to rank the layers. Every verification frame would take longer than the rest of the export.
_REPORT_SENSITIVITY_INPUT_COUNT = 16


class VariantCompiler:
    """Compiles `float_graph` to the graph variant of `target`.

    Args:
        float_graph: The network to compile.
        target: The target's constraints, Q/DQ layout and kernel passes.
        precision: The precision of the hidden convolutions. FP32 is used if `target` does not support it.
        ranges: Activation ranges by tensor name, used only for INT8.
        verifier: Measures the drift from PyTorch.
        lowerings: The candidate lowerings of the SpatialModel.
    """

    def __init__(
        self,
        float_graph: FloatGraph,
        target: TargetSpec,
        precision: Precision,
        ranges: Mapping[str, ActivationRange],
        verifier: Verifier,
        lowerings: Sequence[Lowering] = ALL_LOWERINGS,
    ) -> None:
        self.float_graph, self.target, self.ranges = float_graph, target, ranges
        self._verifier = verifier
        self.precision: Precision = precision if precision in target.precisions else "fp32"
        self.lowered = float_graph.lower_for_target(target, lowerings)
        graph = self.lowered.model.graph
        quantizable = list(dict.fromkeys(map(get_layer_name, find_quantizable_convolutions(graph, target.qdq))))
        self.layers = {"fp32": [], "fp16": list_hidden_layers(graph), "int8": quantizable}[self.precision]
        """The layers that can run at this precision."""
        self._measure_drift = cache(
            lambda float_layers: verifier.measure_drift(self._to_graph(self._build_model(float_layers)))
        )

    def measure_sensitivity(self, max_input_count: int | None = None) -> dict[str, Drift]:
        """Return the drift with only one layer at reduced precision, for each layer, in descending order."""

        def measure_drift(float_layers: frozenset[str]) -> Drift:
            # The kernel passes preserve the outputs, and would take most of the time.
            return self._verifier.measure_drift(self._to_graph(self._convert_precision(float_layers)), max_input_count)

        drifts = measure_layer_sensitivity(self.layers, measure_drift)
        return dict(sorted(drifts.items(), key=lambda item: -item[1].mean_percent))

    def compile(
        self, max_drift: float, mixed: bool = False, pinned_layers: frozenset[str] = frozenset()
    ) -> tuple[Graph, VariantReport]:
        """Return the verified graph and its report.

        Args:
            max_drift: The drift tolerance, as a percentage of the interpupillary distance or the iris diameter.
            mixed: Whether to keep layers in FP32 as needed to meet `max_drift`.
            pinned_layers: Layers that stay in FP32 regardless of the drift.

        Raises:
            PupilmarkError: The graph exceeds `max_drift`, or violates a constraint of the target.
        """
        float_layers = pinned_layers
        if mixed:
            float_layers |= select_float_layers(
                [layer for layer in self.layers if layer not in pinned_layers],
                lambda layers: self._measure_drift(layers | pinned_layers).get_tolerance_ratio(max_drift),
            )
        drift = self._measure_drift(float_layers)
        if drift.get_tolerance_ratio(max_drift) > 1:
            name = get_graph_file_name(self.float_graph.role, self.target.variant)
            raise PupilmarkError(
                f"{name} in {self.precision} {drift.format_violation(max_drift)}; "
                f"{self._format_drift_diagnosis(max_drift, pinned_layers)}"
            )

        model = self._build_model(float_layers)
        check_target_constraints(model, self.target)
        graph = self._to_graph(model)
        batch_size, reduced_precisions = self.float_graph.batch_size, find_reduced_precisions(model)
        layer_macs = {layer: count // batch_size for layer, count in count_layer_macs(self.lowered.model).items()}
        sensitivity = self.measure_sensitivity(_REPORT_SENSITIVITY_INPUT_COUNT) if self.precision == "int8" else {}
        # The CPU latency of a TensorRT variant does not predict its GPU latency, so it is not measured.
        seconds = (
            np.median(list(measure_run_seconds(BoundCpuRunner(graph), _LATENCY_RUN_COUNT)))
            if graph.variant == "cpu"
            else None
        )
        return graph, VariantReport(
            size_bytes=len(graph.content),
            batch_size=batch_size,
            macs=sum(layer_macs.values()),
            layer_macs=layer_macs,
            precision={layer: reduced_precisions.get(layer, "fp32") for layer in layer_macs},
            int8_sensitivity={layer: round(layer_drift.mean_percent, 4) for layer, layer_drift in sensitivity.items()},
            spatial_model=self.lowered.spatial_model,
            spatial_shift_cells=self.lowered.shift_cells,
            drift=drift,
            verified_on=self._verifier.description,
            latency_ms=None if seconds is None else 1000 * float(seconds),
        )

    def _format_drift_diagnosis(self, max_drift: float, pinned_layers: frozenset[str]) -> str:
        drifts = [(layer, drift) for layer, drift in self.measure_sensitivity().items() if layer not in pinned_layers]
        causes = [f"{layer} ({drift.mean_percent:.2g}%)" for layer, drift in drifts[:_REPORTED_LAYER_COUNT]]
        advice = "Pass --mixed to keep the most sensitive layers in FP32"
        fp32_drift = self._measure_drift(frozenset(self.layers))
        if fp32_drift.get_tolerance_ratio(max_drift) > 1:
            cause = f"the SpatialModel as {self.lowered.spatial_model}" if self.lowered.spatial_model else "rounding"
            causes.append(f"{cause} ({fp32_drift.mean_percent:.2g}% with every layer in FP32)")
            advice = "Try another --lowering"
        return f"the largest contributors are {', '.join(causes)}. {advice}, or raise --max-drift"

    def _convert_precision(self, float_layers: frozenset[str]) -> ir.Model:
        model = copy_model(self.lowered.model)
        if self.precision == "int8":
            QuantizePass(self.ranges, self.target.qdq, float_layers)(model)
        elif self.precision == "fp16":
            ConvertFp16Pass(float_layers)(model)
        return model

    def _build_model(self, float_layers: frozenset[str]) -> ir.Model:
        model = self._convert_precision(float_layers)
        for kernel_pass in self.target.kernel_passes:
            kernel_pass(model)
        if self.target.batches_all_networks or self.float_graph.batch_size > 1:
            SymbolicBatchPass()(model)
        model.producer_name, model.producer_version = "pupilmark", version("pupilmark")
        model.doc_string = describe_graph(self.float_graph.input_spec.kind, self.float_graph.schema)
        model.metadata_props.update(form=self.target.variant, precision=self.precision, runtime=self.target.description)
        return model

    def _to_graph(self, model: ir.Model) -> Graph:
        return self.float_graph.to_graph(model, self.target.variant, self.precision)
