"""Queries on an onnx-ir graph: constants, inputs, producers, consumers and shapes."""

import onnx_ir as ir
from onnx_ir.passes import common

from pupilmark.arrays import Array


def find_nodes(graph: ir.Graph, op_type: str) -> list[ir.Node]:
    """Return the nodes of type `op_type` as a list, so that the caller may edit `graph` while iterating."""
    return [node for node in graph if node.op_type == op_type]


def get_constant(value: ir.Value | None) -> Array:
    """Return the array that `value` holds. Raises `ValueError` if it is not a constant."""
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    if tensor is None:
        raise ValueError(f"{value and value.name} is not a constant; fold constants first")
    return tensor.numpy()


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def get_sole_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the only node that reads `value`, if it is an `op_type` and `value` is not a graph output."""
    consumers = value.consumers()
    has_one_consumer = len(consumers) == 1 and not value.is_graph_output()
    return consumers[0] if has_one_consumer and consumers[0].op_type == op_type else None


def match_consumer_chain(first: ir.Node, *op_types: str) -> list[ir.Node] | None:
    """Return `first` and its successive sole consumers, or None unless those have the types `op_types`."""
    chain = [first]
    for op_type in op_types:
        if not (node := get_sole_consumer(chain[-1].outputs[0], op_type)):
            return None
        chain.append(node)
    return chain


def get_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is an `op_type`."""
    producer = value.producer() if value is not None else None
    return producer if producer is not None and producer.op_type == op_type else None


def find_resize_output(resize: ir.Node) -> ir.Value:
    """Return the output of `resize`, after any Slices that crop it to an odd size."""
    value = resize.outputs[0]
    while (crop := get_sole_consumer(value, "Slice")) and not get_constant(crop.inputs[1]).any():
        value = crop.outputs[0]
    return value


def infer_shapes(model: ir.Model) -> ir.Model:
    """Infer the shape of every tensor in place, and return `model`."""
    return common.ShapeInferencePass()(model).model


def get_shape(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None, f"{value.name} has no shape; call infer_shapes first"
    return value.shape.numpy()
