"""The pupil accuracy studies, on small inputs."""

import re
import shutil
import sys

import pytest
from click.testing import CliRunner

from pupilmark_bench.studies import eye_cameras, pupil_size

pytestmark = pytest.mark.slow

# A fake of pupil-detectors that reports a 30 px pupil in every image.
FAKE_PUPIL_DETECTORS = """
class Detector2D:
    def __init__(self, settings):
        self.zoom = settings["pupil_size_min"] / 10

    def detect(self, image):
        return {"ellipse": {"axes": (30 * self.zoom, 1)}, "confidence": 1}
"""


@pytest.fixture(scope="module")
def pupil_study_output(close_up_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pupil-study")
    for split in ("train", "test"):
        shutil.copytree(close_up_directory, directory / "eyes" / split)
    (directory / "pupil_detectors.py").write_text(FAKE_PUPIL_DETECTORS)
    peer_python = directory / "python"
    # `shift` drops -I, which would ignore PYTHONPATH.
    peer_python.write_text(f'#!/bin/sh\nshift\nPYTHONPATH="{directory}" exec "{sys.executable}" "$@"\n')
    peer_python.chmod(0o755)
    return (
        CliRunner()
        .invoke(pupil_size.main, [str(directory / "eyes"), "--peer-python", str(peer_python)], catch_exceptions=False)
        .stdout
    )


def read_row(output, name):
    return [float(cell) for cell in re.search(rf"^{re.escape(name)}((?: +[\d.]+)+)", output, re.MULTILINE)[1].split()]


def test_pupil_study_ranks_the_model_above_a_constant_peer(pupil_study_output):
    eye_count, _, model_error, *_ = read_row(pupil_study_output, "infrared: pupilmark")
    peer_eye_count, _, peer_error, *_ = read_row(pupil_study_output, "infrared: pupil-detectors")
    assert eye_count == peer_eye_count == 16
    assert model_error < peer_error


def test_pupil_study_shows_a_larger_error_for_a_small_iris(pupil_study_output):
    assert read_row(pupil_study_output, "12")[0] > read_row(pupil_study_output, "56")[0]


@pytest.fixture(scope="module")
def camera_study_output(close_up_directory):
    arguments = [str(close_up_directory), "--rendered", "5"]
    return CliRunner().invoke(eye_cameras.main, arguments, catch_exceptions=False).stdout


def test_camera_study_measures_pink_eyes_as_often_as_gray_ones(camera_study_output):
    gray, pink = (read_row(camera_study_output, name) for name in ("infrared", "pink infrared"))
    assert pink[0] == gray[0] == 16
    assert pink[1] == pytest.approx(gray[1], abs=20)
    assert pink[1] > 50


def test_camera_study_compares_each_eye_at_each_rotation(camera_study_output):
    eye_count, given_percent, changed_percent, *_ = read_row(camera_study_output, "180")
    assert eye_count == 16
    assert given_percent > 50 > changed_percent
