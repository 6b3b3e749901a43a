"""Native TensorRT: builds an engine at first use, checks it, and caches it."""

from importlib import import_module
from typing import Any

from pupilmark.backends import cuda
from pupilmark.backends.base import Backend, Runner, get_batch_profile
from pupilmark.backends.cache import CacheEntry
from pupilmark.backends.engine_check import check_against_reference, load_reference
from pupilmark.backends.trt.builder import build_engine
from pupilmark.backends.trt.runner import TensorRtRunner, UnusableEngineError
from pupilmark.errors import format_exception_message
from pupilmark.log import log
from pupilmark.model import Graph


class TensorRtBackend(Backend):
    name, variant = "tensorrt", "tensorrt"
    module = "tensorrt"
    _min_version = (8, 6)
    _install_advice = "on a Jetson, create the environment with --system-site-packages; on a PC, pip install tensorrt"

    @property
    def _trt(self) -> Any:
        return import_module(self.module)

    def get_unavailable_reason(self) -> str | None:
        if not cuda.has_driver():
            return cuda.NO_DRIVER_MESSAGE
        try:
            version = self._trt.__version__
        except (ImportError, OSError) as error:
            advice = (
                "sudo apt install nvidia-l4t-dla-compiler"
                if "libnvdla_compiler" in str(error)
                else self._install_advice
            )
            return f"{self.module} does not import ({format_exception_message(error)}); {advice}"
        if tuple(int(part) for part in version.split(".")[:2]) < self._min_version:
            return f"TensorRT {version} is older than 8.6; upgrade to JetPack 6, or use --backend cpu"
        return cuda.get_unavailable_reason()

    def get_version_string(self) -> str:
        return f"{self.module} {self._trt.__version__} on {cuda.get_device_name()}"

    def _load(self, graph: Graph, threads: int) -> Runner:
        entry = CacheEntry("engine", graph.content, get_batch_profile(graph), self.get_version_string())
        if plan := entry.read():
            try:
                return TensorRtRunner(self._trt, graph, plan)
            except UnusableEngineError as error:
                log.warning(f"{error}; building it again")
        reference = load_reference(graph)
        log.info(f"building an engine for {graph.path.name} with {self.get_version_string()}; this happens once")
        plan = build_engine(self._trt, graph)
        runner = TensorRtRunner(self._trt, graph, plan)
        check_against_reference(runner, reference, graph, self.name)
        entry.write(plan)
        return runner


class TensorRtRtxBackend(TensorRtBackend):
    name = "tensorrt-rtx"
    module = "tensorrt_rtx"
    _min_version = (1, 0)
    _install_advice = "on a PC with an RTX card, pip install tensorrt-rtx"
