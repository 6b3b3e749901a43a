"""The readers of the public face datasets."""

import shutil

import numpy as np
import pytest

from pupilmark import NAMES, PupilmarkError
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import LANDMARK_INDEX, PUPIL_INDICES
from pupilmark_dataset.loading import read_faces, read_training_faces
from support.paths import PORTRAIT

COORDINATES = np.random.default_rng(0).uniform(50, 400, (189, 2)).round(2)
POINTS = xy_to_points(COORDINATES)


def format_rows(points, separator=" "):
    return "".join(separator.join(map(str, point)) + "\n" for point in points)


MUCT_HEADER = ",".join(["name", "tag", *(f"{axis}{n:02}" for n in range(76) for axis in "xy")]) + "\n"
PUPIL_TABLE = (
    "image;right_pupil_x;right_pupil_y;left_pupil_x;left_pupil_y\na b.jpg;{0.real};{0.imag};{1.real};{1.imag}\n"
)
FILES = {
    "a b.pts": "version: 1\nn_points: 68\n{\n" + format_rows(COORDINATES[:68]) + "}\n",
    "a b.eye": "#LX\tLY\tRX\tRY\n" + format_rows([COORDINATES[:2].ravel()], "\t"),
    "a b.tem": "189\n" + format_rows(COORDINATES, "\t") + "44\n0\n",
    "muct76-opencv.csv": MUCT_HEADER + "a b,0," + format_rows([COORDINATES[:76].ravel()], ","),
    "training.txt": " a b.jpg " + format_rows([[*COORDINATES[:5].T.ravel(), 1, 2, 2, 3]]) + " ",
    "list_98pt_rect_attr_test.txt": format_rows([[*COORDINATES[:98].ravel(), *range(10), "a b.jpg"]]),
}


@pytest.fixture
def load_label_file(tmp_path):
    shutil.copy(PORTRAIT, tmp_path / "a b.JPG")

    def load_label_file(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_faces(tmp_path)

    return load_label_file


@pytest.mark.parametrize(
    ("name", "landmark", "expected", "supervised_count"),
    [
        ("a b.pts", "right_eye_upper", POINTS[37:39].mean() - (1 + 1j), 15),
        ("a b.eye", "left_pupil", POINTS[0], 2),
        ("a b.tem", "mouth_left", POINTS[93], 4),
        ("muct76-opencv.csv", "right_pupil", POINTS[31], 4),
        ("training.txt", "mouth_right", POINTS[3] - (1 + 1j), 2),
        ("list_98pt_rect_attr_test.txt", "left_pupil", POINTS[97], 17),
    ],
)
def test_dataset_points_map_to_the_landmarks(load_label_file, name, landmark, expected, supervised_count):
    (face,) = load_label_file(name, FILES[name])
    assert face.points[LANDMARK_INDEX[landmark]] == pytest.approx(expected)
    assert face.supervised_mask[LANDMARK_INDEX[landmark]]
    assert face.supervised_mask.sum() == supervised_count


@pytest.mark.parametrize("name", ["a b.pts", "training.txt"])
def test_eye_center_is_not_a_pupil_label(load_label_file, name):
    assert not load_label_file(name, FILES[name])[0].supervised_mask[PUPIL_INDICES].any()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: text.upper(),
        lambda text: text.replace(",", ";").replace(".", ",").replace(",jpg", ".jpg"),
    ],
)
def test_file_format_variants_give_the_same_points(load_label_file, name, reformat):
    assert np.array_equal(
        load_label_file(name, reformat(FILES[name]))[0].points,
        load_label_file(name, FILES[name])[0].points,
        equal_nan=True,
    )


def test_pts_header_is_optional(load_label_file):
    assert load_label_file("a b.pts", format_rows(COORDINATES[:68]))[0].points[0] == POINTS[17] - (1 + 1j)


def test_table_title_and_empty_rows_are_ignored(load_label_file):
    (face,) = load_label_file("muct76-opencv.csv", "My labels,,\n" + FILES["muct76-opencv.csv"] + ",,,\n")
    assert face.points[12] == POINTS[31]


def test_columns_are_found_by_name(load_label_file):
    shuffled = "".join(
        ",".join(["note", *line.split(",")[::-1]]) + "\n" for line in FILES["muct76-opencv.csv"].splitlines()
    )
    assert load_label_file("muct76-opencv.csv", shuffled)[0].points[12] == POINTS[31]


def test_pupil_table_adds_pupils_to_a_dataset_that_has_none(load_label_file):
    right, left = load_label_file("a b.pts", FILES["a b.pts"])[0].points[PUPIL_INDICES].round()
    (face,) = load_label_file("Pupils.csv", PUPIL_TABLE.format(right, left))
    assert face.supervised_mask.all()
    assert face.points[PUPIL_INDICES].tolist() == [right, left]


def test_pupil_table_with_swapped_pupils_is_an_error(load_label_file):
    right, left = load_label_file("a b.pts", FILES["a b.pts"])[0].points[PUPIL_INDICES].round()
    with pytest.raises(PupilmarkError, match=r"line 2: .*the subject's own right"):
        load_label_file("Pupils.csv", PUPIL_TABLE.format(left, right))


def test_occluded_muct_point_is_missing(load_label_file):
    coordinates = COORDINATES[:76].copy()
    coordinates[31] = 0
    (face,) = load_label_file("muct76-opencv.csv", MUCT_HEADER + "a b,0," + format_rows([coordinates.ravel()], ","))
    assert [name for name, is_supervised in zip(NAMES, face.supervised_mask, strict=True) if is_supervised] == [
        "left_pupil",
        "mouth_right",
        "mouth_left",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a b.pts", format_rows(COORDINATES[:60]), "60 points where 68"),
        ("a b.pts", format_rows(COORDINATES[:4]) + "12 nan\n", "line 5: 'nan' where a number"),
        ("a b.pts", bytes(range(256)), "cannot be read as text"),
        ("a b.pts", "5 5\n" * 68, "both eyes"),
        ("other.pts", FILES["a b.pts"], "0 images of the same name"),
        ("muct76-opencv.csv", MUCT_HEADER + "a b,0,1,2\n", "line 2: 4 values under 154"),
        ("training.txt", FILES["training.txt"].replace("a b", "c"), "no image found"),
    ],
)
def test_invalid_file_error_names_the_file_and_cause(load_label_file, name, text, message):
    with pytest.raises(PupilmarkError, match=f"{name}.*{message}"):
        load_label_file(name, text)


@pytest.mark.parametrize("name", FILES)
def test_corrupted_file_gives_a_valid_face_or_a_one_line_error(load_label_file, name):
    rng = np.random.default_rng(0)
    for _ in range(60):
        text, offset = FILES[name], rng.integers(len(FILES[name]))
        try:
            faces = load_label_file(
                name,
                text[:offset] + rng.choice(["", "x", "\n", '"', "\0", " ", "-"]) + text[offset + rng.integers(40) :],
            )
        except PupilmarkError as error:
            assert name in str(error)
            assert "\n" not in str(error)
        else:
            assert np.isfinite(faces[0].points[faces[0].supervised_mask]).all()


def test_rows_without_an_image_are_reported(load_label_file, caplog):
    assert len(load_label_file("training.txt", FILES["training.txt"] + FILES["training.txt"].replace("a b", "c"))) == 1
    assert "skipped 1 rows" in caplog.text


def test_test_set_is_excluded_from_training(labeled_directory, tmp_path, caplog):
    for name in ("trainset", "testset"):
        shutil.copytree(labeled_directory / "pts", tmp_path / name)
    assert {face.image.parent.name for face in read_training_faces(tmp_path)} == {"trainset"}
    assert "skipped 10 labels" in caplog.text


def test_training_on_only_a_test_set_is_an_error(labeled_directory, tmp_path):
    shutil.copytree(labeled_directory / "pts", tmp_path / "testset")
    with pytest.raises(PupilmarkError, match="only a test set"):
        read_training_faces(tmp_path / "testset")
