"""Validation of a GPU engine against the outputs of the ONNX graph that it was built from."""

import io
from typing import NamedTuple

import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.backends.base import Runner
from pupilmark.backends.ort.cpu import OnnxRunner
from pupilmark.backends.ort.lazy_import import get_import_failure_reason
from pupilmark.errors import PupilmarkError
from pupilmark.model import OUTPUT_NAMES, Graph
from pupilmark.verification.drift import DEFAULT_MAX_DRIFT, measure_drift

_REFERENCE_INPUT_COUNT = 16


class ReferenceOutputs(NamedTuple):
    """Inputs, and the graph's outputs on them from ONNX Runtime's CPU provider."""

    inputs: list[Pixels]
    outputs: list[Array]


def encode_reference(graph: Graph) -> bytes:
    """Return the .npz file that export stores beside a TensorRT graph.

    It holds the inputs too, because another version of NumPy or OpenCV may generate different ones.
    """
    inputs, outputs = _compute_reference(graph)
    arrays = dict(zip(OUTPUT_NAMES[graph.role], outputs, strict=True))
    np.savez_compressed(content := io.BytesIO(), views=np.stack(inputs), **arrays)  # type: ignore[arg-type]
    return content.getvalue()


def load_reference(graph: Graph) -> ReferenceOutputs:
    """Read the stored reference, or compute it with ONNX Runtime for a model that has none."""
    if content := graph.read_reference():
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return ReferenceOutputs(list(arrays["views"]), [arrays[name] for name in OUTPUT_NAMES[graph.role]])
    if reason := get_import_failure_reason():
        raise PupilmarkError(
            f"{graph.directory}: stores no reference outputs to check an engine against; export it again, "
            f"or let ONNX Runtime compute them once ({reason})"
        )
    return _compute_reference(graph)


def check_against_reference(runner: Runner, reference: ReferenceOutputs, graph: Graph, backend_name: str) -> None:
    """Close `runner` and raise if it drifts from `reference`, or gives a non-finite output on an extreme input."""
    from pupilmark.verification.sample_inputs import generate_extreme_inputs  # loads Pillow

    inputs = reference.inputs + generate_extreme_inputs(graph.input_spec)
    # A dynamic batch may select other kernels for each row count, so a small and a large one are checked.
    for batch_size in {runner.batch_size, runner.max_batch_size}:
        drift = measure_drift(graph.role, reference.outputs, runner.run_batched(inputs, batch_size), graph.schema)
        if drift.get_tolerance_ratio(DEFAULT_MAX_DRIFT) > 1:
            runner.close()
            raise PupilmarkError(
                f"{graph.path}: its {backend_name} engine {drift.format_violation(DEFAULT_MAX_DRIFT)}; "
                "export at a higher precision, or use --backend cpu"
            )


def _compute_reference(graph: Graph) -> ReferenceOutputs:
    from pupilmark.verification.sample_inputs import generate_sample_inputs  # loads Pillow

    inputs = list(generate_sample_inputs(graph.input_spec, _REFERENCE_INPUT_COUNT))
    return ReferenceOutputs(inputs, OnnxRunner(graph).run_batched(inputs))
