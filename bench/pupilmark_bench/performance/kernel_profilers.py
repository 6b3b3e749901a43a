"""The time of each kernel of a graph, from ONNX Runtime's profiler or TensorRT's."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends.ort.cpu import CPU_PROVIDER
from pupilmark.backends.ort.lazy_import import import_onnxruntime
from pupilmark.backends.trt.runner import TensorRtRunner
from pupilmark.errors import PupilmarkError
from pupilmark.model import Graph

_WARMUP_RUN_COUNT = 10
_ORT_KERNEL_SUFFIX = "_kernel_time"


class KernelTime(NamedTuple):
    node_names: list[str]
    """The ONNX nodes that were fused into the kernel; the runtime's own name for a kernel that it added."""
    milliseconds: float


class _OrtEvent(msgspec.Struct):
    name: str
    duration_us: float = msgspec.field(name="dur")


class _EngineLayer(msgspec.Struct, rename="pascal"):
    name: str
    metadata: str = ""


class _EngineInformation(msgspec.Struct, rename="pascal"):
    layers: list[_EngineLayer]


def profile_cpu_kernels(graph: Graph, threads: int, pixels: Array, run_count: int) -> list[KernelTime]:
    """Return the kernels of `graph` on ONNX Runtime's CPU provider, in execution order."""
    onnxruntime, total_run_count = import_onnxruntime(), _WARMUP_RUN_COUNT + run_count
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_profiling, options.profile_file_prefix = True, str(Path(directory) / "profile")
        session = onnxruntime.InferenceSession(graph.content, options, [CPU_PROVIDER])
        for _ in range(total_run_count):
            session.run(None, {"pixels": pixels})
        events = msgspec.json.decode(Path(session.end_profiling()).read_bytes(), type=list[_OrtEvent])
    samples_ms = defaultdict(list)
    for event in events:
        if event.name.endswith(_ORT_KERNEL_SUFFIX):
            samples_ms[event.name.removesuffix(_ORT_KERNEL_SUFFIX)].append(event.duration_us / 1000)
    times_ms = _average_samples(samples_ms, total_run_count)
    # The profiler adds several microseconds to every kernel, which is a third of a landmark graph's total. The fastest
    # kernel is a Reshape or a scalar operation, so its time is that overhead.
    overhead_ms = min(times_ms.values())
    return [KernelTime([name], milliseconds - overhead_ms) for name, milliseconds in times_ms.items()]


def profile_tensorrt_kernels(runner: TensorRtRunner, pixels: Array, run_count: int) -> list[KernelTime]:
    """Return the layers of the engine of `runner`, in execution order. Raises PupilmarkError if none is reported."""
    trt, total_run_count = runner.trt, _WARMUP_RUN_COUNT + run_count
    samples_ms = defaultdict(list)

    class Profiler(trt.IProfiler):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            samples_ms[layer_name].append(ms)

    information = msgspec.json.decode(
        runner.profile_layers(Profiler(), pixels, total_run_count), type=_EngineInformation
    )
    if not samples_ms:
        raise PupilmarkError(f"--layers: TensorRT {trt.__version__} reported no layer times; use --backend cpu")
    # Generated kernels have names such as __myl_CastMean; only their metadata lists the ONNX nodes.
    node_names = {layer.name: parse_onnx_node_names(layer.metadata) for layer in information.layers}
    return [
        KernelTime(node_names.get(name) or name.split(" + "), milliseconds)
        for name, milliseconds in _average_samples(samples_ms, total_run_count).items()
    ]


def parse_onnx_node_names(metadata: str) -> list[str]:
    """Return the ONNX nodes that the metadata of a TensorRT engine layer lists."""
    return re.findall(r"\[ONNX Layer: (.*?)\]", metadata)


def _average_samples(samples_ms: Mapping[str, list[float]], total_run_count: int) -> dict[str, float]:
    """Return each kernel's interquartile mean after the warmup: unlike a median, it resolves fractions of a tick."""
    means = {}
    for name, samples in samples_ms.items():
        # Kernels that share a name report several samples in each run.
        times = np.sort([run.sum() for run in np.array_split(samples, total_run_count)[_WARMUP_RUN_COUNT:]])
        means[name] = float(times[len(times) // 4 : len(times) - len(times) // 4].mean())
    return means
