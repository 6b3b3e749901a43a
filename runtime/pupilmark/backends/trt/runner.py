"""Runs a TensorRT engine: one stream, and for each batch shape, buffers allocated once and a CUDA graph to replay."""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends import cuda
from pupilmark.backends.base import Runner
from pupilmark.backends.trt.builder import get_logger
from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.model import OUTPUT_NAMES, Graph


class UnusableEngineError(PupilmarkError):
    pass


class _Buffer(NamedTuple):
    host: Array
    """Page-locked memory, which a copy inside a CUDA graph requires."""
    device: int


class TensorRtRunner(Runner):
    def __init__(self, trt: Any, graph: Graph, plan: bytes) -> None:
        self.trt, self._logger, self._path = trt, get_logger(trt), graph.path
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise UnusableEngineError(f"{graph.path}: TensorRT cannot load its engine ({self._logger.last_error})")
        super().__init__(graph, is_parallel=self._engine.get_tensor_shape("pixels")[0] < 0)

        self._context_arguments = []
        if self.is_parallel and trt.__name__ == "tensorrt_rtx":
            config = self._engine.create_runtime_config()
            # By default it runs slower fallback kernels while it compiles a shape's own; a capture would keep those.
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._context_arguments.append(config)
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        self._stream = cuda.call_runtime("cudaStreamCreate")
        self._resources.callback(cuda.call_runtime, "cudaStreamDestroy", self._stream)
        self._launchers: dict[int, _Launcher] = {}
        self._resources.callback(self._launchers.clear)
        self._create_launcher(self.batch_size)

    def count_kernels(self) -> int | None:
        """Return the number of kernel nodes in the CUDA graph of `batch_size` rows, or None if the capture failed."""
        return self._launchers[self.batch_size].count_kernels()

    def profile_layers(self, profiler: Any, pixels: Array, run_count: int) -> str:
        """Run `pixels` `run_count` times under `profiler`, a `trt.IProfiler`. Return the layer list as JSON."""
        # A profiler reports nothing from a CUDA graph and cannot be detached, so it gets a context of its own.
        context = self._create_context(self._get_padded_row_count(len(pixels)))
        with ExitStack() as resources:
            launcher = _Launcher(context, OUTPUT_NAMES[self.role], self._stream, resources, self._logger)
            context.profiler = profiler
            for _ in range(run_count):
                launcher.launch(pixels)
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = context
        return inspector.get_engine_information(self.trt.LayerInformationFormat.JSON)

    def close(self) -> None:
        self._finalizer()

    def _execute(self, pixels: Array) -> Sequence[Array]:
        if not self._finalizer.alive:
            raise PupilmarkError("this TensorRT runner has been closed; create a new Landmarker")
        row_count = self._get_padded_row_count(len(pixels))
        return (self._launchers.get(row_count) or self._create_launcher(row_count)).launch(pixels)

    _execute_partial_batch = _execute  # the remaining rows of the input buffer are the padding

    def _create_context(self, row_count: int) -> Any:
        context = self._engine.create_execution_context(*self._context_arguments)
        if context is None or (
            self.is_parallel and not context.set_input_shape("pixels", (row_count, *self.input_shape[1:]))
        ):
            raise UnusableEngineError(
                f"{self._path}: TensorRT cannot run its engine on {row_count} rows ({self._logger.last_error})"
            )
        return context

    def _create_launcher(self, row_count: int) -> "_Launcher":
        context = self._create_context(row_count)
        launcher = _Launcher(context, OUTPUT_NAMES[self.role], self._stream, self._resources, self._logger)
        launcher.capture_cuda_graph()
        self._launchers[row_count] = launcher
        return launcher


class _Launcher:
    """The execution context, buffers and CUDA graph for one input shape.

    A CUDA graph records the state of its context, so changing that context's shape would invalidate it.
    """

    def __init__(
        self, context: Any, output_names: Sequence[str], stream: Any, resources: ExitStack, logger: Any
    ) -> None:
        self._context, self._stream, self._resources, self._logger = context, stream, resources, logger
        self._input = self._allocate_buffer("pixels", np.uint8)
        self._outputs = [self._allocate_buffer(name, np.float32) for name in output_names]
        self._enqueue()  # TensorRT finishes setting up on its first run, which a capture must not include
        cuda.call_runtime("cudaStreamSynchronize", self._stream)
        self._cuda_graph = self._graph_executable = None

    def launch(self, pixels: Array) -> Sequence[Array]:
        self._input.host[: len(pixels)] = pixels
        if self._graph_executable is None:
            self._enqueue()
        else:
            cuda.call_runtime("cudaGraphLaunch", self._graph_executable, self._stream)
        cuda.call_runtime("cudaStreamSynchronize", self._stream)
        return [buffer.host[: len(pixels)] for buffer in self._outputs]

    def count_kernels(self) -> int | None:
        if self._graph_executable is None:
            return None
        _, _, node_count = cuda.get_runtime().cudaGraphGetNodes(self._cuda_graph)
        nodes = cuda.call_runtime("cudaGraphGetNodes", self._cuda_graph, node_count)
        kernel_type = cuda.get_runtime().cudaGraphNodeType.cudaGraphNodeTypeKernel
        return sum(cuda.call_runtime("cudaGraphNodeGetType", node) == kernel_type for node in nodes)

    def _register_cleanup(self, handle: Any, destroy_function_name: str) -> Any:
        self._resources.callback(cuda.call_runtime, destroy_function_name, handle)
        return handle

    def _allocate_buffer(self, name: str, dtype: type[np.generic]) -> _Buffer:
        shape = tuple(self._context.get_tensor_shape(name))
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        host = self._register_cleanup(cuda.call_runtime("cudaMallocHost", byte_count), "cudaFreeHost")
        device = self._register_cleanup(cuda.call_runtime("cudaMalloc", byte_count), "cudaFree")
        self._context.set_tensor_address(name, int(device))
        array = np.ctypeslib.as_array((ctypes.c_byte * byte_count).from_address(int(host))).view(dtype).reshape(shape)
        array[...] = 0
        return _Buffer(array, int(device))

    def _enqueue(self) -> None:
        copy_kinds = cuda.get_runtime().cudaMemcpyKind
        host, device = self._input
        cuda.call_runtime(
            "cudaMemcpyAsync", device, host.ctypes.data, host.nbytes, copy_kinds.cudaMemcpyHostToDevice, self._stream
        )
        if not self._context.execute_async_v3(int(self._stream)):
            raise cuda.CudaError(f"TensorRT could not run its engine ({self._logger.last_error})")
        for host, device in self._outputs:
            cuda.call_runtime(
                "cudaMemcpyAsync",
                host.ctypes.data,
                device,
                host.nbytes,
                copy_kinds.cudaMemcpyDeviceToHost,
                self._stream,
            )

    def capture_cuda_graph(self) -> None:
        """Record the copies and the kernels, so that `launch` replays them with one call."""
        mode = cuda.get_runtime().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        try:
            cuda.call_runtime("cudaStreamBeginCapture", self._stream, mode)
            try:
                self._enqueue()
            finally:
                self._cuda_graph = self._register_cleanup(
                    cuda.call_runtime("cudaStreamEndCapture", self._stream), "cudaGraphDestroy"
                )
            self._graph_executable = self._register_cleanup(
                cuda.call_runtime("cudaGraphInstantiate", self._cuda_graph, 0), "cudaGraphExecDestroy"
            )
        except cuda.CudaError as error:
            cuda.get_runtime().cudaGetLastError()  # clears the error state
            log.warning(f"no CUDA graph ({error}); launching kernels one by one, which is slower")
