"""Explicit INT8 quantization: inserts QuantizeLinear and DequantizeLinear (Q/DQ) nodes in a target's layout."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError
from pupilmark_calib.rounding import round_kernels
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.layers import find_hidden_convolutions, get_layer_name
from pupilmark_graph.queries import find_resize_output, get_constant, get_input, get_producer

ActivationRange = tuple[float, float]
_MIN_SCALE = 1e-7


@dataclass(frozen=True)
class QdqLayout:
    """The Q/DQ conventions that a target requires."""

    signed_activations: bool
    """int8 with zero point 0, which TensorRT requires; otherwise uint8 with any zero point."""
    max_weight: int
    """The maximum magnitude of a quantized weight."""
    integer_weights: bool
    """Store int8 weights behind a DequantizeLinear; otherwise floats behind a Q/DQ pair."""
    integer_bias: bool
    """Store int32 biases behind a DequantizeLinear; otherwise floats."""
    min_channels: int
    """A convolution with fewer input channels stays in float."""


def find_quantizable_convolutions(graph: ir.Graph, layout: QdqLayout) -> dict[ir.Node, ir.Node]:
    """Return the entries of `find_hidden_convolutions` that have at least `layout.min_channels` input channels."""
    convolutions = find_hidden_convolutions(graph).items()
    return {node: relu for node, relu in convolutions if get_constant(node.inputs[1]).shape[1] >= layout.min_channels}


def select_activations_to_quantize(
    graph: ir.Graph, convolutions: Mapping[ir.Node, ir.Node], calibrated_names: Collection[str] | None = None
) -> dict[ir.Value, ir.Value]:
    """Map each tensor that gets a Q/DQ pair to the tensor whose range it uses. These tensors get a pair:

    1. The input of each of `convolutions`, and the output of its Relu.
    2. The output of a Resize of such a tensor, after any crop. It reuses the range, so the Resize runs on integers.
    3. The sum of two such tensors, so that the Add does too. If `calibrated_names` is given, it must contain the sum.
    """
    range_sources = {
        value: value for node, relu in convolutions.items() for value in (get_input(node), relu.outputs[0])
    }
    for node in graph:
        is_calibrated = calibrated_names is None or node.outputs[0].name in calibrated_names
        if node.op_type == "Resize" and get_input(node) in range_sources:
            range_sources[find_resize_output(node)] = range_sources[get_input(node)]
        elif node.op_type == "Add" and is_calibrated and all(value in range_sources for value in node.inputs):
            range_sources[node.outputs[0]] = node.outputs[0]
    return range_sources


class QuantizePass(ir.passes.InPlacePass):
    """Quantize the hidden convolutions: weights per channel, activations per tensor.

    Args:
        ranges: The (low, high) range of each activation, by tensor name.
        layout: The target's Q/DQ conventions.
        float_layers: The names of the layers to keep in FP32.

    Raises:
        PupilmarkError: When the pass runs, if `ranges` lacks a convolution's input or output.
    """

    def __init__(
        self, ranges: Mapping[str, ActivationRange], layout: QdqLayout, float_layers: Collection[str] = ()
    ) -> None:
        self.ranges, self.layout, self.float_layers = ranges, layout, float_layers

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(model)
        convolutions = find_quantizable_convolutions(model.graph, self.layout)
        convolutions = {
            node: relu for node, relu in convolutions.items() if get_layer_name(node) not in self.float_layers
        }
        activations = select_activations_to_quantize(model.graph, convolutions, self.ranges)
        parameters = {
            value: self._compute_scale_and_zero_point(source.name or "") for value, source in activations.items()
        }
        for node in convolutions:
            self._quantize_weights(editor, node, input_scale=parameters[get_input(node)][0])
        for value, (scale, zero_point) in parameters.items():
            # The image pyramid is built in float from the same tensor that the first convolution takes.
            uses = [use for use in value.uses() if use.node.op_type != "MatMul"]
            dequantized = _add_qdq_pair(editor, value.name or "", value, scale, zero_point)
            for node, index in uses:
                node.replace_input_with(index, dequantized)
        for node, relu in find_hidden_convolutions(model.graph).items():
            is_between_pairs = get_producer(get_input(node), "DequantizeLinear") and relu.outputs[0] in activations
            if is_between_pairs and node not in convolutions:
                _prevent_weight_quantization(editor, node)
        return editor.finish()

    def _compute_scale_and_zero_point(self, name: str) -> tuple[Array, Array]:
        if name not in self.ranges:
            raise PupilmarkError(f"the calibration ranges lack tensor {name}; run `pupilmark calibrate` again")
        low, high = min(self.ranges[name][0], 0), max(self.ranges[name][1], 0)
        if self.layout.signed_activations:
            return np.array(max(-low / 127, high / 127, _MIN_SCALE), np.float32), np.array(0, np.int8)
        scale = max((high - low) / 255, _MIN_SCALE)
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def _quantize_weights(self, editor: GraphEditor, node: ir.Node, input_scale: Array) -> None:
        weights, bias = get_constant(node.inputs[1]), get_constant(node.inputs[2])
        channel_max = np.abs(weights).reshape(len(weights), -1).max(axis=1)
        # The lower bound keeps the quantized bias within int32 for a channel whose weights are near zero.
        scale = (channel_max.clip(min=channel_max.max() / 1000) / self.layout.max_weight).clip(min=_MIN_SCALE)
        scale, zero_point, name = (
            scale.astype(np.float32),
            np.zeros(len(weights), np.int8),
            f"{get_layer_name(node)}.weight",
        )
        integers = round_kernels(weights / scale[:, None, None, None], self.layout.max_weight)
        if self.layout.integer_weights:
            dequantized = _add_dequantize(
                editor, f"{node.name}.weight", name, editor.add_constant(f"{name}.int8", integers), scale, zero_point
            )
        else:
            # One copy for each use: TensorRT 8.6 and 10.3 are not known to accept a constant that feeds several pairs.
            weights_copy = editor.add_constant(f"{node.name}.weight.float", integers * scale[:, None, None, None])
            dequantized = _add_qdq_pair(editor, f"{node.name}.weight", weights_copy, scale, zero_point, axis=0)
        node.replace_input_with(1, dequantized)
        if self.layout.integer_bias:
            name, scale = f"{node.name}.bias", scale * input_scale
            integers = np.round(bias.astype(np.float64) / scale).clip(-(2**30), 2**30).astype(np.int32)
            stored = editor.add_constant(f"{name}.int32", integers)
            node.replace_input_with(2, _add_dequantize(editor, name, name, stored, scale, zero_point.astype(np.int32)))


def _prevent_weight_quantization(editor: GraphEditor, convolution: ir.Node) -> None:
    """Insert an identity that ONNX Runtime keeps, since it quantizes a float convolution between DQ and Q at load."""
    lowest = editor.add_constant("lowest_float", np.finfo(np.float32).min)
    convolution.replace_input_with(
        0, editor.add_node("Max", f"{convolution.name}.float", get_input(convolution), lowest)
    )


def _add_quantization_parameters(
    editor: GraphEditor, name: str, scale: Array, zero_point: Array
) -> tuple[ir.Value, ir.Value]:
    return editor.add_constant(f"{name}.scale", scale), editor.add_constant(f"{name}.zero", zero_point)


def _add_qdq_pair(
    editor: GraphEditor, name: str, value: ir.Value, scale: Array, zero_point: Array, **axis: int
) -> ir.Value:
    parameters = _add_quantization_parameters(editor, name, scale, zero_point)
    integers = editor.add_node("QuantizeLinear", f"{name}.q", value, *parameters, **axis)
    return editor.add_node("DequantizeLinear", f"{name}.dq", integers, *parameters, **axis)


def _add_dequantize(
    editor: GraphEditor, name: str, shared_name: str, integers: ir.Value, scale: Array, zero_point: Array
) -> ir.Value:
    return editor.add_node(
        "DequantizeLinear",
        f"{name}.dq",
        integers,
        *_add_quantization_parameters(editor, shared_name, scale, zero_point),
        axis=0,
    )
