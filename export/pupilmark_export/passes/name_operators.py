"""Prefix every node's name with its layer, so that a profiler's kernels can be attributed to layers."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from pupilmark_export.passes.lower_spatial import find_message_passing
from pupilmark_graph.layers import PYRAMID_LAYER, SPATIAL_LAYER, SUM_PREFIX, get_layer_name


class NameOperatorsPass(ir.passes.InPlacePass):
    """Rename each node that `NameLayersPass` left unnamed to `LAYER@name`. The first rule that applies gives LAYER:

    1. `SpatialModel`, from the heatmaps to the marginals.
    2. `head`, for a dense layer.
    3. `sum.N`, for a sum of feature maps and the upsampling before it.
    4. `decoding`, if no convolution or dense layer follows.
    5. `normalisation`, if none precedes; `pyramid`, if such a node is a MatMul.
    6. The layer of its first input, as for an activation function.

    Later passes derive the names of their nodes from these.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        spatial_nodes = _find_spatial_nodes(model.graph)
        weighted_nodes = {node for node in model.graph if node.op_type in ("Conv", "Gemm")} - spatial_nodes
        upstream, downstream = (
            _find_reachable(weighted_nodes, get_neighbors)
            for get_neighbors in (ir.Node.predecessors, ir.Node.successors)
        )
        for node in model.graph:
            if node in spatial_nodes:
                layer = SPATIAL_LAYER
            elif node.op_type == "Conv":
                if node not in upstream:  # ONNX Runtime names a float convolution's kernel after its output
                    node.outputs[0].name = f"{node.name}.out"
                continue
            elif node.op_type == "Gemm":
                layer = "head"
            elif sum_name := _find_sum_name(node):
                layer = sum_name
            elif node not in upstream:
                layer = "decoding"
            elif node not in downstream:  # released reports have the British spelling
                layer = PYRAMID_LAYER if node.op_type == "MatMul" else "normalisation"
            else:
                layer = get_layer_name(node.predecessors()[0])
            node.name = f"{layer}@{(node.name or '').removeprefix('node_')}"
            if node.op_type in ("Resize", "Slice") and layer.startswith(SUM_PREFIX):
                node.outputs[0].name = node.name  # its Q/DQ nodes are named after the tensor
        return ir.passes.PassResult(model, modified=True)


def _find_reachable(start: Iterable[ir.Node], get_neighbors: Callable[[ir.Node], Sequence[ir.Node]]) -> set[ir.Node]:
    """Return the nodes that are one or more steps from a node of `start`."""
    reached: set[ir.Node] = set()
    frontier = set(start)
    while frontier := {neighbor for node in frontier for neighbor in get_neighbors(node)} - reached:
        reached |= frontier
    return reached


def _find_spatial_nodes(graph: ir.Graph) -> set[ir.Node]:
    if not (message_passing := find_message_passing(graph)):
        return set()
    downstream = _find_reachable(filter(None, [message_passing.unary.producer()]), ir.Node.successors)
    softmaxes = {node for node in downstream if node.op_type == "Softmax"}
    return softmaxes | downstream & _find_reachable(softmaxes, ir.Node.predecessors)


def _find_sum_name(node: ir.Node) -> str | None:
    while node.op_type in ("Resize", "Slice") and node.successors():
        node = node.successors()[0]
    name = node.outputs[0].name or ""
    return name if name.startswith(SUM_PREFIX) else None
