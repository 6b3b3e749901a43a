"""ONNX Runtime's CUDA and TensorRT providers, where a GPU build of it is installed."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pupilmark.arrays import Array
from pupilmark.backends import cuda
from pupilmark.backends.base import Backend, Runner, get_batch_profile
from pupilmark.backends.cache import CacheEntry
from pupilmark.backends.engine_check import check_against_reference, load_reference
from pupilmark.backends.ort.cpu import OnnxRunner, Provider
from pupilmark.backends.ort.lazy_import import get_import_failure_reason, import_onnxruntime, parse_version
from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.model import Graph

_FIRST_VERSION_WITH_USE_TF32 = (1, 18)


def _get_cuda_provider() -> Provider:
    has_option = parse_version(import_onnxruntime().__version__) >= _FIRST_VERSION_WITH_USE_TF32
    return "CUDAExecutionProvider", {"use_tf32": 0} if has_option else {}


class CudaProviderRunner(OnnxRunner):
    """Has a session for each batch shape, since the CUDA provider plans its convolutions again at each shape change."""

    def __init__(self, graph: Graph, threads: int, providers: Sequence[Provider]) -> None:
        super().__init__(graph, threads, providers)
        self._arguments = graph, threads, providers
        self._runners: dict[int, OnnxRunner] = {}

    def _execute(self, pixels: Array) -> Sequence[Array]:
        if len(pixels) == self.batch_size:
            return super()._execute(pixels)
        if len(pixels) not in self._runners:
            self._runners[len(pixels)] = OnnxRunner(*self._arguments)
        return self._runners[len(pixels)].run(pixels)

    _execute_partial_batch = Runner._execute_partial_batch  # pads, which limits the number of sessions


class OrtCudaBackend(Backend):
    name, variant = "ort-cuda", "tensorrt"
    _provider = "CUDAExecutionProvider"
    _runner_class: type[OnnxRunner] = CudaProviderRunner

    def get_unavailable_reason(self) -> str | None:
        if reason := get_import_failure_reason():
            return reason
        if self._provider not in import_onnxruntime().get_available_providers():
            return f"this ONNX Runtime has no {self._provider}; install a GPU build in place of `onnxruntime`"
        return None if cuda.has_driver() else cuda.NO_DRIVER_MESSAGE

    def get_version_string(self) -> str:
        return f"ONNX Runtime {import_onnxruntime().__version__}, {self._provider}"

    def _load(self, graph: Graph, threads: int) -> Runner:
        return self._load_checked(graph, threads, [_get_cuda_provider()])

    def _load_checked(self, graph: Graph, threads: int, providers: list[Provider]) -> Runner:
        runner = self._runner_class(graph, threads, providers)
        # ONNX Runtime does not say whether it built or reused an engine, so every load is checked.
        check_against_reference(runner, load_reference(graph), graph, self.name)
        return runner


class OrtTensorRtBackend(OrtCudaBackend):
    name = "ort-tensorrt"
    _provider = "TensorrtExecutionProvider"
    _runner_class = OnnxRunner

    def _load(self, graph: Graph, threads: int) -> Runner:
        # The provider adds the GPU's architecture to each file name, and rejects engines of other TensorRT versions.
        entry = CacheEntry("ort-engines", graph.content, get_batch_profile(graph), self.get_version_string())
        if entry.has_files():
            try:
                return self._load_checked(graph, threads, self._get_providers(graph, entry.path))
            except PupilmarkError as error:
                log.warning(f"{error}; building the cached engine again")
                shutil.rmtree(entry.path, ignore_errors=True)
        return self._load_checked(graph, threads, self._get_providers(graph, entry.create_directory()))

    def _get_providers(self, graph: Graph, engine_directory: Path | None) -> list[Provider]:
        options: dict[str, Any] = {
            "trt_int8_enable": graph.precision == "int8",
            "trt_fp16_enable": graph.precision == "fp16",
        }
        if OnnxRunner(graph).has_dynamic_batch:  # without a profile, it builds a new engine for each larger batch
            for bound, shape in zip(("min", "opt", "max"), get_batch_profile(graph), strict=True):
                options[f"trt_profile_{bound}_shapes"] = "pixels:" + "x".join(map(str, shape))
        if engine_directory:
            options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engine_directory)}
        return [(self._provider, options), _get_cuda_provider()]
