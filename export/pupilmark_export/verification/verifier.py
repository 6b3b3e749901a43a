"""Compares a compiled graph with the PyTorch network that it was exported from."""

from collections.abc import Sequence

import numpy as np
import torch

from pupilmark.arrays import Pixels
from pupilmark.backends.base import Runner, create_padded_batches
from pupilmark.backends.ort.cpu import OnnxRunner
from pupilmark.model import Graph
from pupilmark.verification.drift import Drift, measure_drift
from pupilmark.verification.sample_inputs import generate_extreme_inputs
from pupilmark_export.verification.fp16_runner import Fp16Runner
from pupilmark_train.models.base import Network

_TORCH_BATCH_SIZE = 8


class Verifier:
    """Holds the outputs of `network` on `inputs`. `description` names those inputs in the export report."""

    def __init__(self, network: Network, inputs: Sequence[Pixels], description: str = "") -> None:
        self.description = description
        self._inputs, self._extreme_inputs = list(inputs), generate_extreme_inputs(network.input_spec)
        with torch.no_grad():
            batches = [
                network(torch.from_numpy(batch[:count]))
                for batch, count in create_padded_batches(inputs, _TORCH_BATCH_SIZE)
            ]
        self._expected_outputs = [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    def measure_drift(self, graph: Graph, max_input_count: int | None = None) -> Drift:
        """Return the drift of `graph`, which is infinite if any output is not finite, even for an extreme input.

        `max_input_count` limits the measurement to that many inputs, evenly spaced.
        """
        count = min(len(self._inputs), max_input_count or len(self._inputs))
        indices = np.linspace(0, len(self._inputs) - 1, count).astype(int)
        runner: Runner = Fp16Runner(graph) if graph.precision == "fp16" else OnnxRunner(graph)
        outputs = runner.run_batched([*(self._inputs[index] for index in indices), *self._extreme_inputs])
        return measure_drift(graph.role, [output[indices] for output in self._expected_outputs], outputs, graph.schema)
