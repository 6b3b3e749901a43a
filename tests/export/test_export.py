"""`export_model` on the shipped weights: its files, its accuracy, its TensorRT builds and its failures."""

import logging
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from pupilmark import Landmarker, PupilmarkError
from pupilmark.backends.trt.builder import build_engine
from pupilmark.model import OUTPUT_NAMES, SHIPPED_MODELS_DIRECTORY, Model
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_calib.ranges import CalibrationRanges
from pupilmark_dataset.schema_files import load_schema
from pupilmark_export.float_graph import FloatGraph
from pupilmark_export.lowering.strategies import LiteralLowering
from pupilmark_export.passes.convert_fp16 import ConvertFp16Pass
from pupilmark_export.pinned_layers import resolve_pinned_layers
from pupilmark_export.pipeline import ExportOptions, export_model, load_graphs
from pupilmark_export.targets import JETSON_TARGET
from pupilmark_export.verification.fp16_runner import Fp16Runner
from pupilmark_graph.layers import list_hidden_layers
from pupilmark_train.weights import SHIPPED_EYE_WEIGHTS, SHIPPED_LANDMARK_WEIGHTS, load_weights
from support.paths import PORTRAIT, ROOT, SHIPPED_RANGES
from support.records import compute_error_percent
from support.requirements import skip_unless
from support.schemas import write_untrained_weights

MAX_DRIFT_PERCENT = {"fp32": 0.02, "fp16": 0.05, "int8": 0.5}
CPU_CASES = [("cpu", "fp32"), ("cpu", "int8")]
GPU_CASES = [(target, precision) for target in ("jetson", "rtx") for precision in MAX_DRIFT_PERCENT]
FAST_CASES = [*CPU_CASES, ("jetson", "int8")]


def parametrize_exports(cases):
    params = [
        pytest.param(case, id="-".join(case), marks=() if case in FAST_CASES else pytest.mark.slow) for case in cases
    ]
    return pytest.mark.parametrize("exported", params, indirect=True)


all_exports = parametrize_exports(CPU_CASES + GPU_CASES)


@pytest.fixture(scope="module")
def export_once(float_graphs, tmp_path_factory):
    @cache
    def export(target, precision):
        directory = tmp_path_factory.mktemp(f"{target}-{precision}")
        report = export_model(float_graphs, directory, ExportOptions(target, precision))
        variants = ["cpu"] if target == "cpu" else ["cpu", "tensorrt"]
        return SimpleNamespace(directory=directory, report=report, variants=variants)

    return export


@pytest.fixture
def exported(request, export_once):
    return export_once(*request.param)


@pytest.fixture
def assert_tensorrt_builds(caplog):
    """Return a function that builds a model's engines with NVIDIA's builder, and checks their layer precisions."""
    try:
        import tensorrt_rtx
    except ImportError:
        skip_unless(False, "needs tensorrt-rtx-cu12, which exists for x86 Linux")

    def assert_builds(model):
        for role in OUTPUT_NAMES:
            graph = model.load_graph(role, "tensorrt")
            caplog.clear()
            with caplog.at_level(logging.DEBUG, "pupilmark"):
                assert len(build_engine(tensorrt_rtx, graph, "SM86")) > 100_000
            assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
            reported_precisions = model.manifest.networks[role].variants["tensorrt"].report["precision"]
            built_types = parse_layer_types(caplog.text)
            for node in onnx.load_from_string(graph.content).graph.node:
                if "@" in node.name and node.op_type == "Conv":
                    precision = reported_precisions[node.name.partition("@")[0]]
                    if precision != "fp32":
                        assert built_types[node.name] == {"int8": "Int8", "fp16": "Half"}[precision], node.name

    return assert_builds


def parse_layer_types(builder_log):
    """Return the input data type of each convolution in a TensorRT builder log, by ONNX node name."""
    data_types = {}
    for line in re.findall(r"^Name: .*LayerType: (?:correlation|runtime_fusion).*$", builder_log, re.MULTILINE):
        data_type = re.search(r"Inputs: \[.*?Datatype: (\w+)", line)[1]
        data_types |= dict.fromkeys(re.findall(r"ONNX Layer: ([\w.]+@\d)\]", line), data_type)
    return data_types


def list_graph_paths(exported):
    return [exported.directory / name for name in exported.report.graphs]


@all_exports
def test_export_writes_manifest_graphs_and_references(exported):
    assert {path.name for path in exported.directory.iterdir()} == {
        "model.json",
        *(f"{role}.{variant}.onnx" for role in OUTPUT_NAMES for variant in exported.variants),
        *(f"{role}.reference.npz" for role in OUTPUT_NAMES if "tensorrt" in exported.variants),
    }


@all_exports
def test_drift_is_within_bound_for_precision(exported):
    drift = exported.report.graphs[f"landmarks.{exported.variants[-1]}.onnx"].drift
    assert drift.mean_percent < MAX_DRIFT_PERCENT[exported.report.precision]


@all_exports
def test_graphs_use_only_standard_opset_17(exported):
    for path in list_graph_paths(exported):
        assert [(opset.domain, opset.version) for opset in onnx.load(path).opset_import] == [("", 17)]


@all_exports
def test_graphs_have_doc_string(exported):
    for path in list_graph_paths(exported):
        assert onnx.load(path).doc_string


@all_exports
def test_graphs_load_in_plain_onnxruntime_with_uint8_input(exported):
    for path in list_graph_paths(exported):
        inputs = onnxruntime.InferenceSession(path).get_inputs()
        assert [(value.name, value.type) for value in inputs] == [("pixels", "tensor(uint8)")]


@all_exports
def test_graphs_contain_no_local_paths(exported):
    for path in list_graph_paths(exported):
        assert str(ROOT).encode() not in path.read_bytes()


@all_exports
def test_exported_model_matches_shipped_model(exported, portrait, face):
    detected = Landmarker(exported.directory, "cpu").detect(portrait)[0]
    assert compute_error_percent(detected.points, face.points) < 1


@parametrize_exports(GPU_CASES)
def test_tensorrt_builds_exported_model_at_reported_precisions(assert_tensorrt_builds, exported):
    assert_tensorrt_builds(Model.open(exported.directory))


@pytest.mark.slow
def test_tensorrt_builds_shipped_model(assert_tensorrt_builds):
    assert_tensorrt_builds(Model.open())


@pytest.mark.parametrize("role", OUTPUT_NAMES)
def test_shipped_model_was_exported_from_shipped_weights(float_graphs, role):
    assert Model.open().manifest.networks[role].origin["weights_sha256"] == float_graphs[role].weights.sha256


def test_shipped_files_are_under_size_limit():
    directories = (SHIPPED_MODELS_DIRECTORY, SHIPPED_LANDMARK_WEIGHTS.parent, SHIPPED_RANGES.parent)
    assert sum(path.stat().st_size for directory in directories for path in directory.rglob("*")) < 19e6


@pytest.fixture(scope="module")
def batched_export(float_graphs, tmp_path_factory):
    """An export with a batch size of 3 and the literal lowering."""
    directory = tmp_path_factory.mktemp("batched")
    graphs = float_graphs | {"landmarks": FloatGraph(float_graphs["landmarks"].weights, batch_size=3)}
    report = export_model(graphs, directory, ExportOptions("jetson", lowerings=(LiteralLowering(),)))
    return SimpleNamespace(directory=directory, report=report)


def test_batch_size_applies_only_to_landmark_network():
    batch_sizes = {role: graph.batch_size for role, graph in load_graphs(batch_size=3).items()}
    assert batch_sizes == {"landmarks": 3, "search": 4, "eye": 2}


@pytest.mark.slow
def test_report_names_requested_lowering(batched_export):
    assert batched_export.report.graphs["landmarks.cpu.onnx"].spatial_model == "literal"


@pytest.mark.slow
def test_tensorrt_builds_batched_literal_model(assert_tensorrt_builds, batched_export):
    assert_tensorrt_builds(Model.open(batched_export.directory))


@pytest.mark.slow
def test_batched_model_tracks_two_faces_like_shipped_model(batched_export, clip_frames):
    frames = [np.hstack([clip_frames[index], clip_frames[index + 20]]) for index in range(3)]
    actual_faces, expected_faces = (
        sorted([landmarker.track(frame, 0) for frame in frames][-1], key=lambda face: face.points[0, 0])
        for landmarker in (Landmarker(batched_export.directory, max_faces=2), Landmarker(max_faces=2))
    )
    assert len(actual_faces) == 2
    for actual, expected in zip(actual_faces, expected_faces, strict=True):
        assert compute_error_percent(actual.points, expected.points) < 1


@pytest.fixture(scope="module")
def clipped_ranges(float_graphs, tmp_path_factory):
    """A ranges file that clips the output of the last hidden layer to 1% of its range, and that layer's name."""
    layer = list_hidden_layers(float_graphs["landmarks"].literal_model.graph)[-1]
    ranges, path = CalibrationRanges.load(SHIPPED_RANGES), tmp_path_factory.mktemp("ranges") / "clipped.json"
    tensors = ranges.networks["landmarks"].tensors
    tensors[f"{layer}@0.out"] = (0, tensors[f"{layer}@0.out"][1] / 100)
    ranges.save(path)
    return SimpleNamespace(path=str(path), layer=layer)


@pytest.fixture(scope="module")
def failed_export(float_graphs, clipped_ranges, tmp_path_factory):
    parent_directory = tmp_path_factory.mktemp("failed")
    with pytest.raises(PupilmarkError) as error:
        export_model(float_graphs, parent_directory / "model", ExportOptions(calib=clipped_ranges.path))
    return SimpleNamespace(parent_directory=parent_directory, message=str(error.value))


@pytest.fixture(scope="module")
def mixed_export(float_graphs, clipped_ranges, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    report = export_model(float_graphs, directory, ExportOptions("jetson", calib=clipped_ranges.path, mixed=True))
    return SimpleNamespace(directory=directory, report=report)


def test_export_over_max_drift_writes_no_files(failed_export):
    assert not list(failed_export.parent_directory.iterdir())


def test_export_over_max_drift_reports_most_sensitive_layer(failed_export, clipped_ranges):
    assert re.search(
        rf"drifts by .* largest contributors are {re.escape(clipped_ranges.layer)} ", failed_export.message
    )


@pytest.mark.slow
def test_mixed_precision_keeps_only_clipped_layer_in_fp32(mixed_export, clipped_ranges):
    precisions = mixed_export.report.graphs["landmarks.cpu.onnx"].precision
    fp32_layers = {layer for layer, precision in precisions.items() if precision == "fp32"}
    assert fp32_layers == {clipped_ranges.layer, "normalisation", "head", "SpatialModel", "decoding"}


@pytest.mark.slow
def test_tensorrt_builds_mixed_precision_model(assert_tensorrt_builds, mixed_export):
    assert_tensorrt_builds(Model.open(mixed_export.directory))


@pytest.mark.slow
def test_max_drift_that_fp32_exceeds_reports_lowering(float_graphs, tmp_path):
    with pytest.raises(PupilmarkError, match=r"contributors are \w+\.\d.* the SpatialModel as .* another --lowering"):
        export_model(float_graphs, tmp_path, ExportOptions(max_drift=1e-5))


@pytest.fixture(scope="module")
def overflowing_graph():
    """The shipped landmark network, rescaled to compute the same function with stem outputs that overflow FP16."""
    weights = load_weights(SHIPPED_LANDMARK_WEIGHTS, "landmarks")
    stem, next_block = weights.network.detector.shared[:2]
    _, max_activation = CalibrationRanges.load(SHIPPED_RANGES).networks["landmarks"].tensors["shared.0@0.out"]
    gain = 4 * float(np.finfo(np.float16).max) / max_activation
    with torch.no_grad():
        stem.norm.weight *= gain
        stem.norm.bias *= gain
        next_block.conv.weight /= gain
    return FloatGraph(weights)


@pytest.mark.slow
def test_fp16_runner_exposes_overflow(overflowing_graph):
    model = ConvertFp16Pass()(overflowing_graph.lower_for_target(JETSON_TARGET).model).model
    runner = Fp16Runner(overflowing_graph.to_graph(model, "tensorrt", "fp16"))
    landmarks = runner.run_batched(list(generate_sample_inputs(overflowing_graph.input_spec, 4)))[0]
    assert not np.isfinite(landmarks).all()


@pytest.mark.slow
def test_fp16_overflow_fails_export_and_reports_layer(float_graphs, overflowing_graph, tmp_path):
    with pytest.raises(PupilmarkError, match=r"NaN or infinite.*; the largest contributors are shared\.0 "):
        export_model(float_graphs | {"landmarks": overflowing_graph}, tmp_path, ExportOptions("jetson", "fp16"))


def test_ranges_of_other_weights_are_rejected(float_graphs, tmp_path):
    ranges = CalibrationRanges.load(SHIPPED_RANGES)
    ranges.networks["landmarks"].weights_sha256 = "0"
    ranges.save(tmp_path / "other.json")
    with pytest.raises(PupilmarkError, match="measured on other weights"):
        export_model(float_graphs, tmp_path / "model", ExportOptions(calib=str(tmp_path / "other.json")))


def test_int8_export_of_uncalibrated_weights_is_rejected(float_graphs, tmp_path):
    uncalibrated = FloatGraph(replace(float_graphs["landmarks"].weights, sha256="0"))
    with pytest.raises(PupilmarkError, match="INT8 needs calibration; pass --calib"):
        export_model(float_graphs | {"landmarks": uncalibrated}, tmp_path, ExportOptions())


@pytest.mark.parametrize(
    ("weights", "with_eye", "message"),
    [
        ([SHIPPED_EYE_WEIGHTS] * 2, True, "a second eye network"),
        ([SHIPPED_EYE_WEIGHTS], False, "eye weights cannot be exported with --no-eye"),
        ([Path("lowres"), SHIPPED_EYE_WEIGHTS], True, "cannot be exported with landmark weights of task 'lowres'"),
    ],
)
def test_load_graphs_rejects_unusable_weights(weights, with_eye, message):
    with pytest.raises(PupilmarkError, match=message):
        load_graphs(weights, with_eye=with_eye)


def test_pinned_layers_are_assigned_to_their_networks(float_graphs):
    pinned_layers = resolve_pinned_layers(["shared.0", "eye:shared.1", "landmarks:up.0.0"], float_graphs)
    assert pinned_layers == {"landmarks": {"shared.0", "up.0.0"}, "search": set(), "eye": {"shared.1"}}


@pytest.mark.parametrize(
    ("name", "message"),
    [("shared.9", "expected one of shared.0, shared.1, "), ("face:shared.0", "expected landmarks or search or eye")],
)
def test_unknown_pinned_layer_is_rejected(float_graphs, tmp_path, name, message):
    with pytest.raises(PupilmarkError, match=message):
        export_model(float_graphs, tmp_path, ExportOptions(keep_float=(name,)))


@pytest.fixture(scope="module")
def dense_weights(tmp_path_factory):
    """Untrained weights of the 68-point schema, which has no pupils and a larger face crop."""
    return write_untrained_weights(tmp_path_factory.mktemp("dense") / "weights.safetensors", load_schema("ibug68"))


@pytest.mark.slow
def test_eye_weights_are_rejected_for_a_schema_without_pupils(dense_weights):
    with pytest.raises(PupilmarkError, match="an eye network needs the landmarks right_pupil, left_pupil"):
        load_graphs([dense_weights.path, SHIPPED_EYE_WEIGHTS])


@pytest.mark.slow
def test_int8_export_follows_the_schema_of_the_weights(dense_weights, float_graphs, tmp_path):
    graphs = load_graphs([dense_weights.path]) | {"search": float_graphs["search"]}
    report = export_model(graphs, tmp_path, ExportOptions(calib=str(PORTRAIT), max_drift=50))
    model = Model.open(tmp_path)
    assert model.schema is dense_weights.network.schema
    assert not model.has_network("eye")
    assert report.graphs["landmarks.cpu.onnx"].spatial_model.endswith("-product")


@pytest.fixture(scope="module")
def overwritten_directory(float_graphs, tmp_path_factory):
    """A copy of the shipped model, which has TensorRT graphs, after a CPU export into it."""
    directory = shutil.copytree(SHIPPED_MODELS_DIRECTORY / "default", tmp_path_factory.mktemp("overwrite") / "model")
    export_model(float_graphs, directory, ExportOptions(precision="fp32"))
    return directory


def test_export_removes_stale_graphs_of_previous_model(overwritten_directory):
    assert not list(overwritten_directory.glob("*.tensorrt.onnx"))


def test_export_leaves_no_temporary_directory(overwritten_directory):
    assert list(overwritten_directory.parent.iterdir()) == [overwritten_directory]
