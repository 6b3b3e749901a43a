"""Each command applies the output policy. `test_output_policy.py` has its rules."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pupilmark import PupilmarkError, eye_region
from pupilmark.model import SHIPPED_MODELS_DIRECTORY
from pupilmark.outputs.eye_crops import EyeCropOutput
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.sources.base import Frame
from pupilmark.sources.video import VideoFile
from pupilmark.utils.output_policy import OutputPolicy
from support.cli import COMMAND, get_error_line, invoke_pupilmark, run_pupilmark
from support.paths import LIVE_PORTRAIT, PORTRAIT
from support.records import parse_records
from support.requirements import skip_unless
from support.videos import read_video_times, write_video

pytestmark = pytest.mark.slow


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "faces").mkdir()
    shutil.copy(PORTRAIT, tmp_path / "faces/a.jpg")
    return tmp_path / "faces"


@pytest.fixture(scope="module")
def short_video(clip_frames, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("short") / "short.mp4", clip_frames[:4])


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("command", "existing"),
    [
        ("run faces --out faces/labels.csv", "faces/labels.csv"),
        ("run --draw b.jpg faces/a.jpg", "b.jpg"),
        ("trace a.jsonl --out subject.csv", "subject.png"),
        ("trace a.jsonl", "a.trace.csv"),
        ("data faces --json a.json", "a.json"),
        ("eval faces --html a.html", "a.html"),
        ("bench --plot a.png", "a.png"),
        ("calibrate --calib faces --out a.json", "a.json"),
        ("export --out model", "model/model.json"),
        ("experiment paper --data faces --test faces --out .", "paper.html"),
        ("figures --out .", "figure-2-a-learned-prior.png"),
        ("demo --out .", "landmarks.jpg"),
    ],
)
def test_command_refuses_to_overwrite_a_user_file(image_directory, tmp_path, command, existing):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("the user's own")
    initial_tree = read_tree(tmp_path)
    assert "--overwrite" in get_error_line(invoke_pupilmark(*command.split(), cwd=tmp_path, status=1))
    assert read_tree(tmp_path) == initial_tree


@pytest.mark.parametrize("command", ["data faces --json", "eval faces --json"])
def test_overwrite_does_not_replace_the_labels_that_are_read(image_directory, tmp_path, command):
    (image_directory / "coco.json").write_text("{}")
    result = invoke_pupilmark(*command.split(), "faces/coco.json", "--overwrite", cwd=tmp_path, status=1)
    assert "is an input" in get_error_line(result)


def test_rerun_replaces_the_outputs_of_the_same_video(short_video, tmp_path):
    for options in (["--max-frames", 2], []):
        run_pupilmark("run", short_video, "--pupils", "--out", "a.jsonl", "--draw", "a.mp4", *options, cwd=tmp_path)
        invoke_pupilmark("trace", "a.jsonl", "--json", "a.json", cwd=tmp_path)
    assert len(read_video_times(tmp_path / "a.mp4")) == 4
    assert json.loads((tmp_path / "a.json").read_text())["eyes"][0]["frames"] == 4


def test_rerun_does_not_replace_a_corrected_csv(image_directory):
    path = image_directory / "predicted.csv"
    run_pupilmark("run", image_directory, "--out", path)
    path.write_bytes(corrected := path.read_bytes().replace(b"3", b"4"))
    assert "modified" in get_error_line(run_pupilmark("run", image_directory, "--out", path, status=1))
    assert path.read_bytes() == corrected


def test_live_recording_is_replaced_only_with_overwrite(tmp_path):
    skip_unless(shutil.which("gst-launch-1.0"), "needs GStreamer")
    arguments = ["run", LIVE_PORTRAIT, "--out", tmp_path / "a.jsonl", "--max-frames"]
    run_pupilmark(*arguments, 2)
    assert "--overwrite" in get_error_line(run_pupilmark(*arguments, 1, status=1))
    run_pupilmark(*arguments, 1, "--overwrite")
    assert len(parse_records((tmp_path / "a.jsonl").read_text())) == 1


def test_outputs_are_not_inputs_of_the_next_run(image_directory, short_video):
    shutil.copy(short_video, image_directory)
    for _ in range(2):
        result = run_pupilmark(
            "run", image_directory, "--draw", image_directory / "marked", "--eye-crops", image_directory
        )
        assert len(parse_records(result.stdout)) == 1 + 4
    assert "skipped 6 files, as outputs of pupilmark" in result.stderr


def test_plot_is_not_an_input_of_the_next_run(short_video, tmp_path):
    shutil.copy(short_video, tmp_path)
    run_pupilmark("run", tmp_path, "--pupils", "--out", tmp_path / "a.jsonl")
    invoke_pupilmark("trace", tmp_path / "a.jsonl")
    assert len(parse_records(run_pupilmark("run", tmp_path).stdout)) == 4


def test_outputs_listed_by_the_shell_are_not_inputs(image_directory):
    for _ in range(2):
        assert (
            len(parse_records(run_pupilmark("run", *image_directory.glob("*.jpg"), "--draw", image_directory).stdout))
            == 1
        )


def test_directory_with_only_eye_crops_is_read(image_directory, tmp_path):
    run_pupilmark("run", image_directory, "--eye-crops", tmp_path / "crops")
    assert len(parse_records(run_pupilmark("run", "--eye", tmp_path / "crops").stdout)) == 2


def test_concurrent_runs_share_no_file(short_video, tmp_path):
    command = [COMMAND, "run", short_video, "--eye-crops", tmp_path, "--draw", tmp_path]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert [len(parse_records(path.read_text())) for path in tmp_path.glob("*.eyes.jsonl")] == [8, 8]
    assert [len(read_video_times(path)) for path in tmp_path.glob("*.mp4")] == [4] * 6


def test_eye_video_of_a_returning_face_is_not_replaced(face, portrait, tmp_path):
    source = VideoFile(tmp_path / "a.mp4")
    crop_output = EyeCropOutput(tmp_path, [source], 32, as_images=False)
    for index, (time_s, faces) in enumerate([(0, [face]), (0.1, [face]), (9, []), (9.1, [face])]):
        frame = Frame(portrait, portrait.view, index, time_s)
        crop_output.write(source, FrameResult(source.name, frame, faces))
    crop_output.close()
    index_entries = parse_records((tmp_path / "a.eyes.jsonl").read_text())
    assert sum(len(read_video_times(path)) for path in tmp_path.glob("*.mp4")) == len(index_entries) == 6


def test_each_page_of_a_stack_gets_its_own_files(portrait, tmp_path):
    Image.fromarray(portrait).save(tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(portrait)])
    run_pupilmark("run", "a.tif", "--draw", "out", "--eye-crops", "out", cwd=tmp_path)
    assert [len(list(tmp_path.glob(f"out/*.{suffix}"))) for suffix in ("jpg", "png")] == [2, 4]


def test_model_of_other_weights_is_refused(float_graphs, tmp_path):
    from pupilmark_export.model_directory_claim import claim_model_directory

    directory = shutil.copytree(SHIPPED_MODELS_DIRECTORY / "lowres", tmp_path / "model")
    with OutputPolicy("export") as policy, pytest.raises(PupilmarkError, match="--overwrite"):
        claim_model_directory(policy, directory, float_graphs)


def test_repeated_model_option_is_a_usage_error(image_directory):
    assert "--model" in get_error_line(
        invoke_pupilmark("run", image_directory, "--model", "default", "--model", "fp32", status=2)
    )


@pytest.mark.parametrize("size", [0, -1, 1.5, 10**6])
def test_eye_region_rejects_a_bad_size(face, size):
    with pytest.raises(PupilmarkError, match="size is"):
        eye_region(np.zeros((9, 9), np.uint8), face, "left", size)


@pytest.mark.parametrize("command", ["trace", "data"])
def test_command_without_a_network_imports_no_backend(command):
    program = (
        "import sys; from pupilmark.cli import main; main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    )
    modules = run_pupilmark("-c", program, command, "--help", command=sys.executable).stdout.split()
    assert not {"onnxruntime", "pupilmark.backends.selection"} & set(modules)


def test_binary_names_the_library_that_an_option_lacks(image_directory):
    program = "import sys; sys.frozen = True; sys.modules['matplotlib'] = None; from pupilmark.cli import main; main()"
    result = run_pupilmark(
        "-c", program, "eval", image_directory, "--html", image_directory / "a.html", command=sys.executable, status=1
    )
    assert "needs matplotlib" in get_error_line(result)
