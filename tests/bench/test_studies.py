"""The scripts of the `make bench-*` targets, on small inputs."""

import re

import numpy as np
import pytest
from click.testing import CliRunner

from pupilmark import NAMES
from pupilmark.imaging.image_io import write_image
from pupilmark_bench.studies import device_runs
from pupilmark_bench.studies.age import measure_by_age, sample_by_age
from support.label_files import FACE_POINTS, write_images

pytestmark = pytest.mark.slow


def invoke_script(module, *arguments):
    result = CliRunner().invoke(module.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def age_samples(tmp_path):
    write_images(tmp_path, "1_a.jpg", "65_a.jpg", "unknown.jpg")
    write_image(tmp_path / "2_a.jpg", np.zeros((200, 200), np.uint8))
    return sample_by_age(tmp_path, count=5, seed=0)


def measure_default_model(samples, reference=None):
    """Return the columns of the default model's rows, by name."""
    table = measure_by_age(samples, ["default"], reference)
    return dict(zip(table.columns, zip(*(row for row in table.rows if row[1] == "default"), strict=True), strict=True))


@pytest.mark.parametrize("reference", [None, "fp32"])
def test_age_study_counts_misses_in_their_band(age_samples, reference):
    columns = measure_default_model(age_samples, reference)
    assert columns["age"] == ("0 to 2", "60 to 79")
    assert (columns["faces"], columns["missed %"], columns["compared"]) == ((2, 1), (50, 0), (1, 1))


def test_age_study_measures_distance_to_the_reference(age_samples):
    assert all(0 < distance < 3 for distance in measure_default_model(age_samples, "fp32")["median distance"])


def test_age_study_without_a_reference_measures_distance_to_the_mirror_image(age_samples):
    assert all(0 < distance < 5 for distance in measure_default_model(age_samples)["median distance"])


def test_age_study_averages_the_confidence_of_detected_faces(age_samples, face):
    expected = [face.confidence.mean()] * 2
    assert measure_default_model(age_samples)["mean confidence"] == pytest.approx(expected, abs=0.02)


@pytest.fixture(scope="module")
def device_study_output(video_path):
    return invoke_script(device_runs, video_path, "--repeats", 1, "--soak-frames", 200)


@pytest.mark.parametrize("suffix", ["jpg", "mp4"])
def test_device_study_reports_startup_memory(device_study_output, suffix):
    assert 30 < int(re.search(rf"{suffix}: first result after [\d.]+ s, peak (\d+) MB", device_study_output)[1]) < 300


def test_device_study_counts_frames_with_a_face(device_study_output):
    assert "a face in 100.00% of 50 frames" in device_study_output


def test_soak_test_expires_track_ids(device_study_output):
    assert int(re.search(r"over 200 frames and (\d+) faces", device_study_output)[1]) >= 12


def test_blink_report_measures_the_deviation_during_a_blink():
    def create_face_record(is_open):
        points = FACE_POINTS + (0 if is_open else 4j)  # 5% of the interpupillary distance
        landmarks = {name: [point.real, point.imag] for name, point in zip(NAMES, points, strict=True)}
        return {"landmarks": landmarks, "eyes": {"left": {"open": is_open}}}

    nose_line, _ = device_runs._report_blinks([create_face_record(not 10 <= index < 14) for index in range(60)])
    assert "in 1 blinks, median deviation of the nose tip: 5.00% of the interpupillary distance (0.00%" in nose_line
