"""Close-ups as cameras give them: faint, pink, rotated, paired, blinking and interrupted."""

import cmath

import numpy as np
import pytest

from pupilmark import Landmarker, PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark_dataset.synthesis.occluders import render_fingers
from support.eyes import IRIS_PX, PUPIL_MM, PUPIL_PX, draw_eye

FAINT_IRIS_LEVEL = 199


@pytest.fixture(scope="module")
def eye_landmarker():
    return Landmarker(eye=True)


@pytest.fixture(scope="module")
def two_eyes():
    return np.hstack([draw_eye(28), draw_eye(46, seed=1)])


def measure_video(landmarker, frames):
    """Return the list of eyes in each of `frames`, at 30 fps."""
    landmarker.reset()
    return [landmarker.measure_eyes(frame, index / 30) for index, frame in enumerate(frames)]


def list_diameters(eyes):
    return [eye["pupil_diameter_px"] for eye in eyes]


def test_visible_limbus_gives_millimeters(eye_landmarker):
    eye = eye_landmarker.measure_eye(draw_eye())
    assert eye["pupil_diameter_mm"] == pytest.approx(PUPIL_MM, rel=0.02)
    assert eye["mm_reason"] is None
    assert 0.8 < eye["mm_confidence"] <= eye["confidence"]


def test_invisible_limbus_gives_pixels_and_no_millimeters(eye_landmarker):
    eye = eye_landmarker.measure_eye(draw_eye(iris_level=FAINT_IRIS_LEVEL))
    assert eye["pupil_diameter_px"] == pytest.approx(PUPIL_PX, rel=0.02)
    assert (eye["reason"], eye["mm_reason"], eye["mm_confidence"]) == (None, "no_iris_edge", 0)
    assert [eye[key] for key in ("pupil_diameter_mm", "pupil_iris_ratio", "iris_diameter_px", "iris")] == [None] * 4


@pytest.mark.parametrize("iris_level", [110, FAINT_IRIS_LEVEL])
def test_mm_per_pixel_scales_the_pupil_whatever_the_iris(iris_level):
    eye = Landmarker(eye=True, mm_per_pixel=0.1).measure_eye(draw_eye(iris_level=iris_level))
    assert eye["pupil_diameter_mm"] == pytest.approx(0.1 * eye["pupil_diameter_px"], abs=0.001)
    assert (eye["mm_reason"], eye["mm_confidence"]) == (None, eye["confidence"])


def test_pink_infrared_is_measured_in_an_unsaturated_channel(eye_landmarker):
    pink = (draw_eye()[..., None] * [0.15, 0.7, 0.5] + [225, 20, 110]).clip(0, 255).astype(np.uint8)
    assert eye_landmarker.measure_eye(pink)["pupil_diameter_mm"] == pytest.approx(PUPIL_MM, rel=0.02)


@pytest.mark.parametrize("degrees", [40, 90, 180, 270])
def test_rotated_camera_gives_the_same_millimeters(eye_landmarker, degrees):
    crop = Crop.from_box(0, 0, 240, 180).transform(factor=cmath.rect(1, np.radians(degrees)))
    eye = eye_landmarker.measure_eye(crop.extract(draw_eye(iris_level=170), 210))
    assert eye["pupil_diameter_mm"] == pytest.approx(PUPIL_MM, rel=0.03)


@pytest.mark.parametrize("options", [{"pupil_level": 230}, {"glint": 0.2}], ids=["bright pupil", "glint on the edge"])
def test_illumination_does_not_change_the_diameter(eye_landmarker, options):
    assert eye_landmarker.measure_eye(draw_eye(**options))["pupil_diameter_px"] == pytest.approx(PUPIL_PX, rel=0.02)


def test_single_eye_gives_one_result(eye_landmarker):
    assert len(eye_landmarker.measure_eyes(draw_eye())) == 1


def test_both_eyes_of_a_goggle_are_measured_from_left_to_right(eye_landmarker, two_eyes):
    assert list_diameters(eye_landmarker.measure_eyes(two_eyes)) == pytest.approx([28, 46], rel=0.02)


def test_stacked_eyes_are_measured_from_top_to_bottom(eye_landmarker):
    eyes = eye_landmarker.measure_eyes(np.vstack([draw_eye(46), draw_eye(28)]))
    assert list_diameters(eyes) == pytest.approx([46, 28], rel=0.02)


def test_mirror_swaps_the_eyes_of_a_goggle(two_eyes):
    eyes = Landmarker(eye=True, mirror=True).measure_eyes(two_eyes)
    assert list_diameters(eyes) == pytest.approx([46, 28], rel=0.02)


@pytest.mark.parametrize(("left", "expected_px"), [(0, 28), (240, 46)])
def test_box_selects_one_eye(two_eyes, left, expected_px):
    eyes = Landmarker(eye=True, box=(left, 0, 240, 180)).measure_eyes(two_eyes)
    assert list_diameters(eyes) == pytest.approx([expected_px], rel=0.02)


def test_box_outside_the_image_raises():
    with pytest.raises(PupilmarkError, match="outside the 240x180 image"):
        Landmarker(eye=True, box=(900, 0, 50, 50)).measure_eye(draw_eye())


def test_covered_eye_of_a_goggle_keeps_its_index(eye_landmarker, two_eyes):
    covered = two_eyes.copy()
    covered[:, :240] = 0
    _, (first, second), _ = measure_video(eye_landmarker, [two_eyes, covered, two_eyes])
    assert (first["open"], first["reason"]) == (None, "not_visible")
    assert second["pupil_diameter_px"] == pytest.approx(46, rel=0.02)


def test_second_eye_is_found_after_it_is_uncovered(eye_landmarker, two_eyes):
    covered = two_eyes.copy()
    covered[:, :240] = 0
    eyes = measure_video(eye_landmarker, [covered, *[two_eyes] * 3])[-1]
    assert list_diameters(eyes) == pytest.approx([28, 46], rel=0.02)


@pytest.mark.parametrize(
    "frame",
    [np.zeros((180, 240), np.uint8), render_fingers(240, np.random.default_rng(0))[:180]],
    ids=["black frame", "hand"],
)
def test_hidden_eye_is_a_gap_and_not_a_blink(eye_landmarker, frame):
    _, (hidden,), (after,) = measure_video(eye_landmarker, [draw_eye(), frame, draw_eye()])
    assert (hidden["open"], hidden["openness"], hidden["reason"]) == (None, None, "not_visible")
    assert after["reason"] is None


@pytest.fixture(scope="module")
def blink_eyes(eye_landmarker):
    lid_heights = [0.45, 0.45, 0.2, 0, -0.25, -0.5, -0.5, -0.3, -0.1, 0, 0.05, 0.1, 0.2, 0.35, 0.45]
    frames = [draw_eye(upper_lid=height, seed=seed) for seed, height in enumerate(lid_heights)]
    return [(height, eye) for height, (eye,) in zip(lid_heights, measure_video(eye_landmarker, frames), strict=True)]


def test_blink_is_reported_as_closed(blink_eyes):
    assert [eye["open"] for height, eye in blink_eyes if height == -0.5] == [False, False]


def test_pupil_under_a_lid_has_no_size(blink_eyes):
    assert {eye["pupil_diameter_px"] for height, eye in blink_eyes if height < PUPIL_PX / IRIS_PX / 2} == {None}


def test_pupil_is_measured_after_a_blink(blink_eyes):
    assert blink_eyes[-1][1]["pupil_diameter_mm"] == pytest.approx(PUPIL_MM, rel=0.02)


def test_scale_persists_while_the_limbus_fades(eye_landmarker):
    frames = [draw_eye(iris_level=110 if index < 6 else FAINT_IRIS_LEVEL, seed=index) for index in range(10)]
    millimeters = [eye["pupil_diameter_mm"] for (eye,) in measure_video(eye_landmarker, frames)]
    assert millimeters == pytest.approx([PUPIL_MM] * 10, rel=0.02)


def test_scale_follows_an_approaching_camera(eye_landmarker):
    frames = [draw_eye(zoom=1.005**index, seed=index) for index in range(30)]
    millimeters = [eye["pupil_diameter_mm"] for (eye,) in measure_video(eye_landmarker, frames)]
    assert millimeters == pytest.approx([PUPIL_MM] * 30, rel=0.03)
