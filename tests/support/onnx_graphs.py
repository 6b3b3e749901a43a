"""Creates and runs small ONNX graphs."""

import numpy as np
import onnx_ir as ir

from pupilmark.backends.ort.cpu import create_session
from pupilmark_export.lowering.strategies import MessageConstants
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.opset import IR_VERSION, OPSET
from pupilmark_graph.serialization import serialize_model


def create_editor(input_shape, opset=OPSET, ir_version=IR_VERSION):
    """Return an editor for an empty graph, and the graph's float32 input `x`."""
    graph_input = ir.val("x", ir.DataType.FLOAT, input_shape)
    graph = ir.Graph([graph_input], [], nodes=[], opset_imports={"": opset}, name="test")
    return GraphEditor(ir.Model(graph, ir_version=ir_version)), graph_input


def create_random_messages(rng):
    (height, width), edges = rng.integers(3, 9, 2), 30
    priors = rng.random((edges, 2 * height - 1, 2 * width - 1), np.float32)
    incidence = np.eye(17, dtype=np.float32)[rng.integers(17, size=edges)].T
    return MessageConstants(priors, rng.random((edges, 1, 1), np.float32), rng.integers(17, size=edges), incidence)


def run_model(model, inputs):
    """Return the outputs of the single-input `model` in ONNX Runtime."""
    session = create_session(serialize_model(model))
    return session.run(None, {session.get_inputs()[0].name: inputs})
