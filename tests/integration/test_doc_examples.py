"""Runs the documented examples on tiny inputs. test_docs.py checks the options of those that cannot run here."""

import shlex
import shutil

import numpy as np
import pytest

from pupilmark.imaging.image_io import write_image
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_train.recipe import load_recipe
from support.cli import run_pupilmark
from support.manual import PAGES, get_page_text, list_code_blocks, list_command_lines
from support.paths import PORTRAIT, ROOT

INPUTS = ROOT / "tests/released/0.1.0/inputs"
# The commands on these pages reproduce published results from the public datasets.
DATASET_PAGES = {"benchmarks.md", "development.md", "model-card.md", "papers.md"}
# A block with one of these commands is slow. The arguments are appended, to shorten it.
SLOW_COMMAND_ARGUMENTS = {
    "train": ["--max-minutes", "0.001", "--batch-size", "4"],  # training always takes at least one step
    "calibrate": [],
    "export": [],
    "bench": ["--frames", "10", "--threads", "1"],
}


def needs_camera(arguments):
    return arguments[0] == "run" and (arguments[1].isdigit() or ":" in arguments[1] or arguments[1].startswith("/dev/"))


def collect_shell_examples():
    """Return one parameter per `sh` block: the arguments of each of its runnable `pupilmark` commands."""
    examples = []
    for page, text in PAGES.items():
        for index, code in enumerate([] if page.name in DATASET_PAGES else list_code_blocks(text, "sh")):
            commands = [shlex.split(line)[1:] for line in list_command_lines(code)]
            commands = [arguments for arguments in commands if not needs_camera(arguments)]
            if commands and not code.startswith("torchrun"):  # needs GPUs
                is_slow = any(arguments[0] in SLOW_COMMAND_ARGUMENTS for arguments in commands)
                marks = [pytest.mark.examples] if is_slow else []
                examples.append(pytest.param(commands, id=f"{page.stem}-{index}", marks=marks))
    return examples


def collect_python_examples():
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page, text in PAGES.items()
        for index, code in enumerate(list_code_blocks(text, "python"))
        if page.name != "onnx.md"  # test_onnx_example.py runs it
    ]


def shorten_command(arguments):
    """Adapt a documented command to a few images and a few seconds."""
    if arguments[:2] == ["train", "eye"]:  # the built-in recipe first renders 16,000 eyes
        return ["train", INPUTS / "eye.toml", *arguments[2:]]
    if arguments[0] == "export" and "--calib" in arguments:  # a few images give poor INT8 ranges
        return [*arguments, "--max-drift", "50"]
    return arguments + SLOW_COMMAND_ARGUMENTS.get(arguments[0], [])


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory that has every input that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(PORTRAIT, "photo.jpg")
    shutil.copy(INPUTS / "face.mp4", "face.mp4")
    shutil.copy(INPUTS / "eye.mp4", "close-up.mp4")
    shutil.copytree(INPUTS / "eyes", "close-ups")
    shutil.copytree(INPUTS / "faces", "faces")
    for name in ("faces/testset", "photos", "backgrounds"):
        (tmp_path / name).mkdir()
    for path in list(tmp_path.glob("faces/pts/000.*")):
        shutil.move(path, "faces/testset")
    for portrait in PORTRAITS:
        shutil.copy(portrait.path, "photos")
    write_image(tmp_path / "backgrounds/noise.png", np.random.default_rng(0).integers(0, 256, (240, 320), np.uint8))
    return tmp_path


@pytest.mark.parametrize("commands", collect_shell_examples())
def test_shell_example_runs(commands, example_directory):
    for arguments in commands:
        run_pupilmark(*shorten_command(arguments))
        if "--out" in arguments:
            assert (example_directory / arguments[arguments.index("--out") + 1]).exists()


@pytest.mark.parametrize("code", collect_python_examples())
def test_python_example_runs(code, example_directory):
    namespace = {}
    exec(code, namespace)
    assert namespace.get("faces")


def test_recipe_example_is_valid(tmp_path):
    (code,) = list_code_blocks(get_page_text("recipes.md"), "toml")
    (tmp_path / "example.toml").write_text(code)
    assert load_recipe(str(tmp_path / "example.toml")).task == "landmarks"
