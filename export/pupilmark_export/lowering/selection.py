"""Selects the cheapest lowering of the SpatialModel whose landmark error is within `MAX_SHIFT_CELLS`."""

import math
import re
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir
from scipy.fft import irfft2, rfft2
from scipy.special import softmax

from pupilmark.arrays import Array
from pupilmark.backends.ort.cpu import create_session
from pupilmark.errors import PupilmarkError
from pupilmark_export.lowering.product import LowRankProductLowering
from pupilmark_export.lowering.strategies import (
    MAX_GRID_STEP,
    LiteralLowering,
    Lowering,
    LowRankLowering,
    MessageConstants,
    PerEdgeLowering,
    WorkEstimate,
)
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.opset import IR_VERSION, OPSET
from pupilmark_graph.serialization import serialize_model
from pupilmark_train.models.spatial import EPSILON

MAX_SHIFT_CELLS = 0.05
_MIN_PROBE_COUNT = 34
_PEAK_SIGMA_CELLS = 0.6
_MIN_FALSE_PEAK_DISTANCE_CELLS = 4

_PER_EDGE_LOWERINGS = tuple(
    PerEdgeLowering(residual, step) for residual in (0.1, 0.05, 0.03, 0.02, 0.01) for step in (0, 1, 1.5, 2)
)
_LOW_RANK_LOWERINGS = tuple(LowRankLowering(rank, step) for rank in range(1, 9) for step in range(1, MAX_GRID_STEP + 1))
_PRODUCT_LOWERINGS = tuple(LowRankProductLowering(rank) for rank in range(1, 9))
ALL_LOWERINGS: tuple[Lowering, ...] = (
    *_LOW_RANK_LOWERINGS,
    *_PRODUCT_LOWERINGS,
    *_PER_EDGE_LOWERINGS,
    LiteralLowering(),
)


def parse_lowering(name: str) -> tuple[Lowering, ...]:
    """Return the candidates for the --lowering value `name`. Raises `PupilmarkError` if it is unknown."""
    if match := re.fullmatch(r"rank([1-9]\d?)(?:-coarse([2-8]))?", name):
        return (LowRankLowering(int(match[1]), int(match[2] or 1)),)
    if match := re.fullmatch(r"rank([1-9]\d?)-product", name):
        return (LowRankProductLowering(int(match[1])),)
    families = {"auto": ALL_LOWERINGS, "literal": (LiteralLowering(),), "by-edge": _PER_EDGE_LOWERINGS}
    if name not in families:
        expected = f"{', '.join(families)}, rankN, rankN-product or rankN-coarseS"
        raise PupilmarkError(f"unknown lowering {name!r}; expected {expected}")
    return families[name]


def build_standalone_graph(lowering: Lowering, messages: MessageConstants) -> bytes:
    """Return a serialized ONNX model of only the message passing, with batch size 1."""
    unary = ir.val("unary", ir.DataType.FLOAT, (1, len(messages.incidence), *messages.grid))
    model = ir.Model(ir.Graph([unary], [], nodes=[], opset_imports={"": OPSET}, name="spatial"), ir_version=IR_VERSION)
    energy = lowering.build(GraphEditor(model), unary, messages)
    energy.dtype = ir.DataType.FLOAT
    model.graph.outputs.append(energy)
    return serialize_model(model)


class FalsePeakProbes:
    """`count` sets of heatmaps of plausible faces. In each, one landmark has a false peak as high as its true peak.

    By default, every landmark has a false peak in at least one set.
    """

    def __init__(self, messages: MessageConstants, count: int | None = None, seed: int = 0) -> None:
        self.messages, count = messages, count or max(_MIN_PROBE_COUNT, len(messages.incidence))
        height, width = messages.grid
        self._cells = np.arange(width) + 1j * np.arange(height)[:, None]
        self._offsets = (np.arange(1 - width, width) + 1j * np.arange(1 - height, height)[:, None]).ravel()
        priors = messages.priors.reshape(len(messages.sources), -1).astype(np.float64)
        priors /= priors.sum(axis=1, keepdims=True)
        means = priors @ self._offsets
        differences = messages.incidence.T - np.eye(len(messages.incidence))[messages.sources]
        self._mean_face = np.linalg.lstsq(differences, means, rcond=None)[0]
        self._longest_edge_prior, self._longest_edge_mean = (
            priors[np.abs(means).argmax()],
            means[np.abs(means).argmax()],
        )
        rng = np.random.default_rng(seed)
        self.unary = np.stack([self._sample_heatmaps(rng, index % len(messages.incidence)) for index in range(count)])
        self._prior_spectra = rfft2(messages.priors.astype(np.float64), (2 * height, 2 * width))
        self._exact_landmarks = [
            self._decode_landmarks(unary, self._compute_exact_energy(unary)) for unary in self.unary
        ]

    def measure_max_shift(self, lowering: Lowering, stop_above: float = math.inf) -> float:
        """Return the maximum landmark error of `lowering` against equation 4 in float64, in heatmap cells.

        The remaining probes are skipped once the error exceeds `stop_above`, so the result is then a lower bound.
        """
        session, max_shift = create_session(build_standalone_graph(lowering, self.messages)), 0.0
        for unary, exact_landmarks in zip(self.unary, self._exact_landmarks, strict=True):
            landmarks = self._decode_landmarks(unary, session.run(None, {"unary": unary[None]})[0][0])
            max_shift = float(np.max(np.abs(landmarks - exact_landmarks), initial=max_shift))
            if max_shift > stop_above:
                break
        return max_shift

    def _sample_heatmaps(self, rng: np.random.Generator, false_peak_index: int) -> Array:
        height, width = self.messages.grid
        shape = self._sample_face_shape(rng)
        shape += complex(width - 1, height - 1) / 2 - shape.mean() + complex(*rng.uniform(-0.5, 0.5, 2))
        peaks = self._render_peaks(shape)
        distances = np.abs(self._cells - shape[false_peak_index])
        distant_cells = self._cells[distances >= min(_MIN_FALSE_PEAK_DISTANCE_CELLS, distances.max())]
        peaks[false_peak_index] = (peaks[false_peak_index] + self._render_peaks(rng.choice(distant_cells, 1))[0]) / 2
        return peaks.astype(np.float32)

    def _sample_face_shape(self, rng: np.random.Generator) -> Array:
        """Return the priors' mean face, scaled and rotated by a sample from the prior of its longest edge."""
        if abs(self._longest_edge_mean) <= 1:
            return self._mean_face.copy()
        # Apply half of the deviation: the prior's width also includes cell discretization and face shape variation.
        return (
            self._mean_face * (1 + rng.choice(self._offsets, p=self._longest_edge_prior) / self._longest_edge_mean) / 2
        )

    def _render_peaks(self, points: Array) -> Array:
        return softmax(np.abs(self._cells - points[:, None, None]) ** 2 / (-2 * _PEAK_SIGMA_CELLS**2), axis=(1, 2))

    def _compute_exact_energy(self, unary: Array) -> Array:
        messages, (height, width) = self.messages, self.messages.grid
        period = (2 * height, 2 * width)
        spectra = rfft2(unary.astype(np.float64), period)[messages.sources] * self._prior_spectra
        edge_messages = irfft2(spectra, period)[:, height - 1 : -1, width - 1 : -1]
        return messages.incidence @ np.log(edge_messages + messages.bias).reshape(len(edge_messages), -1)

    def _decode_landmarks(self, unary: Array, energy: Array) -> Array:
        return softmax(np.log(unary.reshape(len(unary), -1) + EPSILON) + energy, axis=1) @ self._cells.ravel()


def select_cheapest_lowering(
    probes: FalsePeakProbes, cost: Callable[[WorkEstimate], float], candidates: Iterable[Lowering] = ALL_LOWERINGS
) -> tuple[Lowering, float]:
    """Select the cheapest of `candidates` within `MAX_SHIFT_CELLS` on `probes`, or else the most accurate one.

    Returns:
        The lowering, and its maximum landmark error in heatmap cells.

    Raises:
        PupilmarkError: Every candidate would overflow FP32.
    """
    applicable = [lowering for lowering in candidates if lowering.is_applicable(probes.messages)]
    if not applicable:
        raise PupilmarkError("--lowering: the product of this SpatialModel's messages overflows FP32; pass auto")
    applicable.sort(key=lambda lowering: cost(lowering.estimate_work(probes.messages)))
    for lowering in applicable:
        if (shift := probes.measure_max_shift(lowering, stop_above=MAX_SHIFT_CELLS)) <= MAX_SHIFT_CELLS:
            return lowering, shift
    return min(((lowering, probes.measure_max_shift(lowering)) for lowering in applicable), key=lambda pair: pair[1])
