"""The SpatialModel test of Gdoura et al. (2023), section 4.3.1, on the graph of a compiled model."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels
from pupilmark.backends.ort.cpu import create_session
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import PUPIL_INDICES
from pupilmark.model import Graph
from pupilmark_graph.serialization import serialize_model

_MIN_PEAK_DISTANCE_CELLS = 3
_MAX_SUPPRESSED_SHIFT = 0.05  # as a fraction of the interpupillary distance


def add_false_peak(heatmap: Array, rng: Generator, max_distance: float = np.inf) -> Array:
    """Average the (rows, columns) `heatmap` with a copy that is shifted by 3 to `max_distance` cells."""
    peak = np.unravel_index(heatmap.argmax(), heatmap.shape)
    rows, columns = np.indices(heatmap.shape)
    distances = np.hypot(rows - peak[0], columns - peak[1])
    position = rng.choice(np.argwhere((distances >= _MIN_PEAK_DISTANCE_CELLS) & (distances <= max_distance)))
    return (heatmap + np.roll(heatmap, position - peak, axis=(0, 1))) / 2


def measure_peak_suppression(graph: Graph, grid: tuple[int, int], inputs: Sequence[Pixels]) -> Array:
    """Return, per input and landmark, whether a false peak moves it by under 5% of the interpupillary distance."""
    model = ir.from_proto(onnx.load_from_string(graph.content))
    heatmaps = next(node for node in model.graph if node.op_type == "Softmax").outputs[0]
    injected = ir.val("planted", ir.DataType.FLOAT, (1, 17, grid[0] * grid[1]))
    heatmaps.replace_all_uses_with(injected)
    heatmaps.dtype = ir.DataType.FLOAT
    model.graph.inputs.append(injected)
    model.graph.outputs.append(heatmaps)
    session, rng, trials = create_session(serialize_model(model)), np.random.default_rng(0), []

    def run_graph(pixels: Pixels, unary: Array) -> tuple[Array, Array]:
        points, *_, detector_heatmaps = session.run(None, {"pixels": pixels[None, None], "planted": unary})
        return xy_to_points(points[0]), detector_heatmaps

    for pixels in inputs:
        unary = run_graph(pixels, np.zeros((1, 17, grid[0] * grid[1]), np.float32))[1]
        expected = run_graph(pixels, unary)[0]
        for landmark in range(len(expected)):
            perturbed = unary.copy()
            perturbed[0, landmark] = add_false_peak(unary[0, landmark].reshape(grid), rng).ravel()
            shift = abs(run_graph(pixels, perturbed)[0][landmark] - expected[landmark])
            trials.append(shift < _MAX_SUPPRESSED_SHIFT * abs(np.subtract(*expected[PUPIL_INDICES])))
    return np.array(trials)
