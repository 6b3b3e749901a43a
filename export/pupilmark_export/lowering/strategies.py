"""Lowerings of the SpatialModel's message passing to ONNX operators.

Each maps (batch, landmarks, height, width) probabilities to (batch, landmarks, height * width) summed log messages.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from scipy.interpolate import make_interp_spline

from pupilmark.arrays import Array
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.layers import SPATIAL_LAYER

MAX_GRID_STEP = 4
_LOG_COST_PER_ELEMENT = 8  # Relu, Add, and a Log that costs as much as six element-wise operators


@dataclass(frozen=True)
class MessageConstants:
    """The constants of equation 4 in Gdoura et al., J. Imaging 9(5), 104."""

    priors: Array
    """(edges, 2 * height - 1, 2 * width - 1), not flipped."""
    bias: Array
    """(edges, 1, 1)"""
    sources: Array
    """(edges,): the index of the landmark at which each edge starts."""
    incidence: Array
    """(landmarks, edges): 1 where an edge ends at a landmark."""

    @property
    def grid(self) -> tuple[int, int]:
        return (self.priors.shape[1] + 1) // 2, (self.priors.shape[2] + 1) // 2

    @cached_property
    def factors(self) -> tuple[Array, Array]:
        """The SVD of each prior, in descending order of singular value: (edges, terms, taps) for y and for x."""
        columns, singular_values, rows = np.linalg.svd(self.priors.astype(np.float64), full_matrices=False)
        return columns.transpose(0, 2, 1) * singular_values[..., None], rows

    @cached_property
    def widths(self) -> Array:
        """Each prior's width in cells: the sigma of a Gaussian with the same slope along the prior's steeper axis."""
        slopes = [np.square(np.diff(self.priors, axis=axis)).sum(axis=(1, 2)) for axis in (1, 2)]
        return np.sqrt(np.square(self.priors).sum(axis=(1, 2)) / (2 * np.maximum(*slopes) + 1e-30))

    def select_edges(self, edges: list[int]) -> "MessageConstants":
        part = MessageConstants(self.priors[edges], self.bias[edges], self.sources[edges], self.incidence[:, edges])
        vars(part)["factors"] = tuple(factor[edges] for factor in self.factors)  # avoids repeating the SVD
        return part


class WorkEstimate(NamedTuple):
    """The work of a lowering for one face, which a target's `CostModel` converts to time."""

    macs: int
    elements: int
    """Values that are stored, or pass through an element-wise operator."""
    operators: int


class Lowering(ABC):
    """One way to express the message passing in ONNX operators."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    def is_applicable(self, messages: MessageConstants) -> bool:
        """Return whether every intermediate value fits in FP32."""
        return True

    @abstractmethod
    def estimate_work(self, messages: MessageConstants) -> WorkEstimate: ...

    @abstractmethod
    def build(self, editor: GraphEditor, unary: ir.Value, messages: MessageConstants) -> ir.Value:
        """Add the nodes that compute the summed log messages from the heatmaps `unary`, and return their output."""


class LiteralLowering(Lowering):
    """The paper's grouped convolution."""

    name = "literal"

    def estimate_work(self, messages: MessageConstants) -> WorkEstimate:
        macs = messages.priors.size * int(np.prod(messages.grid))
        return WorkEstimate(macs, elements=macs, operators=6)  # im2col stores one element per MAC

    def build(self, editor: GraphEditor, unary: ir.Value, messages: MessageConstants) -> ir.Value:
        name, (height, width) = f"{SPATIAL_LAYER}@literal", messages.grid
        kernels = editor.add_constant(f"{name}.kernels", messages.priors[:, None, ::-1, ::-1])
        attributes = {"group": len(messages.sources), "pads": [height - 1, width - 1] * 2}
        edge_messages = editor.add_node(
            "Conv", f"{name}.messages", _gather_edge_sources(editor, name, unary, messages), kernels, **attributes
        )
        return _build_log_sum(editor, name, edge_messages, messages, height * width)


class FactoredLowering(Lowering):
    """Truncates each prior to a few SVD terms, and applies it as a Toeplitz matrix product along each axis.

    With a step above 1, an edge's message is evaluated on a grid that is coarser by that factor, and the summed logs
    are interpolated. The log of a Gaussian is a parabola, which a cubic spline approximates closely if the Gaussian is
    wider than the step. The unary heatmap stays at full resolution, which preserves localization.
    """

    @abstractmethod
    def select_ranks_and_steps(self, messages: MessageConstants) -> tuple[Array, Array]:
        """Return the (edges,) SVD ranks and the (edges,) grid steps."""

    def estimate_work(self, messages: MessageConstants) -> WorkEstimate:
        (height, width), landmark_count = messages.grid, len(messages.incidence)
        macs = elements = operators = 0
        for step, edges_by_rank in self._group_edges(messages).items():
            rows, columns = len(_compute_knots(height, step)), len(_compute_knots(width, step))
            for rank, edges in edges_by_rank.items():
                macs += len(edges) * columns * (rank * height * (width + rows) + landmark_count * rows)
                stored = rank * (columns * width + (rows + columns) * height)
                elements += len(edges) * (height * width + stored + _LOG_COST_PER_ELEMENT * rows * columns)
                elements += 2 * landmark_count * rows * columns
                operators += 10
            if step > 1:
                macs += landmark_count * width * rows * (columns + height)
                operators += 4
        return WorkEstimate(macs, elements, operators)

    def build(self, editor: GraphEditor, unary: ir.Value, messages: MessageConstants) -> ir.Value:
        energies = []
        for step, edges_by_rank in self._group_edges(messages).items():
            name, knots = (
                f"{SPATIAL_LAYER}@step{step}",
                [_compute_knots(cell_count, step) for cell_count in messages.grid],
            )
            parts = [
                _build_toeplitz_energy(editor, f"{name}.rank{rank}", unary, messages.select_edges(edges), rank, *knots)
                for rank, edges in edges_by_rank.items()
            ]
            energy = _build_sum(editor, name, parts)
            energies.append(energy if step == 1 else _build_interpolation(editor, name, energy, messages, *knots))
        return _build_sum(editor, f"{SPATIAL_LAYER}@steps", energies)

    def _group_edges(self, messages: MessageConstants) -> dict[int, dict[int, list[int]]]:
        """Return the edge indices, grouped by step and then by rank."""
        groups: dict[int, dict[int, list[int]]] = {}
        for edge, (rank, step) in enumerate(zip(*self.select_ranks_and_steps(messages), strict=True)):
            groups.setdefault(int(step), {}).setdefault(int(rank), []).append(edge)
        return groups


@dataclass(frozen=True)
class LowRankLowering(FactoredLowering):
    """The same rank and step for every edge."""

    rank: int
    step: int = 1

    @property
    def name(self) -> str:
        return f"rank{self.rank}" + (f"-coarse{self.step}" if self.step > 1 else "")

    def select_ranks_and_steps(self, messages: MessageConstants) -> tuple[Array, Array]:
        return np.full(len(messages.sources), self.rank), np.full(len(messages.sources), self.step)


@dataclass(frozen=True)
class PerEdgeLowering(FactoredLowering):
    """Selects a rank and a step for each edge.

    Short edges have narrow, isotropic priors, which need a fine grid but few terms. Long edges need the opposite.
    """

    residual: float
    """The maximum norm of the truncated terms, as a fraction of the prior's norm."""
    step_per_width: float

    name = "by-edge"

    def select_ranks_and_steps(self, messages: MessageConstants) -> tuple[Array, Array]:
        energies = np.square(messages.factors[0]).sum(axis=2)
        residual_fractions = 1 - energies.cumsum(axis=1) / energies.sum(axis=1, keepdims=True)
        steps = np.floor(messages.widths * self.step_per_width).clip(1, MAX_GRID_STEP)
        return 1 + (residual_fractions > self.residual**2).sum(axis=1), steps


def build_low_rank_messages(
    editor: GraphEditor, name: str, unary: ir.Value, messages: MessageConstants, rank: int, rows: Array, columns: Array
) -> ir.Value:
    """Return the (batch, edges, rows, columns) messages at the cells in `rows` and `columns`, without their bias."""
    (height, width), edges = messages.grid, len(messages.sources)
    along_y, along_x = (factor[:, :rank] for factor in messages.factors)
    # Laid out so that the first product, reshaped at no cost, is the second's input with the terms stacked. Along x
    # first: its rows are then rank times as long, and fill more vector lanes.
    right = along_x[:, :, columns - np.arange(width)[:, None] + width - 1].transpose(0, 2, 1, 3)
    left = along_y[:, :, rows[:, None] - np.arange(height) + height - 1].transpose(0, 2, 3, 1)
    right, left = right.reshape(edges, width, -1), left.reshape(edges, len(rows), -1)

    edge_messages = _gather_edge_sources(editor, name, unary, messages)
    edge_messages = editor.add_node(
        "MatMul", f"{name}.along_x", edge_messages, _add_matrix(editor, f"{name}.right", right)
    )
    edge_messages = editor.add_reshape(f"{name}.terms", edge_messages, -1, edges, left.shape[2], len(columns))
    edge_messages = editor.add_node(
        "MatMul", f"{name}.along_y", _add_matrix(editor, f"{name}.left", left), edge_messages
    )
    return editor.add_node("Relu", f"{name}.messages", edge_messages)  # a truncated prior can be negative


def _build_toeplitz_energy(
    editor: GraphEditor, name: str, unary: ir.Value, messages: MessageConstants, rank: int, rows: Array, columns: Array
) -> ir.Value:
    edge_messages = build_low_rank_messages(editor, name, unary, messages, rank, rows, columns)
    return _build_log_sum(editor, name, edge_messages, messages, len(rows) * len(columns))


def _build_interpolation(
    editor: GraphEditor, name: str, energy: ir.Value, messages: MessageConstants, rows: Array, columns: Array
) -> ir.Value:
    (height, width), landmark_count = messages.grid, len(messages.incidence)
    energy = editor.add_reshape(f"{name}.coarse", energy, -1, landmark_count, len(rows), len(columns))
    energy = editor.add_node(
        "MatMul", f"{name}.wide", energy, _add_matrix(editor, f"{name}.widen", _compute_spline_matrix(columns).T)
    )
    energy = editor.add_node(
        "MatMul", f"{name}.fine", _add_matrix(editor, f"{name}.heighten", _compute_spline_matrix(rows)), energy
    )
    return editor.add_reshape(f"{name}.fine_energy", energy, -1, landmark_count, height * width)


def _build_sum(editor: GraphEditor, name: str, parts: list[ir.Value]) -> ir.Value:
    total = parts[0]
    for index, part in enumerate(parts[1:]):
        total = editor.add_node("Add", f"{name}.total{index}", total, part)
    return total


def _compute_knots(cell_count: int, step: int) -> Array:
    return np.linspace(0, cell_count - 1, -(-(cell_count - 1) // step) + 1).round().astype(int)


def _compute_spline_matrix(knots: Array) -> Array:
    """Return the (cells, knots) matrix that interpolates values at `knots` to every cell."""
    return make_interp_spline(knots, np.eye(len(knots)), k=min(3, len(knots) - 1))(np.arange(knots[-1] + 1))


def _add_matrix(editor: GraphEditor, name: str, values: Array) -> ir.Value:
    # Flush negligible values to zero: their products would be denormal, which slows a CPU a hundredfold.
    return editor.add_constant(name, np.where(np.abs(values) < 1e-7, 0, values).astype(np.float32))


def _gather_edge_sources(editor: GraphEditor, name: str, unary: ir.Value, messages: MessageConstants) -> ir.Value:
    return editor.add_node(
        "Gather", f"{name}.by_edge", unary, editor.add_constant(f"{name}.edge_sources", messages.sources), axis=1
    )


def _build_log_sum(
    editor: GraphEditor, name: str, edge_messages: ir.Value, messages: MessageConstants, cell_count: int
) -> ir.Value:
    biased = editor.add_node(
        "Add", f"{name}.biased", edge_messages, editor.add_constant(f"{name}.edge_bias", messages.bias)
    )
    logs = editor.add_reshape(
        f"{name}.flat", editor.add_node("Log", f"{name}.log", biased), -1, len(messages.sources), cell_count
    )
    return editor.add_node(
        "MatMul", f"{name}.energy", editor.add_constant(f"{name}.edge_targets", messages.incidence), logs
    )
