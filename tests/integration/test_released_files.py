"""Files that version 0.1.0 wrote still open, and the same commands still write their keys."""

import csv
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from pupilmark import Landmarker
from pupilmark.backends.selection import BACKENDS
from pupilmark.model import OUTPUT_NAMES, Model
from pupilmark.verification.drift import measure_drift
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_bench.performance.regression import load_benchmark
from pupilmark_train.weights import load_weights
from support.cli import invoke_pupilmark, run_pupilmark
from support.records import compute_error_percent, parse_records

RELEASED = Path(__file__).parents[1] / "released/0.1.0"
WEIGHTS = " ".join(f"weights/{role}.safetensors" for role in OUTPUT_NAMES)
# Each command, with the files that it writes. `outputs/` holds the released files, and `new/` the current ones.
COMMANDS = {
    "run inputs/face.mp4 --pupils --backend cpu --out new/face.jsonl --eye-crops new/crops": [
        "face.jsonl",
        "crops/face.eyes.jsonl",
    ],
    "run inputs/face.mp4 --pupils --backend cpu --out new/face.csv": ["face.csv"],
    "run inputs/eye.mp4 --eye --backend cpu --max-frames 3 --out new/eye.jsonl": ["eye.jsonl"],
    "run inputs/eye.mp4 --eye --backend cpu --max-frames 3 --out new/eye.csv": ["eye.csv"],
    "trace outputs/eye.jsonl --stimulus 1.5 --out new/eye.trace.csv --json new/trace.json": [
        "eye.trace.csv",
        "trace.json",
    ],
    "data inputs/faces inputs/eyes --json new/data.json": ["data.json"],
    "eval inputs/faces --backend cpu --json new/eval_faces.json": ["eval_faces.json"],
    "eval inputs/eyes --backend cpu --json new/eval_eyes.json": ["eval_eyes.json"],
    "eval inputs/faces --model lowres --backend cpu --json new/eval_lowres.json": ["eval_lowres.json"],
    "bench --model default --backend cpu --threads 1 --frames 10 --data inputs/faces --json new/bench.json": [
        "bench.json"
    ],
    f"calibrate {WEIGHTS} --calib inputs/faces --out new/ranges.json": ["ranges.json"],
    f"export {WEIGHTS} --calib outputs/ranges.json --target jetson --max-drift 50 --out new/model "
    "--json new/export.json": ["export.json", "model/model.json"],
}
SLOW_COMMANDS = ("bench", "calibrate", "export")
# Objects whose keys are the names of layers or tensors, which the compiler may change.
DYNAMIC_KEY_OBJECTS = ("precision", "tensors")


@pytest.fixture
def released_copy(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict) and not prefix.endswith(DYNAMIC_KEY_OBJECTS):
        return {prefix} | {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}/{key}")}
    return {prefix}


def read_keys(path):
    text = path.read_text()
    if path.suffix == ".csv":
        return set(next(csv.reader(text.splitlines())))
    return list_key_paths(parse_records(text) if path.suffix == ".jsonl" else json.loads(text))


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, id=names[0], marks=[pytest.mark.slow] if command.startswith(SLOW_COMMANDS) else [])
        for command, names in COMMANDS.items()
    ],
)
def test_command_writes_every_released_key(command, released_copy):
    (run_pupilmark if command.startswith("run") else invoke_pupilmark)(*command.split(), cwd=released_copy)
    for name in COMMANDS[command]:
        assert read_keys(RELEASED / "outputs" / name) - read_keys(released_copy / "new" / name) == set(), name


@pytest.mark.experiments
def test_experiment_writes_every_released_key(released_copy):
    test_directory = shutil.copytree(released_copy / "inputs/faces/pts", released_copy / "held-out")
    options = ["--data", "inputs/faces", "--test", test_directory, "--minutes", 0.01, "--out", "new"]
    run_pupilmark("experiment", "ablations", *options, cwd=released_copy)
    assert read_keys(RELEASED / "outputs/ablations.json") - read_keys(released_copy / "new/ablations.json") == set()


def load_stored_run(role):
    """Return one input, and the released network's outputs on it."""
    pixels, *outputs = np.load(RELEASED / f"weights/{role}.npz").values()
    return pixels, outputs


@pytest.mark.parametrize("role", OUTPUT_NAMES)
def test_weights_give_their_released_outputs(role):
    pixels, expected = load_stored_run(role)
    with torch.no_grad():
        actual = load_weights(RELEASED / f"weights/{role}.safetensors").network(torch.from_numpy(pixels))
    assert measure_drift(role, expected, [output.numpy() for output in actual]).get_tolerance_ratio(max_drift=0.01) <= 1


@pytest.mark.slow
def test_checkpoint_resumes(released_copy):
    result = invoke_pupilmark(
        "train", "inputs/landmarks.toml", "--data", "inputs/faces", "--out", "interrupted_run", cwd=released_copy
    )
    progress = load_weights(released_copy / "interrupted_run/last.safetensors").header.progress
    assert "resuming from step 30" in result.stderr
    assert progress.step == 40
    assert progress.validation_error < 15  # an untrained network gives about 65


def test_model_directory_runs_on_the_cpu(portrait):
    with Landmarker(RELEASED / "outputs/model", "cpu", min_score=0, pupils=True) as landmarker:
        (face,) = landmarker.detect(portrait, PORTRAITS[0].box)
    assert compute_error_percent(face.points, np.load(RELEASED / "outputs/model_points.npy")) < 5
    assert set(face.eyes) == {"left", "right"}


def test_model_directory_searches_and_tracks(clip_frames):
    with Landmarker(RELEASED / "outputs/model", "cpu", min_score=0) as landmarker:
        assert all(len(landmarker.track(frame, index / 30)) <= 1 for index, frame in enumerate(clip_frames[:3]))
        assert landmarker.networks.search.run(load_stored_run("search")[0])[0].shape == (1, 16, 4)


@pytest.mark.parametrize("role", OUTPUT_NAMES)
def test_model_directory_builds_tensorrt_engines(role, fake_gpu):
    graph = Model.open(RELEASED / "outputs/model").load_graph(role, "tensorrt")
    BACKENDS["tensorrt"].load(graph).close()
    assert graph.read_reference() is None
    assert fake_gpu.trt.builds == 1


def test_benchmark_report_loads_every_key():
    path = RELEASED / "outputs/bench.json"
    assert read_keys(path) - list_key_paths(json.loads(msgspec.json.encode(load_benchmark(path)))) == set()


@pytest.mark.parametrize("name", ["eye.jsonl", "eye.csv", "face.jsonl", "face.csv"])
def test_trace_reads_every_released_record(name, released_copy):
    invoke_pupilmark("trace", f"outputs/{name}", "--out", "new/trace.csv", cwd=released_copy)
    rows = list(csv.DictReader((released_copy / "new/trace.csv").read_text().splitlines()))
    stored = parse_records((RELEASED / "outputs" / name).with_suffix(".jsonl").read_text())
    eyes = [
        eye
        for record in stored
        for eye in ([record["eye"]] if "eye" in record else record["faces"][0]["eyes"].values())
    ]
    expected = sorted(eye["pupil_diameter_px"] for eye in eyes if eye["pupil_diameter_px"])
    assert len(rows) == len(eyes)
    assert sorted(float(row["pupil_diameter_px"]) for row in rows if row["pupil_diameter_px"]) == expected
