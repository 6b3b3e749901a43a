"""The constraints, Q/DQ layout and cost model of each target. To add a target, add an entry to `TARGETS`."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from pupilmark.model import GraphVariant, Precision
from pupilmark_calib.qdq import QdqLayout
from pupilmark_export.lowering.strategies import WorkEstimate
from pupilmark_export.passes.convolve_messages import ConvolveMessagesPass
from pupilmark_export.passes.gather_upsampling import GatherUpsamplingPass
from pupilmark_export.passes.integer_pyramid import IntegerPyramidPass
from pupilmark_export.passes.normalize_product import NormalizeProductPass
from pupilmark_export.passes.pad_channels import PadChannelsPass
from pupilmark_export.passes.pool_before_head import PoolBeforeHeadPass
from pupilmark_export.passes.space_to_depth_stem import SpaceToDepthStemPass


@dataclass(frozen=True)
class CostModel:
    """Approximate costs in nanoseconds, accurate enough only to rank lowerings."""

    per_mac: float
    per_element: float
    per_operator: float

    def __call__(self, work: WorkEstimate) -> float:
        return work.macs * self.per_mac + work.elements * self.per_element + work.operators * self.per_operator


@dataclass(frozen=True)
class TargetSpec:
    variant: GraphVariant
    description: str
    operators: frozenset[str]
    max_top_k: int | None
    precisions: tuple[Precision, ...]
    qdq: QdqLayout
    cost: CostModel
    kernel_passes: tuple[ir.passes.InPlacePass, ...]
    """Output-preserving rewrites for this target's kernels. They run in order, after the precision pass."""
    batches_all_networks: bool
    """Whether a network with a batch size of 1 gets a symbolic batch too. The others always do."""


# Standard operators that ONNX Runtime and TensorRT 8.6 both have at opset 17, and that exported graphs use.
_SUPPORTED_OPERATORS = frozenset(
    """Abs Add Cast Clip Concat Conv DequantizeLinear Exp Expand Gather GatherElements Gemm GreaterOrEqual Log MatMul
    Max MaxPool Min Mul Pad QuantizeLinear Reciprocal ReduceMean ReduceSum Relu Reshape Resize Sigmoid Slice Softmax
    Split Sub Tanh TopK Transpose Unsqueeze""".split()  # noqa: SIM905 (a list would take a line for each)
)

CPU_TARGET = TargetSpec(
    variant="cpu",
    description="ONNX Runtime on x86 and Arm",
    operators=_SUPPORTED_OPERATORS,
    max_top_k=None,
    precisions=("fp32", "int8"),
    # x86 without VNNI adds pairs of uint8 x int8 products in 16 bits. Weights within ±64 cannot saturate that.
    qdq=QdqLayout(signed_activations=False, max_weight=64, integer_weights=True, integer_bias=True, min_channels=1),
    cost=CostModel(per_mac=0.02, per_element=0.3, per_operator=1000),
    kernel_passes=(
        SpaceToDepthStemPass(),
        IntegerPyramidPass(),
        PadChannelsPass(),
        GatherUpsamplingPass(),
        PoolBeforeHeadPass(),
        NormalizeProductPass(),
        ConvolveMessagesPass(),
    ),
    batches_all_networks=False,
)
JETSON_TARGET = TargetSpec(
    variant="tensorrt",
    description="TensorRT 8.6 to 11",
    operators=_SUPPORTED_OPERATORS,
    max_top_k=3840,
    precisions=("fp32", "fp16", "int8"),
    # Float weights behind Q/DQ are the layout that TensorRT 8 is known to accept. NVIDIA's quantizer also skips
    # convolutions with few input channels.
    qdq=QdqLayout(signed_activations=True, max_weight=127, integer_weights=False, integer_bias=False, min_channels=16),
    cost=CostModel(per_mac=0.004, per_element=0.1, per_operator=8000),
    kernel_passes=(),
    batches_all_networks=True,
)
RTX_TARGET = replace(
    JETSON_TARGET,
    description="TensorRT-RTX, and TensorRT 10 or later",
    qdq=replace(JETSON_TARGET.qdq, integer_weights=True),
    cost=CostModel(per_mac=0.0003, per_element=0.02, per_operator=3000),
)

TARGETS: dict[str, tuple[TargetSpec, ...]] = {
    "cpu": (CPU_TARGET,),
    "jetson": (CPU_TARGET, JETSON_TARGET),
    "rtx": (CPU_TARGET, RTX_TARGET),
}
"""A GPU target includes the CPU variant, since the device has no exporter and its CPU may be faster than its GPU."""
