"""Pool the features before the head computes the votes, instead of pooling the votes of every cell.

A vote is one cell's prediction of a landmark's offset and confidence.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from pupilmark_graph.editor import GraphEditor
from pupilmark_graph.queries import (
    find_nodes,
    get_constant,
    get_input,
    get_producer,
    get_shape,
    get_sole_consumer,
    infer_shapes,
)


class _VoteSubgraph(NamedTuple):
    head: ir.Node
    split: ir.Node
    votes: ir.Value
    """The output of `split` that is reshaped to (batch, votes, landmarks, cells)."""
    marginals: ir.Value
    """(batch, landmarks, cells)"""
    reduce_sum: ir.Node


class PoolBeforeHeadPass(ir.passes.InPlacePass):
    """The head is linear and marginals sum to 1, so sum(marginals * (W @ features + b)) = W @ pooled features + b.

    1. The head loses its vote channels, three quarters of all.
    2. The features are pooled under each landmark's marginal, and the vote weights are applied to that one vector.
    3. The other channels become a MatMul of the same (cells, channels) features, which is the layout of ONNX Runtime's
       INT8 kernels. A float convolution would need three layout conversions.

    The votes stay FP32, at the latency of an INT8 head. The pass is skipped if another node reads the votes.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(infer_shapes(model))
        for reduce_sum in find_nodes(model.graph, "ReduceSum"):
            if subgraph := _match_vote_subgraph(reduce_sum):
                _pool_features(editor, subgraph)
        return editor.finish()


def _match_vote_subgraph(reduce_sum: ir.Node) -> _VoteSubgraph | None:
    """Match Conv, Reshape, Split, Reshape, Mul by unsqueezed marginals, and ReduceSum over the cells."""
    chain = [reduce_sum]
    for op_type in ("Mul", "Reshape", "Split", "Reshape", "Conv"):
        value = get_input(chain[-1])
        if not (node := get_producer(value, op_type)) or not get_sole_consumer(value, chain[-1].op_type):
            return None
        chain.append(node)
    _, product, votes, split, _, head = chain
    unsqueeze = get_producer(product.inputs[1], "Unsqueeze")
    softmax = get_producer(unsqueeze.inputs[0], "Softmax") if unsqueeze else None
    if not softmax or softmax.attributes.get_int("axis") != 2 or get_shape(get_input(product, 1))[1] != 1:
        return None
    sums_cells = get_constant(reduce_sum.inputs[1]).tolist() == [3] and reduce_sum.attributes.get_int("keepdims") == 0
    if not sums_cells or split.attributes.get_int("axis") != 1 or get_constant(head.inputs[1]).shape[2:] != (1, 1):
        return None
    return _VoteSubgraph(head, split, get_input(votes), softmax.outputs[0], reduce_sum)


def _pool_features(editor: GraphEditor, subgraph: _VoteSubgraph) -> None:
    head, split, name = subgraph.head, subgraph.split, f"{subgraph.head.name}.pooled"
    kernel, bias, sizes = get_constant(head.inputs[1]), get_constant(head.inputs[2]), get_constant(split.inputs[1])
    vote_index = split.outputs.index(subgraph.votes)
    is_vote = np.repeat(np.arange(len(sizes)) == vote_index, sizes)
    (_, landmark_count, cell_count), channels = get_shape(subgraph.marginals), kernel.shape[1]

    features = editor.add_node("Transpose", f"{name}.nhwc", get_input(head), perm=[0, 2, 3, 1])
    features = editor.add_reshape(f"{name}.features", features, -1, cell_count, channels)
    pooled = editor.add_node("MatMul", name, subgraph.marginals, features)
    pooled = editor.add_reshape(f"{name}.by_vote", pooled, -1, 1, landmark_count, channels)
    weights = editor.add_constant(f"{name}.weight", kernel[is_vote].reshape(-1, landmark_count, channels))
    terms = editor.add_node("Mul", f"{name}.terms", pooled, weights)
    votes = editor.add_node("ReduceSum", f"{name}.sums", terms, get_input(subgraph.reduce_sum, 1), keepdims=0)
    vote_bias = editor.add_constant(f"{name}.bias", bias[is_vote].reshape(-1, landmark_count))
    subgraph.reduce_sum.outputs[0].replace_all_uses_with(editor.add_node("Add", f"{name}.votes", votes, vote_bias))

    weights = editor.add_constant(f"{name}.other_weight", kernel[~is_vote, :, 0, 0].T)
    maps = editor.add_node("MatMul", f"{name}.other", features, weights)
    maps = editor.add_node("Transpose", f"{name}.other_maps", maps, perm=[0, 2, 1])
    other_bias = editor.add_constant(f"{name}.other_bias", bias[~is_vote, None])
    maps = editor.add_node("Add", f"{name}.other_biased", maps, other_bias)
    other_sizes = editor.add_constant(f"{name}.other_sizes", np.delete(sizes, vote_index))
    others = [value for value in split.outputs if value is not subgraph.votes]
    outputs = [ir.Value(name=f"{value.name}.other") for value in others]
    editor.graph.append(ir.node("Split", [maps, other_sizes], {"axis": 1}, outputs=outputs, name=f"{name}.split"))
    ir.convenience.replace_all_uses_with(others, outputs)
