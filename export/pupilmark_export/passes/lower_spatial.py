"""Replace the SpatialModel's grouped convolution with a lowering."""

from typing import NamedTuple

import onnx_ir as ir

from pupilmark_export.lowering.strategies import Lowering, MessageConstants
from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import find_nodes, get_constant, get_input, match_consumer_chain


class MessagePassing(NamedTuple):
    unary: ir.Value
    energy: ir.Value
    messages: MessageConstants


def find_message_passing(graph: ir.Graph) -> MessagePassing | None:
    """Match Gather, grouped Conv, Add, Log, Reshape, MatMul. Constants must be folded first."""
    for gather in find_nodes(graph, "Gather"):
        chain = match_consumer_chain(gather, "Conv", "Add", "Log", "Reshape", "MatMul")
        if chain and chain[1].attributes.get_int("group", 1) > 1:
            _, conv, add, _, _, matmul = chain
            priors = get_constant(conv.inputs[1])[:, 0, ::-1, ::-1]
            constants = (get_constant(value) for value in (add.inputs[1], gather.inputs[1], matmul.inputs[0]))
            return MessagePassing(get_input(gather), matmul.outputs[0], MessageConstants(priors, *constants))
    return None


class LowerSpatialPass(ir.passes.InPlacePass):
    """Rebuild the message passing with `lowering`. A graph without a SpatialModel is unchanged."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(model)
        if message_passing := find_message_passing(model.graph):
            message_passing.energy.replace_all_uses_with(
                self.lowering.build(editor, message_passing.unary, message_passing.messages), replace_graph_outputs=True
            )
        return editor.finish()
