"""Pad the input of an INT8 convolution on a color image to four channels."""

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import find_nodes, get_constant, get_input, get_producer

_CHANNEL_ALIGNMENT = 4


class PadChannelsPass(ir.passes.InPlacePass):
    """Pad a quantized convolution's input channels to a multiple of four, with zero weights for the new ones.

    ONNX Runtime's direct INT8 kernel needs that multiple. Grouped convolutions are skipped, and so are those of one
    channel, whose work it would quadruple.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(model)
        for conv in find_nodes(model.graph, "Conv"):
            image, kernel = (get_producer(value, "DequantizeLinear") for value in conv.inputs[:2])
            if not image or not kernel or conv.attributes.get_int("group", 1) > 1:
                continue
            weights = get_constant(kernel.inputs[0])
            if weights.shape[1] == 1 or not (extra_count := -weights.shape[1] % _CHANNEL_ALIGNMENT):
                continue
            name = f"{conv.name}.aligned"
            pads = editor.add_constant(f"{name}.pads", np.array([0, 0, 0, 0, 0, extra_count, 0, 0], np.int64))
            padded = editor.add_node("Pad", name, get_input(image), pads)
            padded = editor.add_node("DequantizeLinear", f"{name}.dq", padded, get_input(image, 1), get_input(image, 2))
            conv.replace_input_with(0, padded)
            weights = np.pad(weights, [(0, 0), (0, extra_count), (0, 0), (0, 0)])
            kernel.replace_input_with(0, editor.add_constant(f"{get_input(kernel).name}.aligned", weights))
            kernel.outputs[0].shape = None
        return editor.finish()
