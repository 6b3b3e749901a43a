"""Exports of annotation tools and of `pupilmark run`, and the detection of errors in them."""

import shutil
from itertools import combinations

import numpy as np
import pytest

from pupilmark import NAMES, PupilmarkError
from pupilmark.geometry.points import points_to_xy
from pupilmark.geometry.schema import LANDMARK_INDEX, MIRROR_INDICES, PUPIL_INDICES
from pupilmark.imaging.image_io import write_image
from pupilmark_dataset.labels import MISSING_POINT
from pupilmark_dataset.loading import find_labels, read_faces
from pupilmark_dataset.pose import PoseGrid
from pupilmark_dataset.readers.keypoint_validation import find_permuted_faces, find_permuted_landmarks, is_mirrored
from support.cli import invoke_pupilmark
from support.label_files import FACE_POINTS, TABLE_HEADER, write_coco, write_images, write_pts, write_table


def list_images(directory):
    return [(str(face.image.relative_to(directory)), face.is_test) for face in read_faces(directory)]


def swap_points(*pairs):
    points = FACE_POINTS.copy()
    for pair in pairs:
        indices = [LANDMARK_INDEX[name] for name in pair]
        points[indices] = points[indices[::-1]]
    return points


def test_roboflow_export_has_test_faces_in_its_test_directory(tmp_path):
    for split in ("train", "valid", "test"):
        write_images(tmp_path / split, "a.jpg")
        write_coco(tmp_path / split / "_annotations.coco.json", {"a.jpg": FACE_POINTS})
    assert list_images(tmp_path) == [("test/a.jpg", True), ("train/a.jpg", False), ("valid/a.jpg", False)]


def test_roboflow_copies_of_one_image_are_one_person(tmp_path):
    names = ["a_jpg.rf.0a1b.jpg", "a_jpg.rf.2c3d.jpg"]
    write_images(tmp_path, *names)
    write_coco(tmp_path / "_annotations.coco.json", dict.fromkeys(names, FACE_POINTS))
    assert {face.person for face in read_faces(tmp_path)} == {"a_jpg"}


def test_cvat_coco_export_matches_each_subset_to_its_images(tmp_path):
    for subset in ("Train", "Test"):
        write_images(tmp_path, f"images/{subset}/frame_000000.PNG")
        write_coco(tmp_path / f"annotations/person_keypoints_{subset}.json", {"frame_000000.PNG": FACE_POINTS})
    assert list_images(tmp_path) == [("images/Test/frame_000000.PNG", True), ("images/Train/frame_000000.PNG", False)]


def test_cvat_xml_export_gives_skeletons_and_grouped_points(tmp_path):
    write_images(tmp_path, "images/Train/a.jpg", "images/Test/a.jpg")
    (tmp_path / "annotations.xml").write_text("""<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version>
  <image id="0" name="a.jpg" subset="Train" width="512" height="600"><skeleton label="face">
    <points label="right_pupil" outside="0" points="220.5,190.0"/><points label="left_pupil" points="300,190"/>
    <points label="nose_tip" outside="1" points="5,5"/></skeleton></image>
  <image id="1" name="a.jpg" subset="Test" width="512" height="600">
    <points label="Right pupil" points="221,190" group_id="1"/><points label="nose" points="260,230" group_id="1"/>
  </image>
</annotations>""")
    assert list_images(tmp_path) == [("images/Train/a.jpg", False), ("images/Test/a.jpg", True)]
    points = [face.points[face.supervised_mask].tolist() for face in read_faces(tmp_path)]
    assert points == [[220.5 + 190j, 300 + 190j], [221 + 190j, 260 + 230j]]


def test_coco_null_is_a_missing_point_and_numbers_may_be_strings(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_coco(path := tmp_path / "labels.json", {"a.jpg": FACE_POINTS})
    path.write_text(path.read_text().replace("260.0, 235.6", "null, null").replace("220.0", '"220"'))
    (face,) = read_faces(tmp_path)
    assert (face.supervised_mask[LANDMARK_INDEX["nose_tip"]], face.points[PUPIL_INDICES[0]]) == (False, 220 + 190j)


def test_export_without_annotations_is_an_error(tmp_path):
    write_coco(tmp_path / "labels.json", {})
    with pytest.raises(PupilmarkError, match=r"labels\.json: has no annotations"):
        read_faces(tmp_path)


def test_export_without_annotations_is_an_unlabeled_directory_for_calibration(tmp_path):
    write_coco(tmp_path / "labels.json", {})
    assert find_labels(tmp_path) == []


def test_empty_split_of_an_export_logs_a_warning(tmp_path, caplog):
    write_images(tmp_path, "train/a.jpg")
    write_coco(tmp_path / "train/labels.json", {"a.jpg": FACE_POINTS})
    write_coco(tmp_path / "valid/labels.json", {})
    assert list_images(tmp_path) == [("train/a.jpg", False)]
    assert "valid/labels.json: has no annotations" in caplog.text


@pytest.mark.parametrize(("size", "advice"), [((2048, 2400), "scale the labels"), ((600, 512), "upright")])
def test_stated_size_must_match_the_image(tmp_path, size, advice):
    write_images(tmp_path, "a.jpg")
    write_coco(tmp_path / "labels.json", {"a.jpg": FACE_POINTS}, size)
    with pytest.raises(PupilmarkError, match=rf"states {size[0]}x{size[1]}, but .*a\.jpg is 512x600; .*{advice}"):
        read_faces(tmp_path)


def test_table_of_larger_images_is_an_error(tmp_path):
    write_images(tmp_path, "a.jpg")
    (tmp_path / "labels.csv").write_text(f"{TABLE_HEADER}\na.jpg,880,760,1200,760")
    with pytest.raises(PupilmarkError, match=r"outside their images, such as 880,760 in .*a\.jpg, which is 512x600"):
        read_faces(tmp_path)


@pytest.mark.parametrize("placeholder", [0j, -1 - 1j])
@pytest.mark.parametrize("suffix", [".csv", ".json", ".pts"])
def test_placeholder_is_a_missing_point(tmp_path, caplog, suffix, placeholder):
    write_images(tmp_path, "a.jpg")
    path, points = tmp_path / f"a{suffix}", FACE_POINTS.copy()
    points[LANDMARK_INDEX["nose_tip"]] = placeholder
    if suffix == ".csv":
        path.write_text(f"{TABLE_HEADER},nose_x,nose_y\na.jpg,220,190,300,190,{placeholder.real},{placeholder.imag}")
    elif suffix == ".json":
        write_coco(path, {"a.jpg": points})
    else:
        write_pts(path, points_to_xy(points) - 1)
    assert np.isnan(read_faces(tmp_path)[0].points[LANDMARK_INDEX["nose_tip"]])
    assert "1 points at 0,0 or -1,-1 as missing" in caplog.text


def test_permuted_keypoints_are_named(tmp_path):
    write_images(tmp_path, "a.jpg")
    points = swap_points(("right_brow_outer", "nose_tip"), ("left_eye_upper", "mouth_left"))
    write_coco(tmp_path / "labels.json", {"a.jpg": points})
    with pytest.raises(PupilmarkError, match="keypoints right_brow_outer, left_eye_upper, nose_tip, mouth_left are"):
        read_faces(tmp_path)


def test_one_permuted_face_is_skipped_with_a_warning(tmp_path, caplog):
    points = {"a.jpg": FACE_POINTS, "b.jpg": swap_points(("mouth_right", "mouth_left")), "c.jpg": FACE_POINTS}
    write_images(tmp_path, *points)
    write_coco(tmp_path / "labels.json", points)
    assert [face.image.name for face in read_faces(tmp_path)] == ["a.jpg", "c.jpg"]
    assert "1 faces with permuted keypoints, the first at annotation 2: mouth_right, mouth_left" in caplog.text


def create_posed_faces(count):
    """Faces at any roll and up to full profile, with label noise of 2% of the frontal pupil distance."""
    rng = np.random.default_rng(0)
    poses = rng.uniform(-1, 1, (count, 2, 1)) * [[85], [30]]
    points = np.concatenate([PoseGrid.create(*pose).templates for pose in poses])
    points += rng.normal(0, 0.02, points.shape) + 1j * rng.normal(0, 0.02, points.shape)
    return 80 * points * np.exp(2j * np.pi * rng.random((count, 1)))


@pytest.mark.parametrize("first_landmark", [0, PUPIL_INDICES[0]])
def test_faces_at_any_pose_are_plausible(first_landmark):
    points = create_posed_faces(300)
    points[:, :first_landmark] = MISSING_POINT
    assert (find_permuted_landmarks(points), find_permuted_faces(points)) == ([], {})


def test_every_swap_of_five_points_is_named():
    points = np.where(np.arange(len(NAMES)) < PUPIL_INDICES[0], MISSING_POINT, np.tile(FACE_POINTS, (5, 1)))
    for pair in map(list, combinations(range(PUPIL_INDICES[0], len(NAMES)), 2)):
        swapped = points.copy()
        swapped[:, pair] = points[:, pair[::-1]]
        assert find_permuted_landmarks(swapped) == [NAMES[index] for index in pair]


def test_upside_down_face_is_not_mirrored():
    points = np.array([FACE_POINTS, -FACE_POINTS, FACE_POINTS[MIRROR_INDICES]])
    assert is_mirrored(points).tolist() == [False, False, True]


def test_real_faces_are_plausible(data_directory):
    points = np.array([face.points for face in read_faces(data_directory / "300w/afw")])
    assert (find_permuted_landmarks(points), find_permuted_faces(points)) == ([], {})


def test_added_pupils_of_an_absent_image_are_skipped(tmp_path, caplog):
    write_images(tmp_path, "a.jpg")
    write_pts(tmp_path / "a.pts", points_to_xy(FACE_POINTS))
    write_table(tmp_path / "pupils.csv", "absent.jpg", "a.jpg")
    assert read_faces(tmp_path)[0].supervised_mask.all()
    assert "skipped 1 rows whose image is missing" in caplog.text


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """`faces/` with two face images, one image without a face, and the table of a run from the parent directory."""
    directory = tmp_path_factory.mktemp("run") / "faces"
    write_images(directory, "=a.jpg", "ben/b.jpg")
    write_image(directory / "empty.png", np.zeros((100, 100), np.uint8))
    invoke_pupilmark("run", "faces", "--pupils", "--out", "faces/pupils.csv", cwd=directory.parent)
    return directory


@pytest.fixture
def prelabeled_directory(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "faces")


def test_run_table_is_read_as_labels(prelabeled_directory, face):
    faces = read_faces(prelabeled_directory)
    assert [label.image.name for label in faces] == ["=a.jpg", "b.jpg"]
    assert points_to_xy(faces[0].points) == pytest.approx(face.points, abs=1)


def test_uncorrected_run_table_is_skipped_among_other_labels(prelabeled_directory, caplog):
    write_table(prelabeled_directory / "labels.csv", "ben/b.jpg")
    assert [face.supervised_mask.sum() for face in read_faces(prelabeled_directory)] == [2]
    assert "pupils.csv: skipped, since it is uncorrected" in caplog.text


def test_corrected_run_table_labels_only_images_without_other_labels(prelabeled_directory):
    write_table(prelabeled_directory / "labels.csv", "ben/b.jpg")
    table = prelabeled_directory / "pupils.csv"
    table.write_text(table.read_text().replace('"', "").replace(",", ";"), "utf-16")
    assert [(face.image.name, face.supervised_mask.sum()) for face in read_faces(prelabeled_directory)] == [
        ("b.jpg", 2),
        ("=a.jpg", 17),
    ]


def test_video_rows_of_a_run_table_never_attach_to_an_image(prelabeled_directory, caplog):
    table = prelabeled_directory / "pupils.csv"
    table.write_text(table.read_text().replace("b.jpg", "b.mp4"))
    assert [face.image.name for face in read_faces(prelabeled_directory)] == ["=a.jpg"]
    assert "skipped 1 rows of video frames" in caplog.text
