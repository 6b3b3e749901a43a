"""`pupilmark bench --layers`: the profilers, and the attribution of kernels to layers."""

import json
import logging
import re
from types import SimpleNamespace

import msgspec
import pytest

from pupilmark.backends.trt.builder import build_engine
from pupilmark.model import Model
from pupilmark_bench.performance.configurations import BenchmarkSetup
from pupilmark_bench.performance.kernel_profilers import KernelTime, parse_onnx_node_names, profile_tensorrt_kernels
from pupilmark_bench.performance.layers import LayerFacts, profile_layers, sum_kernel_times
from pupilmark_export.pipeline import ExportOptions, export_model
from pupilmark_graph.layers import list_hidden_layers
from support.cli import invoke_pupilmark
from support.paths import ROOT

FACTS = LayerFacts(
    precision={"up.0": "int8", "sum.1": "int8", "up.0.1": "int8", "head": "fp32"},
    layer_macs={"up.0": 10, "sum.1": 0, "up.0.1": 20, "head": 5},
    int8_sensitivity={"up.0": 0.1, "up.0.1": 0.2},
)


@pytest.mark.parametrize(
    ("node_names", "expected_layer"),
    [
        (["up.0.1@0_token_72"], "up.0.1"),
        (["fused up.0@2"], "up.0"),
        (["head@0.out_nchwc"], "head"),
        (["sum.1.q"], "sum.1"),
        (["up.0@0.out.dq", "up.0.1@0", "up.0.1@relu", "sum.1.q"], "up.0.1"),
        (["head@0", "up.0.1@0"], "up.0.1 + head"),
        (["ReorderInput"], "other"),
    ],
)
def test_kernel_is_attributed_by_its_node_names(node_names, expected_layer):
    (entry,) = sum_kernel_times([KernelTime(node_names, 1)], FACTS)
    assert entry.layer == expected_layer


def test_kernels_are_summed_by_layer_in_graph_order():
    kernels = [KernelTime([name], ms) for name, ms in [("Reorder", 1), ("head@0", 2), ("up.0@0", 4), ("up.0@1", 3)]]
    rows = [(row.layer, row.share_percent, row.kernel_count, row.macs) for row in sum_kernel_times(kernels, FACTS, 2)]
    assert rows == [("up.0", 70, 2, 20), ("head", 20, 1, 10), ("other", 10, 1, None)]


def test_layer_in_a_fused_and_a_separate_kernel_is_counted_once():
    kernels = [KernelTime(["up.0@relu", "head@0"], 1), KernelTime(["up.0@0"], 1)]
    rows = [(row.layer, row.macs, row.int8_drift_percent) for row in sum_kernel_times(kernels, FACTS)]
    assert rows == [("up.0", 10, 0.1), ("up.0 + head", 5, None)]


@pytest.mark.slow
def test_kernels_of_a_real_tensorrt_build_cover_every_int8_convolution(fake_gpu_module, caplog):
    model = Model.open()
    with caplog.at_level(logging.DEBUG, "pupilmark"):
        build_engine(fake_gpu_module.tensorrt_rtx, model.load_graph("landmarks", "tensorrt"), "SM86")
    # The builder logs the metadata that the inspector, which needs a GPU, returns.
    lines = re.findall(r"^Name: .*$", caplog.text, re.MULTILINE)
    facts = msgspec.convert(model.manifest.networks["landmarks"].variants["tensorrt"].report, LayerFacts)
    rows = sum_kernel_times([KernelTime(parse_onnx_node_names(line), 1) for line in lines], facts)
    expected = {layer for layer, precision in facts.precision.items() if precision == "int8" and "sum" not in layer}
    assert expected and expected <= {row.layer for row in rows}


def test_tensorrt_kernel_names_come_from_the_inspector_metadata(fake_gpu_module):
    def run_profiler(profiler, pixels, run_count):
        for run_index in range(run_count):
            profiler.report_layer_time("__myl_Add", 50 if run_index == run_count - 1 else 0.5)
            profiler.report_layer_time("up.0@0 + up.0@relu", 0.25)
        metadata = "[ONNX Layer: sum.1@add]\x1f[ONNX Layer: head@0]"
        return json.dumps({"Layers": [{"Name": "__myl_Add", "Metadata": metadata}, {"Name": "up.0@0 + up.0@relu"}]})

    runner = SimpleNamespace(trt=fake_gpu_module.tensorrt_rtx, profile_layers=run_profiler)
    expected = [(["sum.1@add", "head@0"], 0.5), (["up.0@0", "up.0@relu"], 0.25)]
    assert profile_tensorrt_kernels(runner, None, 8) == expected


@pytest.mark.slow
def test_tensorrt_engine_is_profiled_by_layer(fake_gpu):
    profile, *_ = profile_layers([BenchmarkSetup("default", Model.open(), "tensorrt", 1)], run_count=2)
    times_ms = {row.layer: row.milliseconds for row in profile.layers}
    # The simulated GPU reports 0.01 ms for each convolution, and a shared layer has one on each of three scales.
    assert (times_ms["shared.1"], times_ms["head"]) == pytest.approx((0.03, 0.01))


def test_model_of_version_0_1_0_is_profiled_by_convolution(caplog):
    model = Model.open(ROOT / "tests/released/0.1.0/outputs/model")
    profile, *_ = profile_layers([BenchmarkSetup("old", model, "cpu", 1)], run_count=2)
    assert {"shared.0", "other"} <= {row.layer for row in profile.layers}
    assert "export the model again" in caplog.text


def test_backend_without_layer_times_is_skipped_with_a_warning(caplog):
    assert profile_layers([BenchmarkSetup("default", Model.open(), "ort-cuda", 1)], run_count=2) == []
    assert "ort-cuda has no per-layer times" in caplog.text


@pytest.fixture(scope="module")
def benchmark(float_graphs, tmp_path_factory):
    """The layer report and the page of an INT8 model whose layer up.0.0 is pinned to FP32."""
    directory = tmp_path_factory.mktemp("layers")
    graphs = {role: float_graphs[role] for role in ("landmarks", "search")}
    export = export_model(graphs, directory / "model", ExportOptions(keep_float=("up.0.0",)))
    options = ["--model", "model", "--backend", "auto", "--threads", 1, "--frames", 10, "--layers"]
    invoke_pupilmark("bench", *options, "--json", "a.json", "--html", "a.html", cwd=directory)
    rows = json.loads((directory / "a.json").read_text())["layers"][0]["layers"]
    return SimpleNamespace(
        rows={row["layer"]: row for row in rows},
        page=(directory / "a.html").read_text(),
        macs=export.graphs["landmarks.cpu.onnx"].macs,
    )


@pytest.mark.slow
def test_hidden_layers_have_a_time_and_a_sensitivity(benchmark, float_graphs):
    for layer in list_hidden_layers(float_graphs["landmarks"].literal_model.graph):
        assert benchmark.rows[layer]["milliseconds"] > 0
        assert benchmark.rows[layer]["int8_drift_percent"] > 0


@pytest.mark.slow
def test_layer_macs_add_up_to_the_export_report(benchmark):
    assert sum(row["macs"] or 0 for row in benchmark.rows.values()) == benchmark.macs


@pytest.mark.slow
def test_only_pinned_hidden_layer_is_fp32(benchmark):
    fp32_layers = {layer for layer, row in benchmark.rows.items() if row["precision"] == "fp32"}
    assert fp32_layers == {"up.0.0", "normalisation", "head", "SpatialModel", "decoding"}


@pytest.mark.slow
def test_page_plots_time_against_sensitivity(benchmark):
    assert "Time against INT8 sensitivity: model, landmarks graph, cpu" in benchmark.page
