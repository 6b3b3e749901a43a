"""Fold each BatchNormalization into the convolution before it."""

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import find_nodes, get_constant, get_input, get_sole_consumer


class FoldBatchNormPass(ir.passes.InPlacePass):
    """Fold each BatchNormalization into the weights and bias of the convolution before it.

    Unlike onnxscript's rule, this also folds kernels that several convolutions share, as the pyramid's scales do.
    A convolution is skipped if a node other than the normalization reads its output.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(model)
        for conv in find_nodes(model.graph, "Conv"):
            norm = get_sole_consumer(conv.outputs[0], "BatchNormalization")
            if norm is None:
                continue
            gain, shift, mean, variance = (get_constant(value).astype(np.float64) for value in norm.inputs[1:])
            gain = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
            bias = get_constant(conv.inputs[2]) if len(conv.inputs) > 2 and conv.inputs[2] is not None else 0
            # One constant for each pair of kernel and normalization, so that shared blocks stay shared.
            name = f"{get_input(conv, 1).name}+{get_input(norm, 1).name}"
            kernel = editor.add_constant(
                name, (get_constant(conv.inputs[1]) * gain[:, None, None, None]).astype(np.float32)
            )
            offset = editor.add_constant(f"{name}.bias", ((bias - mean) * gain + shift).astype(np.float32))
            folded = editor.add_node("Conv", f"{conv.name}.folded", get_input(conv), kernel, offset, **conv.attributes)
            folded.type, folded.shape = norm.outputs[0].type, norm.outputs[0].shape
            norm.outputs[0].replace_all_uses_with(folded, replace_graph_outputs=True)
        return editor.finish()
