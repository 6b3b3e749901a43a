"""Convert torch's opset 18 to 17, the highest that TensorRT 8.6 reads."""

import onnx_ir as ir
from onnx_ir.passes import common

from pupilmark_graph.opset import IR_VERSION, OPSET
from pupilmark_graph.queries import get_constant

# Attributes that opset 18 added, with the only value that opset 17 can express.
_OPSET_18_RESIZE_DEFAULTS = {"antialias": 0, "keep_aspect_ratio_policy": "stretch"}


class DowngradeOpsetPass(ir.passes.InPlacePass):
    """Rewrite the nodes that differ between the opsets, and strip metadata.

    1. ReduceMean takes its axes as an attribute.
    2. Resize loses the attributes that opset 18 added. A non-default value raises `ValueError`.
    3. Reshape loses `allowzero`, which matters only to empty tensors.
    4. Torch's metadata is removed: its stack traces contain paths of the exporting machine.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in model.graph:
            if node.op_type == "ReduceMean" and len(node.inputs) == 2:
                node.attributes.add(ir.AttrInt64s("axes", get_constant(node.inputs[1]).tolist()))
                node.attributes.pop("noop_with_empty_axes", None)
                node.resize_inputs(1)
            elif node.op_type == "Resize":
                for name, default in _OPSET_18_RESIZE_DEFAULTS.items():
                    if name in node.attributes and node.attributes.pop(name).value != default:
                        raise ValueError(f"{node.name}: Resize uses {name}, which opset {OPSET} lacks")
            elif node.op_type == "Reshape":
                node.attributes.pop("allowzero", None)
            node.version = OPSET
        model.opset_imports[""], model.ir_version = OPSET, IR_VERSION
        ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass())(model)
        for value in ir.convenience.create_value_mapping(model.graph).values():
            value.metadata_props.clear()
        return ir.passes.PassResult(model, modified=True)
