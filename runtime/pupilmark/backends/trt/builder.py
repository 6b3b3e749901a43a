"""Builds a serialized engine from an ONNX graph, with TensorRT 8.6 to 11 or TensorRT-RTX."""

from functools import cache
from typing import Any

from pupilmark.backends.base import get_batch_profile
from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.model import Graph

_WORKSPACE_BYTES = 256 << 20


@cache
def get_logger(trt: Any) -> Any:
    """Return the single logger for the module `trt`. TensorRT keeps its first logger for the life of the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "no reason given"

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = " ".join(message.split())
            is_warning = severity == trt.ILogger.Severity.WARNING
            (log.warning if is_warning else log.debug)("TensorRT: %s", message)

    return Logger()


def build_engine(trt: Any, graph: Graph, compute_capability: str | None = None) -> bytes:
    """Build `graph` with the TensorRT module `trt`, and return the serialized engine.

    The target is this machine's GPU or, with TensorRT-RTX, a `compute_capability` such as "SM86", which needs no GPU.
    Raises PupilmarkError if TensorRT cannot parse or build the graph.
    """
    logger = get_logger(trt)
    builder = trt.Builder(logger)
    major_version = 11 if trt.__name__ == "tensorrt_rtx" else int(trt.__version__.split(".")[0])
    if major_version >= 11:
        flags = 0  # always strongly typed: the graph alone decides each layer's precision
    elif major_version == 10:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    else:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph.content):
        reason = " ".join(str(parser.get_error(0)).split())
        raise PupilmarkError(f"{graph.path}: TensorRT {trt.__version__} cannot parse it ({reason}); export it again")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    if major_version < 10:
        _set_precision_flags(trt, network, config, graph)
    if network.get_input(0).shape[0] < 0:
        profile = builder.create_optimization_profile()
        profile.set_shape("pixels", *get_batch_profile(graph))
        config.add_optimization_profile(profile)
        if major_version < 10:  # later versions always let several execution contexts use one profile
            config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    if compute_capability:
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, compute_capability), 0)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise PupilmarkError(f"{graph.path}: TensorRT cannot build it ({logger.last_error}); see `pupilmark doctor`")
    return bytes(plan)


def _set_precision_flags(trt: Any, network: Any, config: Any, graph: Graph) -> None:
    """Set precisions for TensorRT 8, which has no strong typing.

    The FP16 flag alone would let the SpatialModel overflow, so the graph's FP32 layers are constrained to FP32.
    """
    if graph.precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    if graph.precision == "fp16":
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        for layer in map(network.get_layer, range(network.num_layers)):
            tensors = [*map(layer.get_input, range(layer.num_inputs)), *map(layer.get_output, range(layer.num_outputs))]
            if layer.num_inputs and all(tensor is None or tensor.dtype == trt.float32 for tensor in tensors):
                layer.precision = trt.float32
                for index in range(layer.num_outputs):
                    layer.set_output_type(index, trt.float32)
