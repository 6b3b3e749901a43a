"""Run a strided INT8 convolution of a gray image as a smaller one over blocks of pixels."""

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import find_nodes, get_constant, get_input, get_producer, get_shape, infer_shapes

_STRIDE = 4


class SpaceToDepthStemPass(ir.passes.InPlacePass):
    """An 8x8 kernel with stride 4 on one channel becomes a 2x2 kernel on 16 channels, with the same integers.

    ONNX Runtime's direct INT8 kernel needs a multiple of four input channels; with one, it copies every patch first.

    1. The quantized image is padded with its zero point, to whole blocks of stride x stride pixels.
    2. Each block's pixels become channels. This is written as a Transpose to NHWC and one back to NCHW, which ONNX
       Runtime cancels against its own; the SpaceToDepth operator takes six times as long.
    3. The kernel is padded with zeros to whole blocks, and rearranged in the same way.

    It applies to quantized convolutions with one input channel and a stride of 4 on both axes. With a stride of 2,
    the rearrangement costs more than it saves.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(infer_shapes(model))
        for conv in find_nodes(model.graph, "Conv"):
            image, kernel = (get_producer(value, "DequantizeLinear") for value in conv.inputs[:2])
            strides = tuple(conv.attributes.get_ints("strides", ()))
            if image and kernel and get_shape(get_input(conv))[1] == 1 and strides == (_STRIDE, _STRIDE):
                _rewrite_convolution(editor, conv, image, kernel, _STRIDE)
        return editor.finish()


def _rewrite_convolution(editor: GraphEditor, conv: ir.Node, image: ir.Node, kernel: ir.Node, stride: int) -> None:
    name, weights = f"{conv.name}.blocks", get_constant(kernel.inputs[0])
    kernel_blocks = -(-np.array(weights.shape[2:]) // stride)
    rows, columns = image_blocks = get_shape(conv.outputs[0])[2:] + kernel_blocks - 1
    before = np.array(conv.attributes.get_ints("pads", (0, 0))[:2])
    after = image_blocks * stride - before - get_shape(get_input(conv))[2:]

    pads = editor.add_constant(f"{name}.pads", np.array([0, 0, *before, 0, 0, *after], np.int64))
    blocks = editor.add_node("Pad", f"{name}.padded", get_input(image), pads, get_input(image, 2))
    blocks = editor.add_reshape(f"{name}.split", blocks, -1, rows, stride, columns, stride)
    blocks = editor.add_node("Transpose", f"{name}.grouped", blocks, perm=[0, 1, 3, 2, 4])
    blocks = editor.add_reshape(f"{name}.nhwc", blocks, -1, rows, columns, stride**2)
    blocks = editor.add_node("Transpose", f"{name}.nchw", blocks, perm=[0, 3, 1, 2])
    conv.replace_input_with(
        0, editor.add_node("DequantizeLinear", f"{name}.dq", blocks, get_input(image, 1), get_input(image, 2))
    )

    extra_rows, extra_columns = kernel_blocks * stride - weights.shape[2:]
    weights = np.pad(weights[:, 0], [(0, 0), (0, extra_rows), (0, extra_columns)])
    weights = weights.reshape(-1, kernel_blocks[0], stride, kernel_blocks[1], stride).transpose(0, 2, 4, 1, 3)
    weights = weights.reshape(-1, stride**2, *kernel_blocks)
    kernel.replace_input_with(0, editor.add_constant(f"{get_input(kernel).name}.blocks", weights))
    kernel.outputs[0].shape = None
    for attribute in ("strides", "pads", "kernel_shape"):
        conv.attributes.pop(attribute, None)
