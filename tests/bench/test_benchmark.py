"""`pupilmark bench`: its report, its comparison with a saved report, and its measurements."""

import json
import sys

import numpy as np
import pytest

from pupilmark import PupilmarkError, read_image
from pupilmark.model import list_shipped_models
from pupilmark.sources.factory import create_sources
from pupilmark_bench.performance.regression import compare_benchmarks, load_benchmark
from pupilmark_bench.performance.startup import measure_startup
from pupilmark_bench.performance.steadiness import count_lag_frames
from pupilmark_bench.synthetic.clips import read_video_clip
from support.cli import get_error_line, invoke_pupilmark
from support.videos import write_video

pytestmark = pytest.mark.slow

FRAME_COUNT = 30


@pytest.fixture(scope="module")
def report_directory(video_path, labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench")
    inputs = ["--source", video_path, "--data", labeled_directory / "pts"]
    outputs = ["--json", "a.json", "--html", "a.html", "--plot", "a.png"]
    options = ["--frames", FRAME_COUNT, "--threads", 1, "--backend", "cpu", "--streams", 2]
    invoke_pupilmark("bench", *options, *inputs, *outputs, cwd=directory)
    return directory


@pytest.fixture
def report_json(report_directory):
    return json.loads((report_directory / "a.json").read_text())


@pytest.fixture
def report(report_directory):
    return load_benchmark(report_directory / "a.json")


def test_bench_covers_every_shipped_model(report_json):
    expected = [(name, "fp32" if name == "fp32" else "int8") for name in list_shipped_models()]
    assert [(row["model"], row["precision"]) for row in report_json["configurations"]] == expected


def test_bench_times_streams_for_every_configuration(report, report_directory):
    expected = [(configuration.label, 2) for configuration in report.configurations]
    assert [(result.label, result.stream_count) for result in report.streams] == expected
    assert "Several streams" in (report_directory / "a.html").read_text()


def test_bench_times_every_stage_of_the_default_model(report_json):
    (row,) = [row for row in report_json["configurations"] if row["model"] == "default"]
    expected = ["tracking", "single image", "landmarks graph", "search graph", "eye graph"]
    assert [timing["stage"] for timing in row["timings"]] == expected


def test_bench_reports_ordered_percentiles_of_the_requested_runs(report_json):
    for timing in (timing for row in report_json["configurations"] for timing in row["timings"]):
        assert timing["runs"] == FRAME_COUNT
        assert 0 < timing["p50_ms"] <= timing["p90_ms"] <= timing["p99_ms"]


def test_bench_reports_startup_cost(report_json):
    for row in report_json["configurations"]:
        assert 30 < row["peak_mb"] < 200
        assert row["start_up_s"] > 0


def test_bench_reports_each_models_error(report_json):
    assert all(0 < row["error"] < 5 for row in report_json["configurations"])


def test_bench_writes_html_report(report_directory):
    assert "Speed against accuracy" in (report_directory / "a.html").read_text()


def test_bench_writes_plot(report_directory):
    assert read_image(report_directory / "a.png").std() > 0


def test_bench_reports_a_speed_ratio_for_each_stage_of_a_model(report):
    stages = {
        name: {speed_ratio.stage for speed_ratio in report.speed_ratios if speed_ratio.subject == f"pupilmark {name}"}
        for name in list_shipped_models()
    }
    assert stages["lowres"] == {"tracking", "single image"}
    assert stages["default"] >= {"tracking", "single image", "tracking with --pupils", "empty 1080p frame"}
    assert all(ratio > 0 for speed_ratio in report.speed_ratios for ratio in speed_ratio.round_ratios)


def test_bench_reports_percentage_of_measured_pupils(report):
    percentages = {
        speed_ratio.stage: speed_ratio.sized_percent
        for speed_ratio in report.speed_ratios
        if speed_ratio.subject == "pupilmark default"
    }
    assert percentages["tracking"] is None
    assert percentages["tracking with --pupils"] == 0
    assert percentages["tracking with --pupils, rendered eyes"] > 80


def test_saved_report_without_speed_ratios_is_compared(report, report_json, tmp_path):
    del report_json["speed_ratios"], report_json["peer_accuracy"]
    (tmp_path / "saved.json").write_text(json.dumps(report_json | {"format_version": 2}))
    table = compare_benchmarks(load_benchmark(tmp_path / "saved.json"), report, tolerance=1)
    assert {row[-1] for row in table.rows} == {"ok"}


@pytest.mark.parametrize(("saved_latency_factor", "status"), [(1000, 0), (0.001, 1)])
def test_compare_fails_only_on_a_regression(report_json, tmp_path, saved_latency_factor, status):
    for row in report_json["configurations"]:
        row["peak_mb"] = None
        for timing in row["timings"]:
            timing["p50_ms"] *= saved_latency_factor
    (tmp_path / "saved.json").write_text(json.dumps(report_json))
    options = ["--model", "fp32", "--backend", "cpu", "--frames", 10, "--threads", 1]
    result = invoke_pupilmark("bench", *options, "--compare", tmp_path / "saved.json", status=status)
    assert ("WORSE" in result.stdout) == bool(status)
    assert "not compared" in result.stderr


def test_peer_python_without_the_peer_is_an_error():
    result = invoke_pupilmark("bench", "--peer-python", sys.executable, status=1)
    assert "cannot run MediaPipe" in get_error_line(result)


def test_startup_measurement_reports_the_commands_error(tmp_path):
    with pytest.raises(PupilmarkError, match="exited with status 1 and no record"):
        measure_startup(tmp_path / "absent.jpg", ["--backend", "cpu"])


def test_lag_counts_frames_below_90_percent_of_the_step():
    x = np.array([0] * 6 + [5, 8, 9.5] + [10] * 6)
    assert count_lag_frames(np.tile(x[:, None], 17).astype(complex), 6) == 2


def test_resized_video_keeps_its_aspect_ratio(tmp_path):
    frame = np.zeros((288, 360, 3), np.uint8)
    frame[124:164, 160:200] = 255
    (source,) = create_sources([str(write_video(tmp_path / "a.mp4", [frame] * 3))])
    clip = read_video_clip(source, resize=True)
    assert clip.shape == (100, 480, 640, 3)
    assert [np.ptp(axis) for axis in np.nonzero(clip[0, ..., 0] > 128)] == pytest.approx([70, 70], abs=1)
