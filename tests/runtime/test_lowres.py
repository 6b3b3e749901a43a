"""The shipped five-point model."""

import csv

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_dataset.five_points import to_five_points
from support.cli import get_error_line, invoke_pupilmark
from support.paths import PORTRAIT
from support.records import parse_records

BOX = [round(value) for value in PORTRAITS[0].box]
RUN_OPTIONS = ["--model", "lowres", "--box", ",".join(map(str, BOX))]


@pytest.fixture(scope="module")
def lowres_landmarker():
    return Landmarker("lowres")


@pytest.mark.parametrize("width", [12, 20, 48])
def test_whole_image_is_the_face_crop_without_a_box(lowres_landmarker, portrait, face, width):
    x, y, side, _ = BOX
    face_crop = cv2.resize(portrait[y : y + side, x : x + side], (width, width), interpolation=cv2.INTER_AREA)
    points = (
        (xy_to_points(lowres_landmarker.detect(face_crop)[0].points) + 0.5 + 0.5j) * side / width
        - (0.5 + 0.5j)
        + complex(x, y)
    )
    assert np.abs(points - to_five_points(xy_to_points(face.points))).mean() < 0.05 * side


def test_image_at_the_input_size_is_unchanged():
    input_spec = InputSpec("lowres", 20, 20)
    pixels = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
    assert np.array_equal(input_spec.extract(input_spec.get_full_image_crop(pixels.shape), pixels), pixels)


def test_mirror_swaps_left_and_right_names(portrait):
    (face,) = Landmarker("lowres", mirror=True, box=BOX).track(portrait, 0)
    assert face["right_eye"][0] > face["left_eye"][0]


@pytest.mark.parametrize("mirror", [False, True])
def test_face_has_no_eye_states(portrait, mirror):
    (face,) = Landmarker("lowres", mirror=mirror, box=BOX).track(portrait, 0)
    assert face.eyes == {}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("lowres")


@pytest.fixture(scope="module")
def json_landmarks(output_directory):
    """Also writes the annotated image and the eye crops to `output_directory`."""
    outputs = ["--draw", output_directory / "annotated.png", "--eye-crops", output_directory]
    (record,) = parse_records(invoke_pupilmark("run", PORTRAIT, *RUN_OPTIONS, *outputs).stdout)
    return record["faces"][0]["landmarks"]


def test_json_record_has_five_landmarks(json_landmarks):
    assert tuple(json_landmarks) == FIVE_POINT_SCHEMA.names


def test_json_landmarks_agree_with_the_default_model(json_landmarks, face):
    assert np.abs(json_landmarks["nose_tip"][:2] - face["nose_tip"]).max() < 12


@pytest.mark.usefixtures("json_landmarks")
def test_eye_crops_are_written_for_both_eyes(output_directory):
    assert len(list(output_directory.glob("*.face0.*.png"))) == 2


def test_csv_row_matches_the_json_record(json_landmarks, tmp_path):
    invoke_pupilmark("run", PORTRAIT, *RUN_OPTIONS, "--out", tmp_path / "faces.csv")
    (row,) = csv.DictReader((tmp_path / "faces.csv").read_text().splitlines())
    assert float(row["left_eye_x"]) == json_landmarks["left_eye"][0]
    assert None not in (*row, *row.values())  # DictReader's marker for a cell count that differs from the header's


def test_pupils_option_is_rejected():
    assert "needs the landmarks right_pupil, left_pupil" in get_error_line(
        invoke_pupilmark("run", PORTRAIT, "--model", "lowres", "--pupils", status=1)
    )


def test_no_warning_is_logged_with_a_box(portrait, caplog):
    Landmarker("lowres").detect(portrait, box=BOX)
    assert "does not detect faces" not in caplog.text


def test_missing_box_warning_is_logged_once(portrait, caplog):
    landmarker = Landmarker("lowres")
    landmarker.detect(portrait)
    landmarker.track(portrait, 0)
    assert caplog.text.count("does not detect faces") == 1


@pytest.mark.parametrize("side", [30, 75, 240])
def test_input_matches_gaussian_blur_then_downsampling(portrait, side):
    crop, downscale_factor = Crop(PORTRAITS[0].crop.center, side), side / 20
    blurred = cv2.GaussianBlur(portrait, (0, 0), (downscale_factor**2 - 1) ** 0.5)
    expected = crop.extract(blurred, 20, keep_color=True, max_step=np.inf)
    assert np.abs(InputSpec("lowres", 20, 20).extract(crop, portrait) - expected.astype(int))[2:-2, 2:-2].mean() < 1.5
