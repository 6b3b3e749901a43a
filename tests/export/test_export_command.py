"""The `pupilmark calibrate` and `pupilmark export` commands."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch

from pupilmark_graph.layers import list_hidden_layers
from support.cli import get_error_line, invoke_pupilmark
from support.paths import PORTRAIT


@pytest.fixture(scope="module")
def calibrated(video_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("calibrate") / "ranges.json"
    result = invoke_pupilmark("calibrate", "--calib", video_path, "--out", path, "--max-frames", 10, "--sensitivity")
    return SimpleNamespace(path=path, stdout=result.stdout)


@pytest.fixture(scope="module")
def exported(calibrated, labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    arguments = ["--calib", calibrated.path, "--verify", labeled_directory, "--json", directory / "report.json"]
    stdout = invoke_pupilmark("export", "--out", directory / "model", "--no-eye", *arguments).stdout
    report = json.loads((directory / "report.json").read_text())
    return SimpleNamespace(
        directory=directory / "model", stdout=stdout, report=report, landmarks=report["graphs"]["landmarks.cpu.onnx"]
    )


def count_convolution_macs(network):
    network, mac_counts = copy.deepcopy(network).eval(), []
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(
                lambda conv, _, output: mac_counts.append(output.numel() * conv.weight[0].numel())
            )
    network(torch.zeros(network.input_spec.get_batch_shape(1), dtype=torch.uint8))
    return sum(mac_counts)


@pytest.mark.slow
def test_calibrate_with_sensitivity_holds_out_every_fifth_frame(calibrated):
    assert "on 8 frames" in calibrated.stdout


@pytest.mark.slow
def test_calibrate_prints_sensitivity_of_each_layer(calibrated, float_graphs):
    printed_layers = re.findall(r"^landmarks +(\S+) +0\.\d+$", calibrated.stdout, re.MULTILINE)
    assert sorted(printed_layers) == sorted(list_hidden_layers(float_graphs["landmarks"].literal_model.graph))


@pytest.mark.slow
def test_report_names_verification_frames(exported):
    assert exported.report["verified_on"] == "20 frames of --verify"
    assert exported.report["verified_on"] in exported.stdout


@pytest.mark.slow
def test_report_has_file_size(exported):
    assert exported.landmarks["size_bytes"] == (exported.directory / "landmarks.cpu.onnx").stat().st_size


@pytest.mark.slow
def test_report_has_mac_count(exported, float_graphs):
    convolution_macs = count_convolution_macs(float_graphs["landmarks"].weights.network)
    # The image pyramid and the SpatialModel add matrix products.
    assert convolution_macs < exported.landmarks["macs"] < convolution_macs + 10e6


@pytest.mark.slow
def test_report_has_drift(exported):
    assert 0 < exported.landmarks["drift"]["mean_px"] < 0.4


@pytest.mark.slow
def test_report_has_latency(exported):
    assert exported.landmarks["latency_ms"] > 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([PORTRAIT], 1, "cannot be read as weights"),
        (["--precision", "fp16"], 2, "--precision fp16 is not supported by --target cpu"),
        (["--lowering", "rank0"], 2, "unknown lowering 'rank0'"),
    ],
    ids=["weights", "precision", "lowering"],
)
def test_export_rejects_invalid_argument_before_writing(tmp_path, arguments, status, message):
    assert message in get_error_line(invoke_pupilmark("export", *arguments, "--out", tmp_path / "model", status=status))
    assert not list(tmp_path.iterdir())
