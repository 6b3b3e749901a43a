"""Schema files, labels in other schemas than the default, and the fit of a mean shape."""

import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, FACE_TEMPLATE, LANDMARK_INDEX, NAMES
from pupilmark_dataset.loading import find_test_images, read_faces
from pupilmark_dataset.mean_shape import fit_mean_shape
from pupilmark_dataset.schema_conversion import to_default_points
from pupilmark_dataset.schema_files import load_schema
from support.label_files import FACE_POINTS, write_coco, write_images
from support.manual import get_page_text, list_code_blocks

IBUG_SCHEMA, WFLW_SCHEMA = load_schema("ibug68"), load_schema("wflw98")
EAR_SHAPE = {"right_ear": -1.2 + 0.4j, "chin": 1.8j, "left_ear": 1.2 + 0.4j}
EYE_SHAPE = {"right_pupil": -0.5, "left_pupil": 0.5}


def write_schema(directory, text):
    (directory / "mine.toml").write_text(text)
    return load_schema(str(directory / "mine.toml"))


def to_pixels(shape):
    return 80 * np.asarray(shape) + 260 + 190j


def write_point_file(directory, points):
    write_images(directory, "a.jpg")
    (directory / "a.pts").write_text("".join(f"{point.real + 1} {point.imag + 1}\n" for point in points))


def write_point_table(directory, points_by_name):
    write_images(directory, "a.jpg")
    header = ",".join(f"{name}_{axis}" for name in points_by_name for axis in "xy")
    row = ",".join(f"{point.real},{point.imag}" for point in points_by_name.values())
    (directory / "labels.csv").write_text(f"image,{header}\na.jpg,{row}\n")


def fit_shape(directory, shape, extra_text=""):
    write_point_table(directory, {name: to_pixels(point) for name, point in shape.items()})
    return fit_mean_shape(read_faces(directory, write_schema(directory, f"points = {list(shape)}\n{extra_text}")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "missing required field `points`"),
        ("points = ['a']", "1 names; expected 2 to 256"),
        ("points = ['a', 'a']", "points has a more than once"),
        ("points = ['a', '=B']", "'=B'; expected lowercase words"),
        ("points = ['a', 'box']", "'box', which names other columns"),
        ("points = ['a', 'b']\nmirror = []", "unknown field `mirror`"),
        ("points = ['a', 'b']\nmirror_pairs = [['a', 'c']]", "mirror_pairs has 'c', which is not in points"),
        ("points = ['a', 'b']\nroles = {ear = 'a'}", "roles has ear"),
        ("points = ['a', 'b']\nroles = {right_pupil = 'a', left_pupil = 'b'}", "add them to mirror_pairs"),
        ("points = ['a', 'b']\nmean_shape = {a = [0, 0]}", "mean_shape has no valid b"),
        ("points = ['a', 'b']\nmean_shape = {a = [0, 0], b = [0, nan]}", "mean_shape has no valid b"),
        ("points = ['a', 'b']\nmean_shape = {a = [0, 0], b = [0, 0.2]}", "span 0.20 pupil distances"),
        ("points = [", "is not a valid landmark schema"),
    ],
)
def test_invalid_schema_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(PupilmarkError, match=f"mine.*{message}"):
        write_schema(tmp_path, text)


def test_unknown_schema_error_lists_the_built_in_names():
    with pytest.raises(PupilmarkError, match="ibug: no such landmark schema; choose from default, ibug68, wflw98"):
        load_schema("ibug")


def test_documented_schema_pairs_its_points_by_entry_and_by_name(tmp_path):
    (code,) = list_code_blocks(get_page_text("data.md"), "toml")
    schema = write_schema(tmp_path, code)
    assert (schema.mirror_indices, schema.pupil_indices) == ([1, 0, 2, 3, 5, 4], [0, 1])


@pytest.mark.parametrize("schema", [IBUG_SCHEMA, WFLW_SCHEMA], ids=repr)
def test_built_in_roles_lie_at_the_default_landmarks(schema):
    assert np.abs(to_default_points(schema.template, schema) - FACE_TEMPLATE).max() < 0.08


def test_pts_file_gives_all_68_points(tmp_path):
    write_point_file(tmp_path, points := to_pixels(IBUG_SCHEMA.template))
    (face,) = read_faces(tmp_path, IBUG_SCHEMA)
    np.testing.assert_allclose(face.points, points)
    assert face.supervised_mask.all()


def test_wflw_list_gives_all_98_points(tmp_path):
    write_images(tmp_path, "a.jpg")
    points = to_pixels(WFLW_SCHEMA.template)
    (tmp_path / "list_98pt_rect_attr_train.txt").write_text(
        " ".join(map(str, [*points.view(float), *[0] * 10, "a.jpg"]))
    )
    np.testing.assert_allclose(read_faces(tmp_path, WFLW_SCHEMA)[0].points, points)


def test_public_dataset_supplies_points_by_name_and_by_role(tmp_path):
    write_point_file(tmp_path, points := to_pixels(IBUG_SCHEMA.template))
    (face,) = read_faces(
        tmp_path, write_schema(tmp_path, "points = ['chin', 'tip', 'hat']\nroles = {nose_tip = 'tip'}")
    )
    np.testing.assert_allclose(face.points[:2], points[[8, 30]])
    assert face.supervised_mask.tolist() == [True, True, False]


@pytest.mark.parametrize("point_count", [4, 68])
def test_pts_file_gives_own_points_in_order(tmp_path, point_count):
    write_point_file(tmp_path, points := to_pixels(IBUG_SCHEMA.template[:point_count]))
    schema = write_schema(tmp_path, f"points = {[f'p{index}' for index in range(point_count)]}")
    np.testing.assert_allclose(read_faces(tmp_path, schema)[0].points, points)


def test_dataset_without_the_points_is_an_error(tmp_path):
    write_point_file(tmp_path, to_pixels(IBUG_SCHEMA.template))
    with pytest.raises(PupilmarkError, match="skipped 1 faces with fewer than two of the points of mine"):
        read_faces(tmp_path, write_schema(tmp_path, "points = ['right_ear', 'left_ear']"))


def test_test_image_is_found_although_it_lacks_the_points(tmp_path):
    write_point_file(tmp_path / "ibug", to_pixels(IBUG_SCHEMA.template))
    schema = write_schema(tmp_path, "points = ['right_ear', 'left_ear']")
    assert find_test_images(tmp_path, schema) == {tmp_path / "ibug/a.jpg"}


def test_coco_file_gives_the_points_that_the_schema_has(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_coco(tmp_path / "labels.json", {"a.jpg": FACE_POINTS})
    (face,) = read_faces(tmp_path, IBUG_SCHEMA)
    assert face.points[30] == FACE_POINTS[LANDMARK_INDEX["nose_tip"]]
    assert face.supervised_mask.sum() == len(set(NAMES) & set(IBUG_SCHEMA.names))


def test_swapped_roles_are_an_error(tmp_path):
    with pytest.raises(PupilmarkError, match="left and right swapped"):
        fit_shape(tmp_path, {"right_pupil": 0.5, "left_pupil": -0.5, "nose_tip": 0.57j})


def test_own_points_under_the_default_schema_suggest_landmarks(tmp_path):
    write_point_table(tmp_path, {name: to_pixels(point) for name, point in (EYE_SHAPE | EAR_SHAPE).items()})
    with pytest.raises(PupilmarkError, match=r"right_ear is not a landmark.*--landmarks"):
        read_faces(tmp_path, DEFAULT_SCHEMA)


def test_mean_shape_is_aligned_by_the_roles(tmp_path):
    shape = EYE_SHAPE | EAR_SHAPE
    np.testing.assert_allclose(fit_shape(tmp_path, shape).template, list(shape.values()), atol=1e-3)


def test_mean_shape_without_roles_is_aligned_by_the_default_model(tmp_path, face):
    right, left = xy_to_points(face.points)[DEFAULT_SCHEMA.pupil_indices]
    write_point_table(
        tmp_path, {name: (right + left) / 2 + point * (left - right) for name, point in EAR_SHAPE.items()}
    )
    schema = fit_mean_shape(read_faces(tmp_path, write_schema(tmp_path, f"points = {list(EAR_SHAPE)}")))
    np.testing.assert_allclose(schema.template, list(EAR_SHAPE.values()), atol=0.2)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"a": -0.3 + 1j, "b": 0.3 + 1j}, "the mirror image of a lies at b, not at a"),
        ({"mole": 1.2 + 1j}, "mole has no counterpart"),
        ({"belt": 9j}, "belt lies 9.0 pupil distances from the eyes"),
    ],
)
def test_unusable_mean_shape_error_names_the_point(tmp_path, shape, message):
    with pytest.raises(PupilmarkError, match=message):
        fit_shape(tmp_path, EYE_SHAPE | shape)
