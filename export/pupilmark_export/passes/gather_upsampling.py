"""Upsample INT8 feature maps by copying whole cells."""

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import (
    find_nodes,
    find_resize_output,
    get_constant,
    get_input,
    get_producer,
    get_shape,
    get_sole_consumer,
    infer_shapes,
)


class GatherUpsamplingPass(ir.passes.InPlacePass):
    """Replace a nearest Resize between a DequantizeLinear and a QuantizeLinear by a Gather of the integers.

    ONNX Runtime's NHWC Resize computes an index for each byte; Gather copies all of a cell's channels at once. The two
    Transposes around it cancel against ONNX Runtime's own. Slices that crop the result to an odd size are absorbed.

    A Resize is skipped unless both sides have the same scale and zero point, and the factors are integers.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(infer_shapes(model))
        for resize in find_nodes(model.graph, "Resize"):
            source = get_producer(resize.inputs[0], "DequantizeLinear")
            target = get_sole_consumer(find_resize_output(resize), "QuantizeLinear")
            if source and target and _is_replication(resize) and _have_same_quantization(source, target):
                target.outputs[0].replace_all_uses_with(_gather_cells(editor, resize, get_input(source)))
        return editor.finish()


def _is_replication(resize: ir.Node) -> bool:
    modes = [resize.attributes.get_string(name) for name in ("mode", "nearest_mode", "coordinate_transformation_mode")]
    return modes == ["nearest", "floor", "asymmetric"] and not (get_constant(resize.inputs[2]) % 1).any()


def _have_same_quantization(first: ir.Node, second: ir.Node) -> bool:
    return all(get_constant(first.inputs[index]) == get_constant(second.inputs[index]) for index in (1, 2))


def _gather_cells(editor: GraphEditor, resize: ir.Node, integers: ir.Value) -> ir.Value:
    name, (_, channels, height, width) = f"{resize.name}.cells", get_shape(get_input(resize))
    row_factor, column_factor = get_constant(resize.inputs[2])[2:].astype(np.int64)
    rows, columns = np.indices(get_shape(find_resize_output(resize))[2:], np.int64)
    indices = editor.add_constant(f"{name}.indices", rows // row_factor * width + columns // column_factor)
    cells = editor.add_node("Transpose", f"{name}.nhwc", integers, perm=[0, 2, 3, 1])
    cells = editor.add_reshape(f"{name}.flat", cells, -1, height * width, channels)
    cells = editor.add_node("Gather", name, cells, indices, axis=1)
    return editor.add_node("Transpose", f"{name}.nchw", cells, perm=[0, 3, 1, 2])
