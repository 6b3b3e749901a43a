"""Each graph pass preserves outputs, on a small test graph or on a shipped network."""

import numpy as np
import onnx_ir as ir
import pytest

from pupilmark import PupilmarkError
from pupilmark.backends.ort.cpu import OnnxRunner, create_session
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_calib.qdq import QuantizePass
from pupilmark_calib.ranges import CalibrationRanges
from pupilmark_export.passes.convert_fp16 import ConvertFp16Pass
from pupilmark_export.passes.downgrade_opset import DowngradeOpsetPass
from pupilmark_export.passes.fold_batch_norm import FoldBatchNormPass
from pupilmark_export.passes.fold_constants import FoldConstantsPass
from pupilmark_export.passes.name_layers import NameLayersPass
from pupilmark_export.passes.symbolic_batch import SymbolicBatchPass
from pupilmark_export.targets import CPU_TARGET, JETSON_TARGET, RTX_TARGET
from pupilmark_export.verification.target_constraints import check_target_constraints
from pupilmark_graph.layers import list_hidden_layers
from pupilmark_graph.serialization import copy_model, serialize_model
from support.onnx_graphs import create_editor, run_model
from support.paths import SHIPPED_RANGES

INPUT = np.random.default_rng(0).normal(size=(1, 16, 6, 6)).astype(np.float32)


def build_model(add_nodes, seed=0):
    """Return an opset 18 model whose output is `add_nodes(editor, x, add_weights)`."""
    (editor, x), rng = create_editor(INPUT.shape, opset=18, ir_version=10), np.random.default_rng(seed)

    def add_weights(name, *shape):
        return editor.add_constant(name, rng.uniform(-0.2, 0.3, shape).astype(np.float32))

    output = editor.add_node("Identity", "y", add_nodes(editor, x, add_weights))
    output.dtype = ir.DataType.FLOAT
    editor.graph.outputs.append(output)
    return editor.model


def list_operators(model):
    return [node.op_type for node in model.graph if node.op_type != "Identity"]


def apply_and_compare(graph_pass, model, tolerance=1e-5):
    """Return a copy of `model` after `graph_pass`, and assert that its output is within the relative `tolerance`."""
    expected, changed = run_model(model, INPUT)[0], graph_pass(copy_model(model)).model
    np.testing.assert_allclose(run_model(changed, INPUT)[0], expected, atol=tolerance * np.abs(expected).max())
    return changed


def test_fold_constants_folds_large_tensors():
    def add_nodes(editor, x, add_weights):
        large = editor.add_node("Softplus", "large", add_weights("raw", 200_000))
        return editor.add_node("Mul", "scaled", x, editor.add_node("ReduceMean", "mean", large))

    assert list_operators(apply_and_compare(FoldConstantsPass(), build_model(add_nodes))) == ["Mul"]


def build_batch_norm_model(seed, has_other_consumer):
    """Return a model that applies one convolution and batch normalization twice."""

    def add_nodes(editor, x, add_weights):
        statistics = [
            *(add_weights(name, 16) for name in ("gain", "shift", "mean")),
            editor.add_constant("var", np.float32([2] * 16)),
        ]
        for use in range(2):
            conv = editor.add_node(
                "Conv", f"conv{use}", x, add_weights("kernel", 16, 16, 3, 3), add_weights("bias", 16), pads=[1] * 4
            )
            x = editor.add_node("BatchNormalization", f"norm{use}", conv, *statistics, epsilon=0.1)
        return editor.add_node("Add", "sum", x, conv) if has_other_consumer else x

    return build_model(add_nodes, seed)


@pytest.mark.parametrize("seed", range(5))
def test_fold_batch_norm_folds_shared_kernel(seed):
    assert list_operators(
        apply_and_compare(FoldBatchNormPass(), build_batch_norm_model(seed, has_other_consumer=False))
    ) == ["Conv", "Conv"]


def test_fold_batch_norm_keeps_kernel_shared():
    assert (
        len(
            apply_and_compare(
                FoldBatchNormPass(), build_batch_norm_model(0, has_other_consumer=False)
            ).graph.initializers
        )
        == 2
    )


@pytest.mark.parametrize("seed", range(5))
def test_fold_batch_norm_skips_convolution_with_other_consumer(seed):
    folded = apply_and_compare(FoldBatchNormPass(), build_batch_norm_model(seed, has_other_consumer=True))
    assert list_operators(folded) == ["Conv", "Conv", "BatchNormalization", "Add"]


def build_resize_model(antialias):
    def add_nodes(editor, x, add_weights):
        scales = editor.add_constant("scales", np.float32([1, 1, 2, 2]))
        large = editor.add_node("Resize", "large", x, None, scales, mode="linear", antialias=antialias)
        large.producer().metadata_props["stack_trace"] = "/home/someone/secret.py"
        return editor.add_node("ReduceMean", "mean", large, editor.add_constant("axes", np.int64([2])))

    return build_model(add_nodes)


def test_downgrade_opset_converts_to_opset_17():
    assert apply_and_compare(DowngradeOpsetPass(), build_resize_model(antialias=0)).opset_imports[""] == 17


def test_downgrade_opset_removes_stack_traces():
    assert b"secret" not in serialize_model(DowngradeOpsetPass()(build_resize_model(antialias=0)).model)


def test_downgrade_opset_rejects_antialiased_resize():
    with pytest.raises(ValueError, match="antialias"):
        DowngradeOpsetPass()(build_resize_model(antialias=1))


def add_two_layers(editor, x, add_weights):
    x = editor.add_node("Neg", "normalized", x)
    for name in ("a", "b"):
        kernel, bias = add_weights(f"detector.{name}.conv.weight", 16, 16, 3, 3), add_weights(f"{name}.bias", 16)
        activated = editor.add_node(
            "Relu", f"relu {name}", editor.add_node("Conv", f"conv {name}", x, kernel, bias, pads=[1] * 4)
        )
        x = editor.add_node("Add", "skip", x, activated) if name == "b" else activated
    return editor.add_node("Conv", "last", x, add_weights("detector.head.weight", 3, 16, 1, 1))


RANGES = {"a@0.in": (-4, 4), "a@0.out": (0, 9), "b@0.out": (0, 26), "sum.0": (0, 30)}


@pytest.fixture
def named_model():
    return apply_and_compare(NameLayersPass(), build_model(add_two_layers))


def test_name_layers_names_convolutions_for_their_modules(named_model):
    assert list_hidden_layers(named_model.graph) == ["a", "b"]


def test_name_layers_names_activations(named_model):
    assert set(RANGES) <= set(ir.convenience.create_value_mapping(named_model.graph))


@pytest.mark.parametrize("target", [CPU_TARGET, JETSON_TARGET, RTX_TARGET])
@pytest.mark.parametrize("float_layers", [(), ("a",), ("b",)])
def test_quantize_converts_all_but_float_layers(named_model, target, float_layers):
    quantized = apply_and_compare(QuantizePass(RANGES, target.qdq, float_layers), named_model, tolerance=0.03)
    quantized_convolutions = {
        node.name for node in quantized.graph if node.op_type == "Conv" and node.inputs[1].producer()
    }
    assert quantized_convolutions == {f"{layer}@0" for layer in "ab" if layer not in float_layers}


@pytest.mark.parametrize("float_layers", [(), ("a",), ("b",), ("a", "b")])
def test_convert_fp16_converts_all_but_head_and_float_layers(named_model, float_layers):
    fp16_model = apply_and_compare(ConvertFp16Pass(float_layers), named_model, tolerance=3e-3)
    kernel_types = {node.name: node.inputs[1].dtype for node in fp16_model.graph if node.op_type == "Conv"}
    assert {name for name, dtype in kernel_types.items() if dtype == ir.DataType.FLOAT} == {
        "head@0",
        *(f"{layer}@0" for layer in float_layers),
    }


@pytest.mark.parametrize(("float_layers", "expected_count"), [((), 2), (("a",), 2), (("b",), 2), (("a", "b"), 0)])
def test_convert_fp16_casts_only_at_precision_boundaries(named_model, float_layers, expected_count):
    assert list_operators(ConvertFp16Pass(float_layers)(named_model).model).count("Cast") == expected_count


def test_each_tensorrt_weight_pair_has_its_own_constant(float_graphs):
    model = float_graphs["landmarks"].lower_for_target(JETSON_TARGET).model
    QuantizePass(CalibrationRanges.load(SHIPPED_RANGES).networks["landmarks"].tensors, JETSON_TARGET.qdq)(model)
    inputs = [node.inputs[0] for node in model.graph if node.op_type == "QuantizeLinear"]
    assert {len(value.uses()) for value in inputs if value.is_initializer()} == {1}


@pytest.mark.parametrize("role", ["search", "eye"])
@pytest.mark.parametrize("row_count", [1, 2, 5])
def test_symbolic_batch_matches_fixed_batch(float_graphs, role, row_count):
    float_graph = float_graphs[role]
    inputs = list(generate_sample_inputs(float_graph.input_spec, row_count))
    fixed = float_graph.lower_for_target(CPU_TARGET).model
    session = create_session(serialize_model(SymbolicBatchPass()(copy_model(fixed)).model))
    expected_outputs = OnnxRunner(float_graph.to_graph(fixed)).run_batched(inputs)
    for actual, expected in zip(
        session.run(None, {"pixels": np.stack(inputs)[:, None]}), expected_outputs, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.fixture(scope="module")
def cpu_int8_model(float_graphs):
    model = float_graphs["search"].lower_for_target(CPU_TARGET).model
    QuantizePass(CalibrationRanges.load(SHIPPED_RANGES).networks["search"].tensors, CPU_TARGET.qdq)(model)
    return model


def test_target_constraints_reject_qdq_layout_of_other_target(cpu_int8_model):
    check_target_constraints(cpu_int8_model, CPU_TARGET)
    with pytest.raises(PupilmarkError, match="not int8 with zero point 0"):
        check_target_constraints(cpu_int8_model, JETSON_TARGET)


def test_target_constraints_reject_unsupported_operator():
    with pytest.raises(PupilmarkError, match="DFT node spectrum: not a supported operator"):
        check_target_constraints(
            build_model(lambda editor, x, add_weights: editor.add_node("DFT", "spectrum", x)), JETSON_TARGET
        )
