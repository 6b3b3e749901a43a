"""The passes for ONNX Runtime's CPU kernels preserve outputs, and leave only integer kernels between convolutions."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_calib.observer import RangeObserver
from pupilmark_calib.qdq import QuantizePass
from pupilmark_export.float_graph import FloatGraph
from pupilmark_export.lowering.product import LowRankProductLowering
from pupilmark_export.lowering.selection import build_standalone_graph
from pupilmark_export.lowering.strategies import LowRankLowering
from pupilmark_export.passes.convolve_messages import ConvolveMessagesPass
from pupilmark_export.passes.gather_upsampling import GatherUpsamplingPass
from pupilmark_export.passes.integer_pyramid import IntegerPyramidPass
from pupilmark_export.passes.normalize_product import NormalizeProductPass
from pupilmark_export.passes.pad_channels import PadChannelsPass
from pupilmark_export.passes.pool_before_head import PoolBeforeHeadPass
from pupilmark_export.passes.space_to_depth_stem import SpaceToDepthStemPass
from pupilmark_export.targets import CPU_TARGET
from pupilmark_export.variant_compiler import VariantCompiler
from pupilmark_export.verification.verifier import Verifier
from pupilmark_graph.layers import list_hidden_layers
from pupilmark_graph.queries import get_input, infer_shapes
from pupilmark_graph.serialization import copy_model
from pupilmark_train.models.detector import PyramidStep
from pupilmark_train.models.heatmap_networks import LandmarkNetwork
from pupilmark_train.recipe import BlockSpec, DetectorSpec, LevelSpec
from pupilmark_train.weights import SHIPPED_LANDMARK_WEIGHTS, load_weights
from support.onnx_graphs import create_editor, create_random_messages, run_model

IMAGE_RANGE, IMAGE_STEP = (-4, 6.2), 0.04
NETWORK_NAMES = ["landmarks", "search", "eye", pytest.param("odd_grid", marks=pytest.mark.slow)]


def add_convolution(editor, name, value, kernel_shape, **attributes):
    rng = np.random.default_rng(0)
    kernel = editor.add_constant(f"{name}.kernel", rng.normal(0, 0.1, kernel_shape).astype(np.float32))
    bias = editor.add_constant(f"{name}.offset", rng.normal(0, 0.1, kernel_shape[0]).astype(np.float32))
    return editor.add_node("Relu", f"{name}.out", editor.add_node("Conv", name, value, kernel, bias, **attributes))


def quantize_model(editor, *outputs):
    """Return the editor's model in INT8, with `outputs` as its outputs and `IMAGE_RANGE` for every tensor."""
    for output in outputs:
        editor.graph.outputs.append(editor.add_node("Identity", f"{output.name}.copy", output))
        editor.graph.outputs[-1].dtype = ir.DataType.FLOAT
    ranges = dict.fromkeys(ir.convenience.create_value_mapping(editor.graph), IMAGE_RANGE)
    return QuantizePass(ranges, CPU_TARGET.qdq)(editor.model).model


def create_noise(model):
    return np.random.default_rng(1).uniform(-3, 3, model.graph.inputs[0].shape.numpy()).astype(np.float32)


def assert_pass_preserves_outputs(graph_pass, model, inputs, tolerance=0.0):
    result = graph_pass(copy_model(model))
    assert result.modified
    for actual, expected in zip(run_model(result.model, inputs), run_model(model, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("kernel", "padding"), [(8, 2), (7, 3), (5, 0), (4, 0)])
@pytest.mark.parametrize("image_shape", [(24, 24), (18, 27)])
def test_space_to_depth_stem_is_bit_exact(kernel, padding, image_shape):
    editor, image = create_editor((2, 1, *image_shape))
    stem = add_convolution(editor, "stem", image, (16, 1, kernel, kernel), strides=[4, 4], pads=[padding] * 4)
    model = quantize_model(editor, stem)
    assert_pass_preserves_outputs(SpaceToDepthStemPass(), model, create_noise(model))


@pytest.mark.parametrize(("channels", "stride"), [(1, 1), (1, 2), (3, 4)])
def test_space_to_depth_skips_other_convolutions(channels, stride):
    editor, image = create_editor((1, channels, 8, 8))
    model = quantize_model(editor, add_convolution(editor, "stem", image, (16, channels, 3, 3), strides=[stride] * 2))
    assert not SpaceToDepthStemPass()(model).modified


@pytest.mark.parametrize("channels", [2, 3, 5])
def test_channel_padding_is_bit_exact(channels):
    editor, image = create_editor((2, channels, 9, 7))
    model = quantize_model(editor, add_convolution(editor, "stem", image, (16, channels, 3, 3), pads=[1] * 4))
    assert_pass_preserves_outputs(PadChannelsPass(), model, create_noise(model))


def build_upsampling_model(fine_shape, mode="nearest"):
    editor, image = create_editor((2, 4, *fine_shape))
    fine = add_convolution(editor, "fine", image, (16, 4, 3, 3), pads=[1] * 4)
    coarse = add_convolution(editor, "coarse", fine, (16, 16, 3, 3), pads=[1] * 4, strides=[2, 2])
    attributes = {"mode": mode, "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    doubled = editor.add_node(
        "Resize", "up", coarse, None, editor.add_constant("scales", np.float32([1, 1, 2, 2])), **attributes
    )
    for axis, size in enumerate(fine_shape, 2):
        if size % 2:
            bounds = (editor.add_constant(f"index{index}", np.int64([index])) for index in (0, size, axis))
            doubled = editor.add_node("Slice", f"crop{axis}", doubled, *bounds)
    return quantize_model(editor, editor.add_node("Add", "sum", fine, doubled))


@pytest.mark.parametrize("fine_shape", [(6, 6), (4, 10), (5, 8), (3, 7)])
def test_gather_upsampling_is_bit_exact(fine_shape):
    model = build_upsampling_model(fine_shape)
    assert_pass_preserves_outputs(GatherUpsamplingPass(), model, create_noise(model))


def test_gather_upsampling_skips_linear_interpolation():
    assert not GatherUpsamplingPass()(build_upsampling_model((6, 6), "linear")).modified


def build_pyramid_model(image_shape, perturbation=0.0):
    """Return three scales with SpaceToDepth stems. The outputs are the blocks that the stems read."""
    editor, image = create_editor((2, 1, *image_shape))
    scales = [image]
    for index in range(2):
        step = PyramidStep(image_shape[0] >> index, image_shape[1] >> index)
        step.rows[1, 1] += perturbation
        narrow = editor.add_node(
            "MatMul", f"narrow{index}", scales[-1], editor.add_constant(f"x{index}", step.columns.numpy().T)
        )
        scales.append(
            editor.add_node("MatMul", f"scale{index}", editor.add_constant(f"y{index}", step.rows.numpy()), narrow)
        )
    stems = [
        add_convolution(editor, f"stem{index}", scale, (16, 1, 8, 8), strides=[4, 4], pads=[2] * 4)
        for index, scale in enumerate(scales)
    ]
    model = SpaceToDepthStemPass()(quantize_model(editor, *stems)).model
    model.graph.outputs.clear()
    model.graph.outputs.extend(get_input(node) for node in infer_shapes(model).graph if node.op_type == "Conv")
    return model


@pytest.mark.parametrize("image_shape", [(96, 96), (128, 128), (48, 80), (40, 36)])
def test_integer_pyramid_is_within_one_quantization_step(image_shape):
    model = build_pyramid_model(image_shape)
    # The offset makes an error at the edges, where the blur is renormalized, several steps large.
    assert_pass_preserves_outputs(IntegerPyramidPass(), model, create_noise(model) + 3, tolerance=1.01 * IMAGE_STEP)


def test_integer_pyramid_skips_a_matrix_that_is_not_a_blur():
    assert not IntegerPyramidPass()(build_pyramid_model((48, 48), perturbation=0.1)).modified


@pytest.mark.parametrize(
    "graph_pass",
    [PoolBeforeHeadPass(), NormalizeProductPass(), ConvolveMessagesPass()],
    ids=["pool", "normalize", "convolve"],
)
def test_decoding_pass_preserves_landmarks(float_graphs, graph_pass):
    float_graph = float_graphs["landmarks"]
    model = float_graph.lower_for_target(CPU_TARGET, [LowRankProductLowering(2)]).model
    for network_input in generate_sample_inputs(float_graph.input_spec, 3):
        assert_pass_preserves_outputs(graph_pass, model, network_input[None, None], tolerance=1e-3)


def build_message_model(lowering, messages):
    return ir.from_proto(onnx.load_from_string(build_standalone_graph(lowering, messages)))


@pytest.mark.parametrize("rank", [1, 2, 3, 99])
def test_convolved_messages_match_matrix_products(rank):
    rng = np.random.default_rng(rank)
    messages = create_random_messages(rng)
    # Sparse priors have truncations that are negative, which the Clip must remove.
    model = build_message_model(LowRankProductLowering(rank), replace(messages, priors=messages.priors**20))
    unary = rng.random((1, 17, *messages.grid), np.float32) ** 20
    assert_pass_preserves_outputs(ConvolveMessagesPass(), model, unary, tolerance=1e-4)


def test_convolve_messages_skips_a_bias_for_each_edge():
    model = build_message_model(LowRankLowering(2), create_random_messages(np.random.default_rng(0)))
    assert not ConvolveMessagesPass()(model).modified


def test_normalize_product_skips_summed_logs(float_graphs):
    assert not NormalizeProductPass()(copy_model(float_graphs["landmarks"].literal_model)).modified


@pytest.fixture(scope="module")
def odd_grid_graph():
    """An untrained landmark network whose pyramid has grids of 10, 5 and 3 cells."""
    torch.manual_seed(0)
    spec = DetectorSpec(
        80, 3, (BlockSpec(16, 4), BlockSpec(16, 2)), (LevelSpec(16, 1, 1), LevelSpec(32, 1, 0), LevelSpec(32, 1, 0))
    )
    weights = load_weights(SHIPPED_LANDMARK_WEIGHTS)
    return FloatGraph(replace(weights, network=LandmarkNetwork(spec, weights.header.recipe.spatial).eval()))


def compile_int8(float_graph, missing_range=None, pinned_layers=frozenset()):
    inputs = list(generate_sample_inputs(float_graph.input_spec, 4))
    observer = RangeObserver(float_graph.literal_model, "minmax")
    for network_input in inputs:
        observer.add(network_input)
    ranges = {name: bounds for name, bounds in observer.compute_ranges().items() if name != missing_range}
    return VariantCompiler(
        float_graph, CPU_TARGET, "int8", ranges, Verifier(float_graph.weights.network, inputs)
    ).compile(max_drift=5, pinned_layers=pinned_layers)


def list_kernels_between_convolutions(graph, temporary_directory):
    """Return the operators of ONNX Runtime's optimized graph on paths from one INT8 convolution to another."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(temporary_directory / "optimized.onnx"), 3
    onnxruntime.InferenceSession(graph.content, options, ["CPUExecutionProvider"])
    nodes = list(ir.load(options.optimized_model_filepath).graph)
    downstream = {node for node in nodes if node.op_type == "QLinearConv"}
    upstream = set(downstream)
    for node in nodes:
        downstream.update(node.successors() if node in downstream else ())
    for node in reversed(nodes):
        upstream.update(node.predecessors() if node in upstream else ())
    return [node.op_type for node in downstream & upstream]


@pytest.fixture(scope="module")
def compile_once(float_graphs, odd_grid_graph):
    return cache(lambda name: compile_int8(float_graphs.get(name, odd_grid_graph)))


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_no_float_operator_or_transpose_runs_between_convolutions(compile_once, name, tmp_path):
    graph, _ = compile_once(name)
    kernels = list_kernels_between_convolutions(graph, tmp_path)
    assert set(kernels) <= {"QLinearConv", "QLinearAdd", "QLinearMul", "Gather", "Reshape"}


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_every_hidden_convolution_runs_in_int8(compile_once, name, tmp_path):
    graph, _ = compile_once(name)
    convolution_count = sum(
        node.op_type == "Conv" and not node.name.startswith(("head@", "SpatialModel@"))
        for node in onnx.load_from_string(graph.content).graph.node
    )
    assert list_kernels_between_convolutions(graph, tmp_path).count("QLinearConv") == convolution_count


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_every_node_is_named_after_a_reported_layer(compile_once, name):
    graph, report = compile_once(name)
    names = [node.name for node in onnx.load_from_string(graph.content).graph.node]
    layers = {re.sub(r"@.*|\.d?q$", "", name) for name in names}
    assert layers == set(report.layer_macs)


def test_report_counts_macs_of_a_layer_on_every_pyramid_scale(compile_once):
    _, report = compile_once("landmarks")
    assert report.layer_macs["shared.1"] == (24**2 + 12**2 + 6**2) * 32 * 32 * 3 * 3


def test_report_has_sensitivity_of_each_hidden_layer(compile_once, float_graphs):
    _, report = compile_once("landmarks")
    assert set(report.int8_sensitivity) == set(list_hidden_layers(float_graphs["landmarks"].literal_model.graph))
    assert all(0 < drift < report.drift.mean_percent for drift in report.int8_sensitivity.values())


def test_onnxruntime_runs_a_pinned_layer_in_float(float_graphs, tmp_path):
    graph, _ = compile_int8(float_graphs["eye"], pinned_layers=frozenset({"down.1.1"}))
    assert len({"Conv", "FusedConv"} & set(list_kernels_between_convolutions(graph, tmp_path))) == 1


def test_report_lists_integer_pyramid(compile_once):
    _, report = compile_once("landmarks")
    assert report.precision["pyramid"] == "int8"


@pytest.mark.slow
def test_sum_without_range_is_reported_as_fp32(odd_grid_graph):
    _, report = compile_int8(odd_grid_graph, missing_range="sum.0")
    assert report.precision["sum.0"] == "fp32"
