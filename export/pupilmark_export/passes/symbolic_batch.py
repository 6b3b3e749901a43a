"""Make the batch dimension symbolic, so that a partial batch needs no padding."""

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import get_constant

BATCH_DIMENSION = "batch"
# The entry of a shape operand that keeps the input's size on that axis.
_KEEP_DIMENSION_VALUES = {"Reshape": 0, "Expand": 1}


class SymbolicBatchPass(ir.passes.InPlacePass):
    """Replace the fixed batch size by a symbol, with no shape arithmetic at run time.

    1. The first dimension of the inputs and outputs becomes `batch`; the shapes of other tensors are dropped.
    2. A Reshape or Expand takes its first dimension from its input.

    Precondition, not checked: every operator keeps the batch on the first axis.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor, graph = GraphEditor(model), model.graph
        for node in graph:
            if node.op_type in _KEEP_DIMENSION_VALUES:
                shape = np.array([_KEEP_DIMENSION_VALUES[node.op_type], *get_constant(node.inputs[1])[1:]], np.int64)
                node.replace_input_with(1, editor.add_constant(f"{node.name}.batch_shape", shape))
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
        for value in (*graph.inputs, *graph.outputs):
            assert value.shape is not None
            value.shape = ir.Shape([BATCH_DIMENSION, *value.shape[1:]])
        editor.modified = True
        return editor.finish()
