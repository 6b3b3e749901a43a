"""Which nodes of a graph form a layer, and which layers may run at a lower precision."""

import onnx_ir as ir

from pupilmark_graph.queries import find_nodes, get_sole_consumer

PYRAMID_LAYER = "pyramid"
SPATIAL_LAYER = "SpatialModel"
SUM_PREFIX = "sum."


def get_layer_name(node: ir.Node) -> str:
    """Return the layer of `node`: `shared.0` for `shared.0@0` to `shared.0@2`, its nodes on three pyramid scales."""
    return (node.name or "").partition("@")[0]


def find_hidden_convolutions(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """Map each convolution that may run at reduced precision to its Relu, or to itself if a MaxPool follows it.

    The head is followed by neither, and stays FP32.
    """
    last_nodes = {}
    for node in find_nodes(graph, "Conv"):
        if relu := get_sole_consumer(node.outputs[0], "Relu"):
            last_nodes[node] = relu
        elif get_sole_consumer(node.outputs[0], "MaxPool"):
            last_nodes[node] = node
    return last_nodes


def list_hidden_layers(graph: ir.Graph) -> list[str]:
    """Return the layer names of the hidden convolutions, in graph order."""
    return list(dict.fromkeys(get_layer_name(node) for node in find_hidden_convolutions(graph)))
