"""A fake GPU and TensorRT, for machines without a GPU.

NVIDIA's real parser and builder still check each graph. The engine is then the ONNX file itself, with its profile's
row limit, and ONNX Runtime runs it on host memory.
Work is queued until the stream is synchronized, as on a real stream. Every CUDA call is checked
against the real function's signature, and the backend tests check the TensorRT classes against theirs.
"""

import ctypes
import inspect
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx
from cuda.bindings import runtime as real_cuda

SUCCESS = real_cuda.cudaError_t.cudaSuccess


class FakeGpu:
    def __init__(self):
        self.name, self.error_px, self.can_capture, self.rejects_plans = b"Stand-in", 0.0, True, 0
        self.calls, self.memory, self.streams, self.graphs = Counter(), {}, {}, {}
        self.capturing = None
        self.launched_shapes = []
        """The input shape of each engine execution."""

    def __getattr__(self, name):
        real_function = getattr(real_cuda, name)
        if inspect.isclass(real_function):
            return real_function

        def call(*arguments):
            inspect.signature(real_function).bind(*arguments)
            self.calls[name] += 1
            result = getattr(FakeGpu, f"_{name}")(self, *arguments)
            if isinstance(result, real_cuda.cudaError_t):
                return (result, None)
            if isinstance(result, tuple):
                return (SUCCESS, *result)
            return (SUCCESS,) if result is None else (SUCCESS, result)

        return call

    def enqueue(self, stream, work):
        (self.streams[int(stream)] if self.capturing is None else self.capturing).append(work)

    def _allocate(self, size):
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def _free(self, address):
        del self.memory[address]

    _cudaMalloc = _cudaMallocHost = _allocate
    _cudaFree = _cudaFreeHost = _free

    def _cudaGetDeviceCount(self):
        return 1

    def _cudaGetDevice(self):
        return 0

    def _cudaDriverGetVersion(self):
        return 12060

    def _cudaGetLastError(self):
        return None

    def _cudaGetDeviceProperties(self, device):
        properties = real_cuda.cudaDeviceProp()
        properties.name, properties.major, properties.minor = self.name.ljust(256, b"\0"), 8, 7
        return properties

    def _cudaStreamCreate(self):
        self.streams[self.calls["cudaStreamCreate"]] = []
        return real_cuda.cudaStream_t(self.calls["cudaStreamCreate"])

    def _cudaStreamDestroy(self, stream):
        del self.streams[int(stream)]

    def _cudaStreamSynchronize(self, stream):
        assert self.capturing is None
        while self.streams[int(stream)]:
            self.streams[int(stream)].pop(0)()

    def _cudaMemcpyAsync(self, target, source, count, kind, stream):
        assert isinstance(kind, real_cuda.cudaMemcpyKind)
        assert len(self.memory[target]) == len(self.memory[source]) == count
        self.enqueue(stream, lambda: ctypes.memmove(target, source, count))

    def _cudaStreamBeginCapture(self, stream, mode):
        assert isinstance(mode, real_cuda.cudaStreamCaptureMode)
        self.capturing = []

    def _cudaStreamEndCapture(self, stream):
        work, self.capturing = self.capturing, None
        return (
            self._register_graph(work) if self.can_capture else real_cuda.cudaError_t.cudaErrorStreamCaptureInvalidated
        )

    def _cudaGraphInstantiate(self, graph, flags):
        return self._register_graph(self.graphs[graph])

    def _cudaGraphGetNodes(self, graph, node_count=0):
        return self.graphs[graph][:node_count], len(self.graphs[graph])

    def _cudaGraphNodeGetType(self, node):
        types = real_cuda.cudaGraphNodeType
        return types.cudaGraphNodeTypeKernel if inspect.ismethod(node) else types.cudaGraphNodeTypeMemcpy

    def _cudaGraphLaunch(self, graph, stream):
        self.streams[int(stream)] += self.graphs[graph]

    def _cudaGraphDestroy(self, graph):
        del self.graphs[graph]

    _cudaGraphExecDestroy = _cudaGraphDestroy

    def _register_graph(self, work):
        self.graphs[handle := object()] = work
        return handle


class Runtime:
    gpu = None

    def __init__(self, logger):
        assert isinstance(logger, tensorrt_rtx.ILogger)

    def deserialize_cuda_engine(self, serialized_engine):
        if self.gpu.rejects_plans:
            self.gpu.rejects_plans -= 1
            return None
        content, _, max_row_count = serialized_engine.rpartition(b"|")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        return ICudaEngine(session, content, int(max_row_count))


class ICudaEngine:
    def __init__(self, session, content, max_row_count):
        self._session, self._content, self._max_row_count = session, content, max_row_count
        self._shapes = {
            value.name: [size if isinstance(size, int) else -1 for size in value.shape]
            for value in session.get_inputs() + session.get_outputs()
        }

    def _list_layer_names(self):
        return [node.name for node in onnx.load_from_string(self._content).graph.node if node.op_type == "Conv"]

    def create_engine_inspector(self):
        layers = [{"Name": name} for name in self._list_layer_names()]
        return SimpleNamespace(get_engine_information=lambda layer_format: json.dumps({"Layers": layers}))

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, runtime_config=None):
        Runtime.gpu.runtime_config = runtime_config
        return IExecutionContext(self)

    def get_tensor_shape(self, name):
        return tensorrt_rtx.Dims(self._shapes[name])


class IExecutionContext:
    profiler = None

    def __init__(self, engine):
        self._engine, self._blocks, self._row_count = engine, {}, engine._shapes["pixels"][0]

    def set_input_shape(self, name, shape):
        assert not self._blocks, "a new shape invalidates the context's CUDA graph"
        self._row_count = shape[0]
        return 1 <= shape[0] <= self._engine._max_row_count and list(shape[1:]) == self._engine._shapes[name][1:]

    def get_tensor_shape(self, name):
        return tensorrt_rtx.Dims([self._row_count, *self._engine._shapes[name][1:]])

    def set_tensor_address(self, name, memory):
        self._blocks[name] = Runtime.gpu.memory[memory]
        return True

    def execute_async_v3(self, stream_handle):
        assert type(stream_handle) is int
        assert set(self._blocks) == set(self._engine._shapes)
        Runtime.gpu.enqueue(stream_handle, self._run)
        return True

    def _run(self):
        session = self._engine._session
        pixels = np.frombuffer(self._blocks["pixels"], np.uint8).reshape(tuple(self.get_tensor_shape("pixels")))
        Runtime.gpu.launched_shapes.append(pixels.shape)
        for name in self._engine._list_layer_names() if self.profiler else []:
            self.profiler.report_layer_time(name, 0.01)
        for value, result in zip(session.get_outputs(), session.run(None, {"pixels": pixels}), strict=True):
            np.frombuffer(self._blocks[value.name], np.float32)[:] = result.ravel() + Runtime.gpu.error_px


class FakeTensorRt:
    """The `tensorrt` module of one version. It omits what that version lacks, and records flags and builds."""

    def __init__(self, gpu, version="11.4.0", name="tensorrt"):
        self.__name__, self.__version__, Runtime.gpu = name, version, gpu
        self.Runtime, self.builds, self.flags, self.pinned = Runtime, 0, set(), set()
        major = 11 if name == "tensorrt_rtx" else int(version.split(".")[0])
        creation_flags = {8: {"EXPLICIT_BATCH": 0}, 10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}}.get(major, {})
        weak_typing_flags = ["INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS"] if major < 11 else []
        self.NetworkDefinitionCreationFlag = SimpleNamespace(**creation_flags)
        self.PreviewFeature = SimpleNamespace(**({"PROFILE_SHARING_0806": "PROFILE_SHARING"} if major < 11 else {}))
        self.BuilderFlag = SimpleNamespace(
            TF32=tensorrt_rtx.BuilderFlag.TF32, **{flag: flag for flag in weak_typing_flags}
        )

    def __getattr__(self, name):
        return getattr(tensorrt_rtx, name)

    def OnnxParser(self, network, logger):
        parser = tensorrt_rtx.OnnxParser(network.real, logger)

        def parse(model):
            network.content = model
            return parser.parse(model)

        return _Overlay(parser, parse=parse)

    def Builder(self, logger):
        builder, profiles = tensorrt_rtx.Builder(logger), []

        def create_network(flags):
            self.network_flags, network = flags, builder.create_network(0)
            return _Overlay(network, content=None, get_layer=lambda index: self._wrap_layer(network.get_layer(index)))

        def build_serialized_network(network, config):
            self.builds += 1
            config.num_compute_capabilities = 1
            config.set_compute_capability(tensorrt_rtx.ComputeCapability.SM86, 0)
            max_row_count = profiles[-1].get_shape("pixels")[-1][0] if profiles else 0
            is_built = builder.build_serialized_network(network.real, config.real)
            return is_built and b"%b|%d" % (network.content, max_row_count)

        def create_optimization_profile():
            profiles.append(builder.create_optimization_profile())
            return profiles[-1]

        def create_builder_config():
            return _Overlay(
                builder.create_builder_config(),
                set_flag=self.flags.add,
                set_preview_feature=lambda feature, enable: enable and self.flags.add(feature),
            )

        return SimpleNamespace(
            create_network=create_network,
            create_optimization_profile=create_optimization_profile,
            create_builder_config=create_builder_config,
            build_serialized_network=build_serialized_network,
        )

    def _wrap_layer(self, layer):
        return _Overlay(layer, precision=None, set_output_type=lambda index, dtype: self.pinned.add(layer.name))


class _Overlay:
    """A real object with a few of its attributes replaced."""

    def __init__(self, real_function, **replaced):
        vars(self).update(replaced, real=real_function)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def __setattr__(self, name, value):
        vars(self).update({name: value}) if name in vars(self) else setattr(self.real, name, value)
