"""`pupilmark demo`."""

import re

import pytest

from pupilmark import read_image
from support.cli import run_pupilmark

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def stdout(working_directory):
    return run_pupilmark("demo", cwd=working_directory).stdout


def test_demo_reports_drift(stdout):
    assert re.search(r"drift +0\.\d+% of the (interpupillary|pupil) distance", stdout)


def test_demo_benchmarks_the_int8_model(stdout):
    assert "fps" in stdout
    assert "int8" in stdout


@pytest.mark.usefixtures("stdout")
def test_demo_writes_annotated_image(working_directory, portrait):
    assert read_image(working_directory / "pupilmark-demo/landmarks.jpg").shape == portrait.shape
