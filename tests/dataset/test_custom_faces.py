"""Users' labels as CSV tables and COCO keypoints."""

import json
import shutil

import numpy as np
import pytest

from pupilmark import NAMES, PupilmarkError, read_image
from pupilmark.geometry.schema import LANDMARK_INDEX, PUPIL_INDICES
from pupilmark_dataset.five_points import get_five_point_labels
from pupilmark_dataset.loading import read_faces
from support.cli import get_error_line, invoke_pupilmark
from support.paths import PORTRAIT

TABLE = """image,right_pupil_x,right_pupil_y,left_pupil_x,left_pupil_y,nose_tip_x,nose_tip_y
images/a b.jpg,220.5,190.25,300.5,188.5,260,230
images/c.jpg,221.5,191.25,,,261,231
"""
COCO = {
    "images": [{"id": 7, "file_name": "images/a b.jpg"}, {"id": 8, "file_name": "images/c.jpg"}],
    "categories": [{"id": 1, "name": "face", "keypoints": ["right_pupil", "Left Pupil", "nose", "chin"]}],
    "annotations": [
        {"image_id": 7, "category_id": 1, "keypoints": [220.5, 190.25, 2, 300.5, 188.5, 1, 260, 230, 2, 9, 9, 2]},
        {"image_id": 8, "category_id": 1, "keypoints": [221.5, 191.25, 2, 0, 0, 0, 261, 231, 2, 9, 9, 2]},
    ],
}


@pytest.fixture
def load_label_file(tmp_path):
    (tmp_path / "set/images").mkdir(parents=True)
    for name in ("a b.JPG", "c.jpg"):
        shutil.copy(PORTRAIT, tmp_path / "set/images" / name)

    def load_label_file(text, name="labels.csv"):
        (tmp_path / "set" / name).write_bytes(text.encode())
        return read_faces(tmp_path / "set")

    return load_label_file


def stack_points(faces):
    return np.array([face.points for face in faces])


def test_table_columns_are_read_by_landmark_name(load_label_file):
    face = load_label_file(TABLE)[0]
    assert face.points[PUPIL_INDICES].tolist() == [220.5 + 190.25j, 300.5 + 188.5j]
    assert face.supervised_mask.sum() == 3


def test_empty_cells_are_unsupervised_points(load_label_file):
    assert [NAMES[index] for index in load_label_file(TABLE)[1].supervised_mask.nonzero()[0]] == [
        "right_pupil",
        "nose_tip",
    ]


def test_pupil_distance_is_estimated_if_a_pupil_is_missing(load_label_file):
    assert 50 < load_label_file(TABLE)[1].pupil_distance < 100


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
        lambda text: text.replace(",", "\t").replace("/", "\\"),
        lambda text: "My faces,,\n\n" + text.upper().replace("\n", "\n,,\n"),
        lambda text: text.replace("_", " ").replace(",,,", ",NA,NA,"),
        lambda text: text.replace("images/", "C:\\Users\\me\\set\\images\\"),
        lambda text: text.replace("images/", "../set/./images/"),
    ],
)
def test_table_format_variants_give_the_same_points(load_label_file, reformat):
    assert np.array_equal(
        stack_points(load_label_file(reformat(TABLE))), stack_points(load_label_file(TABLE)), equal_nan=True
    )


def test_coco_gives_the_same_points_as_a_table(load_label_file):
    faces = load_label_file(json.dumps(COCO), "coco.json")
    assert np.array_equal(stack_points(faces), stack_points(load_label_file(TABLE)[2:]), equal_nan=True)


def test_unknown_coco_keypoint_is_named_in_a_warning(load_label_file, caplog):
    load_label_file(json.dumps(COCO), "coco.json")
    assert "chin" in caplog.text


def test_eye_center_supervises_five_point_models_but_not_the_pupil(load_label_file):
    face = load_label_file(TABLE.replace("pupil", "eye"))[0]
    assert not face.supervised_mask[PUPIL_INDICES].any()
    assert get_five_point_labels(face)[1].tolist() == [True, True, True, False, False]
    assert face.supervised_mask[LANDMARK_INDEX["nose_tip"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("nose_tip", "nose_tp"), "line 1: nose_tp is not a landmark"),
        (TABLE.replace("nose_tip_y", "note"), "line 1: 0 columns called nose_tip_y"),
        (TABLE.replace("image", "name"), "line 1: no column called image"),
        (TABLE.replace("188.5", ""), "line 2: left_pupil has only one coordinate"),
        (TABLE.replace("261", "two"), "line 3: 'two' where a number"),
        (TABLE.replace("220.5", "220,5"), "line 2: 8 values under 7 columns"),
        (TABLE.replace("right", "R").replace("left", "right").replace("R_", "left_"), "left and right swapped"),
        (TABLE.splitlines()[0] + "\nimages/c.jpg,0.4,0.3,0.6,0.3,0.5,0.5", "line 2: .*expected pixels"),
    ],
)
def test_invalid_table_error_names_the_line_and_cause(load_label_file, text, message):
    with pytest.raises(PupilmarkError, match=f"labels.csv.*{message}"):
        load_label_file(text)


def test_invalid_coco_error_names_the_annotation(load_label_file):
    with pytest.raises(PupilmarkError, match=r"coco\.json, annotation 2: 11 values for 4 keypoints"):
        load_label_file(json.dumps(COCO).replace("221.5, ", ""), "coco.json")


def test_table_without_landmark_columns_is_skipped_with_a_warning(load_label_file, caplog):
    load_label_file(TABLE)
    assert len(load_label_file("a,b\n1,2\n", "notes.csv")) == 2
    assert "notes.csv: skipped" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("images/missing.jpg,1,1,50,1,,", "the first at line 4"),
        ("images/c.jpg,5,5", "1 faces with fewer than two points"),
    ],
)
def test_unusable_row_is_skipped_with_a_warning(load_label_file, caplog, row, message):
    assert len(load_label_file(f"{TABLE}{row}\n")) == 2
    assert message in caplog.text


@pytest.mark.parametrize(("name", "text"), [("labels.csv", TABLE), ("coco.json", json.dumps(COCO, indent=1))])
def test_corrupted_file_gives_valid_faces_or_a_one_line_error(load_label_file, name, text):
    rng = np.random.default_rng(0)
    for offset in rng.integers(len(text), size=150):
        try:
            faces = load_label_file(
                text[:offset] + rng.choice(["", "x", "\n", '"', ",", "-", "9e99"]) + text[offset + rng.integers(9) :],
                name,
            )
        except PupilmarkError as error:
            assert "\n" not in str(error)
        else:
            assert all(np.isfinite(face.points[face.supervised_mask]).all() for face in faces)
            assert all(face.pupil_distance > 0 for face in faces)


def test_data_command_counts_labels_and_landmarks(load_label_file, tmp_path):
    load_label_file(TABLE.replace("260,230", "260,2300"))
    invoke_pupilmark("data", tmp_path / "set", "--json", tmp_path / "a.json")
    contents, _, landmarks = json.loads((tmp_path / "a.json").read_text())["tables"]
    assert contents["rows"] == [["training faces", 2, 2, 2]]
    assert ["left_pupil", 1, 0, 1, 0] in landmarks["rows"]
    assert ["nose_tip", 2, 0, 0, 1] in landmarks["rows"]


def test_data_command_draws_labels(load_label_file, tmp_path):
    load_label_file(TABLE)
    invoke_pupilmark("data", tmp_path / "set", "--draw", tmp_path / "drawn")
    drawn = read_image(tmp_path / "drawn/c.jpg").astype(int)
    assert (drawn[..., 1] - drawn[..., 0] > 100).any()


def test_data_command_rejects_a_draw_directory_inside_the_dataset(load_label_file, tmp_path):
    load_label_file(TABLE)
    result = invoke_pupilmark("data", tmp_path / "set", "--draw", tmp_path / "set/x", status=1)
    assert "inside the dataset" in get_error_line(result)
