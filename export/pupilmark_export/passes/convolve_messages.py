"""Run the SpatialModel's batched matrix products as grouped convolutions."""

import numpy as np
import onnx_ir as ir

from pupilmark.arrays import Array
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import find_nodes, get_constant, get_input, get_shape, infer_shapes, match_consumer_chain


class ConvolveMessagesPass(ir.passes.InPlacePass):
    """Relu(left @ Reshape(heatmaps @ right)) + bias becomes two convolutions with one group for each edge.

    On a small grid, ONNX Runtime's overhead for each matrix of a batched MatMul exceeds its arithmetic. A group whose
    kernel is one row, as wide as its input, goes to the same GEMM kernel with less overhead, and with no im2col.

    1. Such a group computes kernels @ input.T. Two of them transpose twice, and so restore the layout.
    2. The second convolution adds the bias, and the Relu becomes a Clip at the bias, which ONNX Runtime fuses with it.

    It applies only if both matrices are constants, and all edges have the same bias, as in a `rankN-product` lowering.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(infer_shapes(model))
        for along_x in find_nodes(model.graph, "MatMul"):
            if chain := match_consumer_chain(along_x, "Reshape", "MatMul", "Relu", "Add"):
                _, _, along_y, _, add = chain
                operands = get_input(along_y), get_input(along_x, 1), get_input(add, 1)
                if all(value.is_initializer() for value in operands) and not get_shape(operands[2]):
                    messages = _add_convolutions(editor, along_x, *map(get_constant, operands))
                    add.outputs[0].replace_all_uses_with(messages)
        return editor.finish()


def _add_convolutions(editor: GraphEditor, along_x: ir.Node, left: Array, right: Array, bias: Array) -> ir.Value:
    name, heatmaps = f"{along_x.name}.grouped", get_input(along_x)
    (_, edge_count, height, width), rank = get_shape(heatmaps), left.shape[2] // get_shape(heatmaps)[2]
    # To (edge and output x and term, input x), and (edge and output y, term and input y).
    x_kernels = right.reshape(edge_count, width, rank, -1).transpose(0, 3, 2, 1).reshape(-1, 1, 1, width)
    y_kernels = left.reshape(edge_count, -1, height, rank).transpose(0, 1, 3, 2).reshape(-1, 1, 1, rank * height)
    row_count, column_count = left.shape[1], right.shape[2] // rank

    x_weights = editor.add_constant(f"{name}.x_kernels", x_kernels)
    terms = editor.add_node("Conv", f"{name}.x", heatmaps, x_weights, group=edge_count)
    terms = editor.add_reshape(f"{name}.terms", terms, -1, edge_count, column_count, rank * height)
    y_weights = editor.add_constant(f"{name}.y_kernels", y_kernels)
    biases = editor.add_constant(f"{name}.biases", np.full(len(y_kernels), bias))
    messages = editor.add_node("Conv", f"{name}.y", terms, y_weights, biases, group=edge_count)
    messages = editor.add_node("Clip", f"{name}.clipped", messages, editor.add_constant(f"{name}.floor", bias))
    return editor.add_reshape(f"{name}.messages", messages, -1, edge_count, row_count, column_count)
