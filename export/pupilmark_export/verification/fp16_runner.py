"""Runs an FP16 graph with true half-precision rounding.

ONNX Runtime's CPU provider may compute consecutive FP16 nodes in FP32, which hides their overflow. Here each node runs
in its own session, so every intermediate FP16 tensor is stored as a float16 array.
"""

from collections.abc import Sequence

import onnx
from onnx.utils import Extractor

from pupilmark.arrays import Array
from pupilmark.backends.base import Runner
from pupilmark.backends.ort.cpu import create_session
from pupilmark.model import OUTPUT_NAMES, Graph


class Fp16Runner(Runner):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph.content), strict_mode=True)
        initializer_names = {tensor.name for tensor in model.graph.initializer}
        extractor = Extractor(model)
        self._steps = []
        for node in model.graph.node:
            inputs = [name for name in dict.fromkeys(node.input) if name and name not in initializer_names]
            session = create_session(extractor.extract_model(inputs, list(node.output)).SerializeToString())
            self._steps.append((session, inputs, list(node.output)))

    def _execute(self, pixels: Array) -> Sequence[Array]:
        tensors = {"pixels": pixels}
        for session, inputs, outputs in self._steps:
            tensors.update(zip(outputs, session.run(outputs, {name: tensors[name] for name in inputs}), strict=True))
        return [tensors[name] for name in OUTPUT_NAMES[self.role]]
