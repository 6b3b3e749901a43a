"""Pupil measurement, from images to output records."""

import cmath
import csv
from itertools import product
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker, PupilmarkError, draw_faces
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.imaging.image_io import write_image
from pupilmark.inference.pupil_edge import fit_pupil_edges
from pupilmark_bench.synthetic.rendered_reflex import SyntheticReflex, render_reflex_frames
from pupilmark_dataset.loading import read_labels
from pupilmark_dataset.synthesis.eye_renderer import EyeIntensities, create_pixel_grid, render_eye, render_eyeball
from support.cli import invoke_pupilmark
from support.records import parse_records

PUPIL_SIZE_KEYS = ("pupil_diameter_px", "pupil_diameter_mm", "pupil_iris_ratio", "pupil")


@pytest.fixture(scope="module")
def eye_landmarker():
    return Landmarker(eye=True)


def render_close_up(pupil=30.0, iris=80.0, flattening=0j, pupil_intensity=0.08, center=110 + 75j):
    grid, intensities = create_pixel_grid(160, 240), EyeIntensities(0.6, 0.8, 0.35, pupil_intensity)
    eyeball = render_eyeball(
        grid,
        Ellipse(center, pupil, flattening),
        Ellipse(center, iris, flattening),
        intensities,
        np.random.default_rng(0),
    )
    offsets = (grid - center) / iris
    is_open = np.abs(offsets.imag) < 0.5 * (1 - (offsets.real / 1.2) ** 2)
    return cv2.GaussianBlur((255 * np.where(is_open, eyeball, intensities.skin)).astype(np.uint8), (0, 0), 0.7)


def test_ellipse_transform_matches_transformed_outline_points():
    rng = np.random.default_rng(0)
    for _ in range(50):
        first, second, angle = *rng.uniform(5, 50, 2), rng.uniform(-4, 4)
        ellipse = Ellipse.from_axes(complex(*rng.normal(0, 9, 2)), first, second, angle)
        phases = rng.uniform(0, 7, 9)
        outline = ellipse.center + (first * np.cos(phases) + 1j * second * np.sin(phases)) * cmath.rect(0.5, angle)
        factor, shift = complex(*rng.normal(size=2)), complex(*rng.normal(size=2))
        assert np.abs(ellipse.transform(factor, shift).to_unit_circle(outline * factor + shift)) == pytest.approx(
            1, abs=1e-5
        )


def test_edge_fit_corrects_the_ellipse_despite_a_glint():
    rng, grid = np.random.default_rng(0), create_pixel_grid(64, 64)
    for _ in range(50):
        truth = Ellipse(complex(*rng.uniform(28, 36, 2)), rng.uniform(14, 28), complex(*rng.normal(0, 0.1, 2)))
        inside, outside = (20, 110) if rng.random() < 0.7 else (200, 110)
        coverage = ((1 - np.abs(truth.to_unit_circle(grid))) * truth.major / 3 + 0.5).clip(0, 1)
        glint = np.abs(grid - truth.center - cmath.rect(truth.major / 2, rng.uniform(0, 7))) < 2
        image = np.where(glint, 255, outside + (inside - outside) * coverage).astype(np.uint8)
        initial = Ellipse(truth.center + cmath.rect(0.4, rng.uniform(0, 7)), truth.major + 0.8, truth.flattening + 0.02)
        ((fitted, contrast, *_),) = fit_pupil_edges(image, [0], [initial], [50])
        assert [fitted.center, fitted.major] == pytest.approx([truth.center, truth.major], abs=0.2)
        assert contrast == pytest.approx(90 / (max(inside, outside) + 8), abs=0.05)


def test_edge_fit_leaves_the_ellipse_unchanged_on_a_uniform_image():
    initial = Ellipse(32 + 31j, 20, 0.05 + 0j)
    (fit,) = fit_pupil_edges(np.full((64, 64), 90, np.uint8), [0], [initial], [40])
    assert (fit.ellipse, fit.contrast) == (initial, 0)


def test_mask_label_is_the_second_moment_ellipse(tmp_path):
    truth = Ellipse.from_axes(60.3 + 41.6j, 50, 30, 0.5)
    write_image(tmp_path / "a.jpg", np.zeros((100, 120), np.uint8))
    write_image(
        tmp_path / "a_pupil.png", (np.abs(truth.to_unit_circle(create_pixel_grid(100, 120))) < 1).astype(np.uint8)
    )
    label = read_labels(tmp_path)[0].pupil
    assert [label.center, label.major, label.minor] == pytest.approx([truth.center, 50, 30], abs=0.2)
    assert label.radians == pytest.approx(0.5, abs=0.02)


@pytest.fixture(scope="module", params=product([18, 30, 50], [0j, -0.3 + 0j]), ids=str)
def measurement(request, eye_landmarker):
    """The measured `eye` of a rendered close-up, with the true pupil `diameter` and `flattening`."""
    diameter, flattening = request.param
    eye = eye_landmarker.measure_eye(render_close_up(diameter, flattening=flattening))
    return SimpleNamespace(eye=eye, diameter=diameter, flattening=flattening)


def test_open_eye_is_accepted(measurement):
    assert measurement.eye["open"]
    assert measurement.eye["reason"] is None


def test_diameters_are_the_major_axes(measurement):
    assert measurement.eye["pupil_diameter_px"] == pytest.approx(measurement.diameter, rel=0.06)
    assert measurement.eye["iris_diameter_px"] == pytest.approx(80, rel=0.05)


def test_pupil_ellipse_matches_the_rendered_one(measurement):
    pupil = measurement.eye["pupil"]
    assert [pupil["x"], pupil["y"]] == pytest.approx([110, 75], abs=0.8)
    assert pupil["minor"] / pupil["major"] == pytest.approx(np.exp(-abs(measurement.flattening)), abs=0.08)


def test_diameter_in_millimeters_scales_with_iris_mm(eye_landmarker):
    default_eye = eye_landmarker.measure_eye(render_close_up())
    custom_eye = Landmarker(eye=True, iris_mm=10).measure_eye(render_close_up())
    assert default_eye["pupil_diameter_mm"] == pytest.approx(11.7 * default_eye["pupil_iris_ratio"], abs=0.002)
    assert custom_eye["pupil_diameter_mm"] == pytest.approx(10 * default_eye["pupil_iris_ratio"], abs=0.002)


def test_eye_without_a_visible_pupil_is_rejected(eye_landmarker):
    eye = eye_landmarker.measure_eye(render_close_up(pupil=0.1))
    assert eye["open"]
    assert eye["reason"] in ("low_contrast", "unclear")
    assert [eye[key] for key in PUPIL_SIZE_KEYS] == [None] * 4


def test_small_iris_is_rejected(eye_landmarker):
    downscaled = cv2.resize(render_close_up(), None, fx=0.2, fy=0.2, interpolation=cv2.INTER_AREA)
    assert eye_landmarker.measure_eye(downscaled)["reason"] == "too_small"


@pytest.fixture(scope="module")
def unmeasurable_results(eye_landmarker, portrait):
    """The results for closed eyes and for images that contain no eye."""
    rng = np.random.default_rng(5)
    closed_eyes = [pixels for pixels, truth in (render_eye(rng) for _ in range(200)) if truth.openness < 0.05]
    assert len(closed_eyes) > 20
    backgrounds = [
        np.zeros((1, 1), np.uint8),
        np.full((90, 90), 255, np.uint8),
        rng.integers(256, size=(99, 99), dtype=np.uint8),
        portrait[400:, :150],
    ]
    return [eye_landmarker.measure_eye(pixels) for pixels in closed_eyes + backgrounds]


def test_closed_or_absent_eye_has_no_pupil_size(unmeasurable_results):
    for eye in unmeasurable_results:
        assert eye["reason"]
        assert [eye[key] for key in PUPIL_SIZE_KEYS] == [None] * 4


def test_closed_or_absent_eye_is_rarely_reported_as_open(unmeasurable_results):
    assert np.mean([eye["open"] is True for eye in unmeasurable_results]) < 0.1


@pytest.fixture(scope="module")
def face_image():
    return next(render_reflex_frames(SyntheticReflex(baseline_mm=5)))


@pytest.fixture(scope="module")
def measured_face(face_image):
    (face,) = Landmarker(pupils=True).detect(face_image)
    return face


@pytest.mark.parametrize("side", ["right", "left"])
def test_pupil_diameter_is_measured_in_a_face(measured_face, side):
    assert measured_face.eyes[side]["pupil_diameter_mm"] == pytest.approx(5, rel=0.06)


@pytest.mark.parametrize("side", ["right", "left"])
def test_pupil_landmark_is_the_ellipse_center(measured_face, side):
    pupil = measured_face.eyes[side]["pupil"]
    assert measured_face[f"{side}_pupil"] == pytest.approx([pupil["x"], pupil["y"]], abs=0.001)


def test_mirror_swaps_the_eye_measurements(measured_face, face_image):
    assert Landmarker(pupils=True, mirror=True).detect(face_image)[0].eyes["left"] == measured_face.eyes["right"]


def test_eyes_have_no_measurements_by_default(landmarker, face_image):
    assert landmarker.detect(face_image)[0].eyes["right"].keys() == {"open", "openness"}


def test_draw_faces_draws_measured_ellipses(measured_face, landmarker, face_image):
    assert (draw_faces(face_image, [measured_face]) != draw_faces(face_image, landmarker.detect(face_image))).any()


@pytest.fixture(scope="module", params=["--pupils", "--eye"])
def run_outputs(request, face_image, tmp_path_factory):
    """One eye's JSON fields and CSV row from `pupilmark run`, and the CSV run's standard error."""
    option, directory = request.param, tmp_path_factory.mktemp("records")
    is_close_up, image_path, csv_path = option == "--eye", directory / "image.png", directory / "records.csv"
    write_image(image_path, render_close_up() if is_close_up else face_image)
    (record,) = parse_records(invoke_pupilmark("run", image_path, option, "--draw", directory / "annotated").stdout)
    stderr = invoke_pupilmark("run", image_path, option, "--out", csv_path).stderr
    (row,) = csv.DictReader(csv_path.read_text().splitlines())
    eye, prefix = (record["eye"], "eye_") if is_close_up else (record["faces"][0]["eyes"]["left"], "left_eye_")
    return SimpleNamespace(eye=eye, row=row, column_prefix=prefix, stderr=stderr)


def test_csv_measurements_match_json(run_outputs):
    eye, row, prefix = run_outputs.eye, run_outputs.row, run_outputs.column_prefix
    assert float(row[f"{prefix}pupil_diameter_px"]) == eye["pupil_diameter_px"] > 10
    assert float(row[f"{prefix}iris_minor"]) == eye["iris"]["minor"]


def test_csv_row_has_one_cell_per_column(run_outputs):
    assert None not in (*run_outputs.row, *run_outputs.row.values())


def test_run_summary_reports_measured_pupils(run_outputs):
    assert "measured" in run_outputs.stderr


def test_detect_raises_in_close_up_mode(eye_landmarker, face_image):
    with pytest.raises(PupilmarkError, match="call measure_eye"):
        eye_landmarker.detect(face_image)


def test_measure_eye_raises_in_face_mode(landmarker, face_image):
    with pytest.raises(PupilmarkError, match="eye=True"):
        landmarker.measure_eye(face_image)


def test_eval_scores_close_ups(close_up_directory):
    assert "infrared    16" in invoke_pupilmark("eval", close_up_directory).stdout
