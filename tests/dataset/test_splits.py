"""Classification of labels as test or training data."""

import cv2
import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.geometry.points import points_to_xy
from pupilmark.imaging.image_io import write_image
from pupilmark_calib.calibration_data import generate_calibration_inputs
from pupilmark_dataset.loading import read_labels, read_training_sets, select_test_labels
from support.label_files import FACE_POINTS, TABLE_HEADER, write_coco, write_images, write_pts, write_table, write_tem


def get_splits(directory):
    return {label.image.name: label.is_test for label in read_labels(directory)}


def write_eye(image, size=200):
    image.parent.mkdir(parents=True, exist_ok=True)
    mask = cv2.circle(np.zeros((size, size), np.uint8), (50, 50), 20, 255, -1)
    write_image(image, 255 - mask)
    write_image(image.with_name(f"{image.stem}_pupil.png"), mask)


@pytest.mark.parametrize(
    ("name", "is_test"),
    [(name, True) for name in ("test", "TestSet", "Test Set", "testing", "test2017", "WIDER_test", "held-out")]
    + [(name, False) for name in ("train", "valid", "latest", "contest", "testimonials", "train_test")],
)
def test_directory_name_decides_the_split(tmp_path, name, is_test):
    write_images(tmp_path, f"{name}/ann/a.jpg")
    write_table(tmp_path / "labels.csv", f"{name}/ann/a.jpg")
    assert get_splits(tmp_path) == {"a.jpg": is_test}


@pytest.mark.parametrize(
    "write_label",
    [
        lambda image: write_table(image.with_name("labels.csv"), image.name),
        lambda image: write_coco(image.with_name("labels.json"), {image.name: FACE_POINTS}),
        lambda image: write_pts(image.with_suffix(".pts"), points_to_xy(FACE_POINTS)),
        lambda image: write_tem(image.with_suffix(".tem"), points_to_xy(FACE_POINTS)),
        lambda image: image.with_name("training.txt").write_text(f"{image.name} 1 9 5 2 8 1 1 5 9 9 1 1 1 1"),
        write_eye,
    ],
)
def test_every_reader_applies_the_split_rule_at_any_depth(tmp_path, write_label):
    for name in ("train/ann/a.jpg", "Test/ben/day 1/b.jpg"):
        write_images(tmp_path, name)
        write_label(tmp_path / name)
    assert get_splits(tmp_path) == {"a.jpg": False, "b.jpg": True}


@pytest.mark.parametrize(
    ("root", "image", "is_test"),
    [
        ("testset", "a.jpg", True),
        ("Test", "ann/a.jpg", True),
        ("test", "train/a.jpg", False),
        ("camera-test", "a.jpg", False),
        ("test/faces", "a.jpg", False),
    ],
)
def test_root_counts_only_if_its_whole_name_means_test_data(tmp_path, root, image, is_test):
    write_images(tmp_path / root, image)
    write_table(tmp_path / root / "labels.csv", image)
    assert get_splits(tmp_path / root) == {"a.jpg": is_test}


def test_image_name_does_not_decide_the_split(tmp_path):
    write_images(tmp_path, "test_1.jpg")
    write_pts(tmp_path / "test_1.pts", points_to_xy(FACE_POINTS))
    assert get_splits(tmp_path) == {"test_1.jpg": False}


def test_split_column_decides_the_split(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    (tmp_path / "labels.csv").write_text(f"{TABLE_HEADER},Split\na.jpg,1,9,50,9,train\nb.jpg,1,9,50,9,Test")
    assert get_splits(tmp_path) == {"a.jpg": False, "b.jpg": True}


def test_image_in_both_splits_is_an_error(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_table(tmp_path / "labels.csv", "a.jpg", "b.jpg")
    write_table(tmp_path / "labels_test.csv", "b.jpg")
    with pytest.raises(PupilmarkError, match=r"b\.jpg: has both training and test labels"):
        read_labels(tmp_path)


def test_training_link_to_a_test_image_is_an_error(tmp_path):
    write_images(tmp_path, "test/a.jpg")
    (tmp_path / "link.jpg").symlink_to(tmp_path / "test/a.jpg")
    write_table(tmp_path / "labels.csv", "link.jpg", "test/a.jpg")
    with pytest.raises(PupilmarkError, match=r"link\.jpg: has both"):
        read_labels(tmp_path)


def test_image_that_is_test_data_under_another_root_is_an_error(tmp_path):
    write_images(tmp_path, "a.jpg", "test/ben/b.jpg")
    write_table(tmp_path / "labels.csv", "a.jpg")
    write_table(tmp_path / "test/ben/labels.csv", "b.jpg")
    with pytest.raises(PupilmarkError, match=r"b\.jpg: has both"):
        read_training_sets([tmp_path, tmp_path / "test/ben"])


def test_scoring_training_labels_logs_a_warning(tmp_path, caplog):
    write_images(tmp_path, "a.jpg")
    write_table(tmp_path / "labels.csv", "a.jpg")
    assert len(select_test_labels(read_labels(tmp_path))) == 1
    assert "scoring 1 training labels" in caplog.text


@pytest.mark.parametrize(
    ("name", "size", "is_test"),
    [
        ("4_Left_3.jpg", 200, True),
        ("4_Left_3.jpg", 240, False),
        ("12_Left_3.jpg", 200, False),
        ("4_left_3.png", 200, False),
    ],
)
def test_public_infrared_split_applies_only_to_that_set(tmp_path, name, size, is_test):
    write_eye(tmp_path / name, size)
    assert get_splits(tmp_path) == {name: is_test}


def test_calibration_skips_unlabeled_images_in_test_directories(tmp_path):
    write_images(tmp_path, "train/a.jpg", "test/ben/b.jpg")
    assert len(list(generate_calibration_inputs(str(tmp_path), lambda frame: {"landmarks": frame}, 10))) == 1


@pytest.mark.parametrize("pattern", ["", "*.png"])
def test_verification_skips_pupil_masks(tmp_path, pattern):
    write_eye(tmp_path / "a.png")
    (inputs,) = generate_calibration_inputs(
        str(tmp_path / pattern), lambda frame: {"eye": frame}, 10, allow_test_sets=True
    )
    assert inputs["eye"].mean() > 128
