"""Collects the activation ranges of a float graph, as one histogram per tensor so that memory use is constant."""

import contextlib
import io
from typing import Any

import numpy as np
import onnx_ir as ir

from pupilmark.arrays import Pixels
from pupilmark.backends.base import create_padded_batches
from pupilmark.backends.ort.cpu import create_session
from pupilmark.backends.ort.lazy_import import import_onnxruntime
from pupilmark.errors import wrap_errors
from pupilmark_calib.qdq import ActivationRange, select_activations_to_quantize
from pupilmark_calib.ranges import CalibrationMethod
from pupilmark_graph.layers import find_hidden_convolutions
from pupilmark_graph.serialization import copy_model, serialize_model

_PERCENTILE = 99.999
_HISTOGRAM_BIN_COUNT = 2048
_INPUTS_PER_UPDATE = 16


class RangeObserver:
    """Measures each tensor of the FP32 `model` that `QuantizePass` may quantize. `model` is not modified."""

    def __init__(self, model: ir.Model, method: CalibrationMethod) -> None:
        model = copy_model(model)
        observed = dict.fromkeys(
            select_activations_to_quantize(model.graph, find_hidden_convolutions(model.graph)).values()
        )
        model.graph.outputs.clear()
        model.graph.outputs.extend(observed)
        self._tensor_names = [value.name or "" for value in observed]
        self._session = create_session(serialize_model(model))
        self._min_max = dict.fromkeys(self._tensor_names, (0.0, 0.0))
        self._pending_inputs: list[Pixels] = []
        self._histogram_collector = None if method == "minmax" else _create_histogram_collector(method)

    def add(self, network_input: Pixels) -> None:
        """Observe one uint8 input, of the network's input size."""
        self._pending_inputs.append(network_input)
        if len(self._pending_inputs) == _INPUTS_PER_UPDATE:
            self._process_pending_inputs()

    def compute_ranges(self) -> dict[str, ActivationRange]:
        """Return each tensor's (low, high) by name. Every method except `minmax` clips outliers."""
        self._process_pending_inputs()
        if self._histogram_collector is None:
            return self._min_max
        with contextlib.redirect_stdout(io.StringIO()):  # ONNX Runtime's collector prints its progress
            clipped = self._histogram_collector.compute_collection_result()
        return {
            name: (max(low, float(clipped[name][0])), min(high, float(clipped[name][1])))
            for name, (low, high) in self._min_max.items()
        }

    def _process_pending_inputs(self) -> None:
        batches = create_padded_batches(self._pending_inputs, self._session.get_inputs()[0].shape[0])
        batch_outputs = [
            [tensor[:count] for tensor in self._session.run(self._tensor_names, {"pixels": batch})]
            for batch, count in batches
        ]
        self._pending_inputs = []
        for name, tensors in zip(self._tensor_names, zip(*batch_outputs, strict=True), strict=False):
            values = np.concatenate(tensors).ravel()
            low, high = self._min_max[name]
            self._min_max[name] = min(low, float(values.min())), max(high, float(values.max()))
            if self._histogram_collector:
                # Zero is exact at any scale, and a Relu's spike there would dominate the histogram.
                with contextlib.redirect_stdout(io.StringIO()):
                    self._histogram_collector.collect({name: [values[values != 0] if values.any() else values + 1e-3]})


def _create_histogram_collector(method: CalibrationMethod) -> Any:
    """`HistogramCollector` is not public in ONNX Runtime, so a release may move it or change its signature."""
    version = import_onnxruntime().__version__  # raises where a direct import would abort the process
    problem = f"needs a HistogramCollector that ONNX Runtime {version} does not provide"
    advice = "pass --method minmax, or install the ONNX Runtime version in constraints.txt"
    with wrap_errors(f"--method {method}", problem, ImportError, TypeError, advice=advice):
        from onnxruntime.quantization.calibrate import HistogramCollector

        return HistogramCollector(
            method,
            symmetric=True,
            num_bins=_HISTOGRAM_BIN_COUNT,
            num_quantized_bins=255,
            percentile=_PERCENTILE,
            scenario="same",
        )
