"""ONNX Runtime on the CPU."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends.base import Backend, Runner
from pupilmark.backends.ort.lazy_import import get_import_failure_reason, import_onnxruntime
from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.model import OUTPUT_NAMES, Graph

Provider = tuple[str, dict[str, Any]]
CPU_PROVIDER: Provider = ("CPUExecutionProvider", {})
# It rewrites each quantized convolution's bias as int32 behind a DequantizeLinear, which CUDA and TensorRT reject.
GPU_DISABLED_OPTIMIZERS = ["WeightBiasQuantization"]


def create_session(content: bytes, threads: int = 1, providers: Sequence[Provider] = (CPU_PROVIDER,)) -> Any:
    """Return an `onnxruntime.InferenceSession` that runs on `providers[0]` and never falls back to another."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Each network has its own threads, and those left spinning after a run would take the cores from the next network.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if CPU_PROVIDER in providers:
        return onnxruntime.InferenceSession(content, options, list(providers), enable_fallback=0)

    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # Versions before 1.23 ignore `enable_fallback`: they print to standard output and retry with another provider.
    with redirect_stdout(io.StringIO()):
        session = onnxruntime.InferenceSession(
            content, options, list(providers), enable_fallback=0, disabled_optimizers=GPU_DISABLED_OPTIMIZERS
        )
    session.disable_fallback()
    if session.get_providers()[0] != providers[0][0]:
        raise PupilmarkError(f"{providers[0][0]} did not start; see `pupilmark doctor`")
    return session


class OnnxRunner(Runner):
    def __init__(self, graph: Graph, threads: int = 1, providers: Sequence[Provider] = (CPU_PROVIDER,)) -> None:
        import_onnxruntime()  # outside `wrap_errors`, so that an import failure is not attributed to the graph
        # ONNX Runtime's errors share no base class below Exception.
        with wrap_errors(graph.path, "cannot be loaded by ONNX Runtime", Exception):
            self._session = create_session(graph.content, threads, providers)
        input_shapes = [tuple(value.shape) for value in self._session.get_inputs()]
        self.has_dynamic_batch = any(shape and not isinstance(shape[0], int) for shape in input_shapes)
        super().__init__(graph, is_parallel=self.has_dynamic_batch and CPU_PROVIDER not in providers)
        first_axis = 1 if self.has_dynamic_batch else 0
        if [shape[first_axis:] for shape in input_shapes] != [graph.input_shape[first_axis:]]:
            raise PupilmarkError(
                f"{graph.path}: input shapes are {input_shapes}; expected {graph.input_shape} from model.json; "
                "export the model again"
            )
        self._output_names = list(OUTPUT_NAMES[graph.role])

    def _execute(self, pixels: Array) -> Sequence[Array]:
        return self._session.run(self._output_names, {"pixels": pixels})

    def _execute_partial_batch(self, pixels: Array) -> Sequence[Array]:
        return self._execute(pixels) if self.has_dynamic_batch else super()._execute_partial_batch(pixels)


class _Binding(NamedTuple):
    """The I/O binding for one row count, and views of that many rows of the runner's buffers."""

    io_binding: Any
    pixels: Array
    outputs: list[Array]


class BoundCpuRunner(OnnxRunner):
    """Binds its buffers once for each row count, which saves allocating and checking them on every frame."""

    def __init__(self, graph: Graph, threads: int = 1) -> None:
        super().__init__(graph, threads)
        self._pixels = np.zeros(graph.input_shape, np.uint8)
        outputs = super()._execute(self._pixels[:1] if self.has_dynamic_batch else self._pixels)
        self._output_buffers = [np.zeros((self.batch_size, *output.shape[1:]), output.dtype) for output in outputs]
        self._bindings: dict[int, _Binding] = {}

    def _execute(self, pixels: Array) -> Sequence[Array]:
        io_binding, input_buffer, outputs = self._bindings.get(len(pixels)) or self._create_binding(len(pixels))
        input_buffer[...] = pixels
        self._session.run_with_iobinding(io_binding)
        return outputs

    _execute_partial_batch = _execute

    def _create_binding(self, row_count: int) -> _Binding:
        bound_row_count = row_count if self.has_dynamic_batch else self.batch_size
        io_binding = self._session.io_binding()
        io_binding.bind_cpu_input("pixels", self._pixels[:bound_row_count])
        for name, result in zip(self._output_names, self._output_buffers, strict=True):
            io_binding.bind_output(name, "cpu", 0, result.dtype, result[:bound_row_count].shape, result.ctypes.data)
        binding = _Binding(
            io_binding, self._pixels[:row_count], [result[:row_count] for result in self._output_buffers]
        )
        self._bindings[row_count] = binding
        return binding


class CpuBackend(Backend):
    name, variant = "cpu", "cpu"

    def get_unavailable_reason(self) -> str | None:
        return get_import_failure_reason()

    def get_version_string(self) -> str:
        return f"ONNX Runtime {import_onnxruntime().__version__}"

    def _load(self, graph: Graph, threads: int) -> Runner:
        return BoundCpuRunner(graph, threads)
