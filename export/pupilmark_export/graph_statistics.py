"""Per-layer statistics of a graph, for the export report."""

import math

import onnx_ir as ir

from pupilmark.model import Precision
from pupilmark_graph.layers import SUM_PREFIX, get_layer_name
from pupilmark_graph.queries import get_input, get_producer, get_shape, get_sole_consumer, infer_shapes
from pupilmark_graph.serialization import copy_model


def find_reduced_precisions(model: ir.Model) -> dict[str, Precision]:
    """Return the precision of each layer of a compiled graph that is not FP32."""
    precisions: dict[str, Precision] = {}
    for node in model.graph:
        layer, output = get_layer_name(node), node.outputs[0]
        if node.op_type == "Conv":
            is_quantized = get_producer(node.inputs[1], "DequantizeLinear")
        elif node.op_type == "Add" and layer.startswith(SUM_PREFIX):
            has_quantized_inputs = all(get_producer(value, "DequantizeLinear") for value in node.inputs)
            is_quantized = get_sole_consumer(output, "QuantizeLinear") if has_quantized_inputs else None
        else:
            continue
        if is_quantized or output.dtype == ir.DataType.FLOAT16:
            precisions[layer] = "int8" if is_quantized else "fp16"
    return precisions


def count_layer_macs(model: ir.Model) -> dict[str, int]:
    """Return the multiply-accumulates of the Conv, Gemm and MatMul nodes for one batch, for every layer in order."""
    model = infer_shapes(copy_model(model))
    mac_counts = dict.fromkeys(map(get_layer_name, model.graph), 0)
    for node in model.graph:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            reduced_shape = (
                get_shape(get_input(node, 1))[1:] if node.op_type == "Conv" else get_shape(get_input(node))[-1:]
            )
            mac_counts[get_layer_name(node)] += math.prod(get_shape(node.outputs[0])) * math.prod(reduced_shape)
    return mac_counts
