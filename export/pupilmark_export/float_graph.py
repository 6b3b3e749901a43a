"""The FP32 graph of a network, after the passes that every target shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from pupilmark.model import Graph, GraphVariant, Precision
from pupilmark_export.lowering.selection import ALL_LOWERINGS, FalsePeakProbes, select_cheapest_lowering
from pupilmark_export.lowering.strategies import Lowering
from pupilmark_export.passes.downgrade_opset import DowngradeOpsetPass
from pupilmark_export.passes.fold_batch_norm import FoldBatchNormPass
from pupilmark_export.passes.fold_constants import FoldConstantsPass
from pupilmark_export.passes.lower_spatial import LowerSpatialPass, find_message_passing
from pupilmark_export.passes.name_layers import NameLayersPass
from pupilmark_export.passes.name_operators import NameOperatorsPass
from pupilmark_export.targets import CPU_TARGET, TargetSpec
from pupilmark_export.torch_export import export_torch_network
from pupilmark_graph.serialization import copy_model, serialize_model
from pupilmark_train.weights import Weights


@dataclass(frozen=True)
class LoweredGraph:
    model: ir.Model
    spatial_model: str | None
    """The name of the lowering, or None without a SpatialModel."""
    shift_cells: float | None
    """The maximum landmark error that the lowering causes on the probes, in heatmap cells."""


class FloatGraph:
    """Exports `weights` to ONNX on first use, and caches the graph and the lowering selected for each target.

    Args:
        weights: The network to export.
        batch_size: The first dimension of the graph's input.
        is_user_supplied: False for shipped weights that were filled in by default.
    """

    def __init__(self, weights: Weights, batch_size: int = 1, is_user_supplied: bool = False) -> None:
        self.weights, self.batch_size, self.is_user_supplied = weights, batch_size, is_user_supplied
        self.input_spec, self.schema = weights.network.input_spec, weights.network.schema
        self.role = self.input_spec.traits.role
        self._selected_lowerings: dict[tuple[object, ...], tuple[Lowering, float]] = {}

    @cached_property
    def literal_model(self) -> ir.Model:
        """The graph with the SpatialModel as a grouped convolution. It is cached, so copy it before editing."""
        passes = ir.passes.Sequential(
            FoldConstantsPass(), FoldBatchNormPass(), NameLayersPass(), NameOperatorsPass(), DowngradeOpsetPass()
        )
        return passes(export_torch_network(self.weights.network, self.batch_size)).model

    @cached_property
    def probes(self) -> FalsePeakProbes | None:
        """Heatmaps for measuring the error of a lowering, or None if the network has no SpatialModel."""
        message_passing = find_message_passing(self.literal_model.graph)
        if self.weights.header.recipe.spatial and not message_passing:
            raise AssertionError("find_message_passing does not match the SpatialModel that this torch version exports")
        return FalsePeakProbes(message_passing.messages) if message_passing else None

    def lower_for_target(self, target: TargetSpec, lowerings: Sequence[Lowering] = ALL_LOWERINGS) -> LoweredGraph:
        """Return a copy of the graph, with the one of `lowerings` that `select_cheapest_lowering` picks."""
        if not self.probes:
            return LoweredGraph(copy_model(self.literal_model), None, None)
        if (key := (target.cost, *lowerings)) not in self._selected_lowerings:
            self._selected_lowerings[key] = select_cheapest_lowering(self.probes, target.cost, lowerings)
        lowering, shift_cells = self._selected_lowerings[key]
        return LoweredGraph(
            LowerSpatialPass(lowering)(copy_model(self.literal_model)).model, lowering.name, shift_cells
        )

    def to_graph(self, model: ir.Model, variant: GraphVariant = "cpu", precision: Precision = "fp32") -> Graph:
        """Serialize `model`, a graph of this network, for the runtime."""
        return Graph(
            self.input_spec.kind,
            variant,
            precision,
            self.input_spec.get_batch_shape(self.batch_size),
            serialize_model(model),
            schema=self.schema,
        )

    def to_cpu_graph(self) -> Graph:
        """Return the FP32 graph, with the SpatialModel lowered for the CPU."""
        return self.to_graph(self.lower_for_target(CPU_TARGET).model)
