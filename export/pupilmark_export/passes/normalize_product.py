"""Remove logarithms that a following Softmax cancels."""

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import find_nodes, get_input, get_producer, get_shape, infer_shapes


class NormalizeProductPass(ir.passes.InPlacePass):
    """Softmax(Log(a) + Log(b)) becomes a * b / sum(a * b). Reshapes may occur between the operators.

    The marginals have this form once the messages are multiplied, which also guarantees that a * b fits in FP32.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(infer_shapes(model))
        for softmax in find_nodes(model.graph, "Softmax"):
            add = get_producer(_skip_reshapes(get_input(softmax)), "Add")
            terms = [get_input(add, index) for index in (0, 1)] if add else []
            logs = [log for term in terms if (log := get_producer(_skip_reshapes(term), "Log"))]
            if len(logs) != 2 or get_shape(terms[0]) != get_shape(terms[1]):
                continue
            name, shape = f"{softmax.name}.product", get_shape(softmax.outputs[0])[1:]
            factors = [
                editor.add_reshape(f"{name}.factor{i}", get_input(log), -1, *shape) for i, log in enumerate(logs)
            ]
            product = editor.add_node("Mul", name, *factors)
            axes = editor.add_constant(f"{name}.axes", np.array([softmax.attributes.get_int("axis", -1)], np.int64))
            scale = editor.add_node(
                "Reciprocal", f"{name}.scale", editor.add_node("ReduceSum", f"{name}.sum", product, axes)
            )
            softmax.outputs[0].replace_all_uses_with(editor.add_node("Mul", f"{name}.normalized", product, scale))
        return editor.finish()


def _skip_reshapes(value: ir.Value) -> ir.Value:
    while reshape := get_producer(value, "Reshape"):
        value = get_input(reshape)
    return value
