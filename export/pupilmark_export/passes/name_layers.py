"""Assign names that do not depend on the torch version, since calibration ranges are stored by tensor name."""

from collections import Counter

import onnx_ir as ir

from pupilmark_graph.layers import SUM_PREFIX, find_hidden_convolutions
from pupilmark_graph.queries import get_input


class NameLayersPass(ir.passes.InPlacePass):
    """Name convolutions and the activations between them. Batch normalization must be folded first.

    1. A convolution is named after its module and call index: `shared.0@1` is block 0 on the second scale.
    2. Its Relu's output is `shared.0@1.out`.
    3. A sum of feature maps is `sum.N`, numbered in graph order.
    4. Any other input of a convolution is `shared.0@1.in`.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        name_counts: Counter[str] = Counter()
        named_values: set[ir.Value] = set()
        hidden_convolutions = find_hidden_convolutions(model.graph)
        for node in model.graph:
            if node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1:
                layer = (
                    (get_input(node, 1).name or "")
                    .removeprefix("detector.")
                    .partition(".conv.")[0]
                    .removesuffix(".weight")
                )
                node.name = f"{layer}@{name_counts[layer]}"
                name_counts[layer] += 1
                if get_input(node) not in named_values and not get_input(node).is_graph_input():
                    get_input(node).name = f"{node.name}.in"
                if node in hidden_convolutions:
                    hidden_convolutions[node].outputs[0].name = f"{node.name}.out"
                    named_values.add(hidden_convolutions[node].outputs[0])
            elif node.op_type == "Add" and any(value in named_values for value in node.inputs):
                node.outputs[0].name = f"{SUM_PREFIX}{name_counts['sum']}"
                name_counts["sum"] += 1
                named_values.add(node.outputs[0])
        return ir.passes.PassResult(model, modified=bool(name_counts))
