"""Convert the hidden convolutions to FP16. Normalization, the head, the SpatialModel and decoding stay FP32."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.layers import find_hidden_convolutions, get_layer_name
from pupilmark_graph.queries import get_constant, get_input

# Operators that inherit the precision of their data inputs, and the number of those inputs.
_DATA_INPUT_COUNTS = {"Relu": 1, "Resize": 1, "Add": 2}


class ConvertFp16Pass(ir.passes.InPlacePass):
    """Convert the layers not in `float_layers`, with explicit types and Casts since TensorRT 11 has no FP16 flag."""

    def __init__(self, float_layers: Collection[str] = ()) -> None:
        self.float_layers = float_layers

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(model)
        convolutions = {
            node for node in find_hidden_convolutions(model.graph) if get_layer_name(node) not in self.float_layers
        }
        fp16_values: set[ir.Value] = set()
        casts: dict[ir.Value, ir.Value] = {}

        def get_or_add_cast(value: ir.Value) -> ir.Value:
            if value not in casts:
                target_type = ir.DataType.FLOAT if value in fp16_values else ir.DataType.FLOAT16
                casts[value] = editor.add_node(
                    "Cast", f"{value.name}.{target_type.short_name()}", value, to=int(target_type)
                )
            return casts[value]

        for node in list(model.graph):
            data_inputs = node.inputs[: _DATA_INPUT_COUNTS.get(node.op_type, 0)]
            if node in convolutions:
                if get_input(node) not in fp16_values:
                    node.replace_input_with(0, get_or_add_cast(get_input(node)))
                for index in range(1, len(node.inputs)):
                    with np.errstate(over="ignore"):  # verification reports the infinities, and names the layer
                        rounded = get_constant(node.inputs[index]).astype(np.float16)
                    node.replace_input_with(index, editor.add_constant(f"{get_input(node, index).name}.f16", rounded))
            elif not (data_inputs and all(value in fp16_values for value in data_inputs)):
                for index, value in enumerate(node.inputs):
                    if value is not None and value in fp16_values:
                        node.replace_input_with(index, get_or_add_cast(value))
                continue
            node.outputs[0].dtype = ir.DataType.FLOAT16
            fp16_values.add(node.outputs[0])
        return editor.finish()
