"""Queries on a small graph that `GraphEditor` builds."""

import numpy as np
import pytest

from pupilmark_graph.queries import get_constant, get_sole_consumer, match_consumer_chain
from support.onnx_graphs import create_editor


@pytest.fixture
def editor():
    return create_editor((1, 4))[0]


def test_constants_with_one_name_share_one_initializer(editor):
    first, second = (editor.add_constant("bias", np.float32([1, 2])) for _ in range(2))
    assert first is second


def test_get_constant_rejects_a_graph_input(editor):
    with pytest.raises(ValueError, match="x is not a constant"):
        get_constant(editor.graph.inputs[0])


@pytest.mark.parametrize(("op_types", "expected"), [(["Relu"], True), (["Neg"], False), (["Relu", "Neg"], False)])
def test_get_sole_consumer_matches_one_node_of_that_type(editor, op_types, expected):
    (value,) = editor.graph.inputs
    for op_type in op_types:
        editor.add_node(op_type, op_type.lower(), value)
    assert (get_sole_consumer(value, "Relu") is not None) == expected


@pytest.mark.parametrize(
    ("op_types", "expected"), [(["Neg", "Abs"], ["Relu", "Neg", "Abs"]), (["Abs"], None), (["Neg", "Abs", "Abs"], None)]
)
def test_match_consumer_chain_requires_each_type_in_order(editor, op_types, expected):
    (value,) = editor.graph.inputs
    for op_type in ("Relu", "Neg", "Abs"):
        value = editor.add_node(op_type, op_type.lower(), value)
    chain = match_consumer_chain(editor.graph[0], *op_types)
    assert (chain and [node.op_type for node in chain]) == expected
