"""A lowering that multiplies each landmark's incoming messages, and takes one logarithm of the product."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pupilmark.arrays import Array
from pupilmark_export.lowering.strategies import (
    Lowering,
    LowRankLowering,
    MessageConstants,
    WorkEstimate,
    build_low_rank_messages,
)
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.layers import SPATIAL_LAYER

# FP32 spans 76 decades. Multiplying the product by the heatmap adds six to its range.
_MAX_PRODUCT_DECADES = 60


@dataclass(frozen=True)
class LowRankProductLowering(Lowering):
    """Low-rank messages on the fine grid. The result differs from the summed logs by a constant for each landmark."""

    rank: int

    @property
    def name(self) -> str:
        return f"rank{self.rank}-product"

    def is_applicable(self, messages: MessageConstants) -> bool:
        return bool(_compute_dynamic_range_decades(messages).max() <= _MAX_PRODUCT_DECADES)

    def estimate_work(self, messages: MessageConstants) -> WorkEstimate:
        log_sum_work, cell_count = LowRankLowering(self.rank).estimate_work(messages), int(np.prod(messages.grid))
        factor_count, landmark_count = _list_incoming_edges(messages).shape
        edge_count = len(messages.sources)
        return WorkEstimate(
            log_sum_work.macs - edge_count * landmark_count * cell_count,
            log_sum_work.elements + (2 * factor_count * landmark_count - 6 * edge_count) * cell_count,
            log_sum_work.operators + factor_count,
        )

    def build(self, editor: GraphEditor, unary: ir.Value, messages: MessageConstants) -> ir.Value:
        name, factors = f"{SPATIAL_LAYER}@{self.name}", _list_incoming_edges(messages)
        # Each message is scaled to have this bias, which centers the widest product's range on 1.
        scaled_bias = np.float32(10 ** (-_compute_dynamic_range_decades(messages).max() / 2 / len(factors)))
        # The extra edge has no prior, so its message is the constant that pads the factors.
        scaled = replace(
            messages,
            priors=np.pad(messages.priors * (scaled_bias / messages.bias), [(0, 1), (0, 0), (0, 0)]),
            sources=np.append(messages.sources, 0),
        )
        edge_messages = build_low_rank_messages(editor, name, unary, scaled, self.rank, *map(np.arange, messages.grid))
        edge_messages = editor.add_node(
            "Add", f"{name}.biased", edge_messages, editor.add_constant(f"{name}.floor", scaled_bias)
        )
        edge_messages = editor.add_reshape(
            f"{name}.flat", edge_messages, -1, len(scaled.sources), int(np.prod(messages.grid))
        )
        product = None
        for index, edges in enumerate(factors):
            indices = editor.add_constant(f"{name}.edges{index}", edges)
            factor = editor.add_node("Gather", f"{name}.factor{index}", edge_messages, indices, axis=1)
            product = factor if product is None else editor.add_node("Mul", f"{name}.product{index}", product, factor)
        assert product is not None
        return editor.add_node("Log", f"{name}.energy", product)


def _list_incoming_edges(messages: MessageConstants) -> Array:
    """Return (max in-degree, landmarks): the indices of each landmark's incoming edges, padded with the edge count."""
    incoming = [np.flatnonzero(row) for row in messages.incidence]
    factors = np.full((max(map(len, incoming)), len(incoming)), len(messages.sources), np.int64)
    for landmark, edges in enumerate(incoming):
        factors[: len(edges), landmark] = edges
    return factors


def _compute_dynamic_range_decades(messages: MessageConstants) -> Array:
    """Return log10(largest / smallest product) for each landmark. A message lies between bias and bias + max prior."""
    return messages.incidence @ np.log10(1 + messages.priors.max(axis=(1, 2)) / messages.bias.ravel())
