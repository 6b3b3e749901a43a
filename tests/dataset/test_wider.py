"""WIDER FACE's label.txt."""

import shutil

import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.geometry.schema import LANDMARK_INDEX
from pupilmark_dataset.loading import find_labels, read_faces
from support.paths import PORTRAIT

FACE_ROW = "160 100 200 240 220 190 0.0 305 188 0.0 265 230 0.0 230 275 0.0 300 275 0.0 0.9"
BOX_ONLY_ROW = "10 20 50 60 " + "-1.0 " * 15 + "0.5"
SMALL_FACE_ROW = "400 20 20 24 405 28 1 415 28 1 410 33 1 406 38 1 414 38 1 0.5"


def write_labels(directory, *lines):
    (directory / "images/event").mkdir(parents=True)
    shutil.copy(PORTRAIT, directory / "images/event/a.jpg")
    (directory / "label.txt").write_text("\n".join(lines))
    return directory


def test_face_has_five_points_and_every_box_of_its_image(tmp_path):
    (face,) = read_faces(write_labels(tmp_path, "# event/a.jpg", BOX_ONLY_ROW, FACE_ROW, SMALL_FACE_ROW, "1 2 3 4"))
    assert face.points[LANDMARK_INDEX["nose_tip"]] == 265 + 230j
    assert np.isfinite(face.points).sum() == 5
    assert face.scene_boxes[:, 0].tolist() == [10, 160, 400, 1]


def test_absent_images_are_skipped_and_counted(tmp_path, caplog):
    assert len(read_faces(write_labels(tmp_path, "# event/b.jpg", FACE_ROW, "# event/a.jpg", FACE_ROW))) == 1
    assert "skipped 1 of 2" in caplog.text


def test_truncated_row_is_reported_with_its_line(tmp_path):
    with pytest.raises(PupilmarkError, match="line 2: 19 values where 20"):
        read_faces(write_labels(tmp_path, "# event/a.jpg", FACE_ROW.removesuffix(" 0.9")))


def test_label_file_of_another_tool_is_ignored(tmp_path):
    assert find_labels(write_labels(tmp_path, "# classes", "cat", "dog")) == []
