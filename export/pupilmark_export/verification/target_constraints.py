"""Rejects a graph that a target would fail to build, or would run incorrectly."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from pupilmark.errors import PupilmarkError
from pupilmark_export.targets import TargetSpec
from pupilmark_graph.queries import get_constant, get_input


def check_target_constraints(model: ir.Model, target: TargetSpec) -> None:
    """Raise `PupilmarkError` for the first node that `target` does not support, then run the ONNX checker."""
    for node in model.graph:
        for violation in _find_violations(node, target):
            raise PupilmarkError(f"{node.op_type} node {node.name}: {violation} (target: {target.description})")
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def _find_violations(node: ir.Node, target: TargetSpec) -> Iterator[str]:
    if node.domain or node.op_type not in target.operators:
        yield "not a supported operator"
    if node.op_type != "Cast" and any(value is not None and value.is_graph_input() for value in node.inputs):
        yield "reads the uint8 input before it is cast"
    if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") not in ("nearest", "linear"):
        yield f"mode is {node.attributes.get_string('mode')}; expected nearest or linear"
    if node.op_type == "TopK" and target.max_top_k and get_constant(node.inputs[1]) > target.max_top_k:
        yield f"K is {get_constant(node.inputs[1]).item()}; expected at most {target.max_top_k}"
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        scale, zero_point = get_constant(get_input(node, 1)), get_constant(get_input(node, 2))
        if not (scale > 0).all():
            yield "a scale is not positive"
        if scale.ndim and node.attributes.get_int("axis", 1) != 0:
            yield "per-channel scales are not on axis 0"
        if target.qdq.signed_activations and (zero_point.dtype != "int8" or zero_point.any()):
            yield "the quantized type is not int8 with zero point 0"
