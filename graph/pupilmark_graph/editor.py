"""Adds nodes and constants to an onnx-ir graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common


class GraphEditor:
    """Appends nodes and constants to the graph of `model`. Call `finish` after the last edit."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.modified = False

    def add_constant(self, name: str, array: Any) -> ir.Value:
        """Return the initializer called `name`, creating it from `array` only if it does not exist."""
        if name not in self.graph.initializers:
            tensor = ir.tensor(np.array(array, order="C"), name=name)
            value = ir.Value(
                name=name, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype), const_value=tensor
            )
            self.graph.register_initializer(value)
        return self.graph.initializers[name]

    def add_node(self, op_type: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """Append a single-output node and return its output. Both are called `name`."""
        node = ir.node(op_type, inputs, attributes, name=name)
        node.outputs[0].name = name
        self.graph.append(node)
        self.modified = True
        return node.outputs[0]

    def add_reshape(self, name: str, value: ir.Value, *shape: int) -> ir.Value:
        return self.add_node("Reshape", name, value, self.add_constant(f"{name}.shape", np.array(shape, np.int64)))

    def finish(self) -> ir.passes.PassResult:
        """Sort the graph topologically, remove unused nodes, and return the result of the pass."""
        self.graph.sort()
        common.RemoveUnusedNodesPass()(self.model)
        return ir.passes.PassResult(self.model, self.modified)
