"""The `pupilmark label` command."""

import shutil

import av
import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.geometry.schema import LANDMARK_INDEX, PUPIL_INDICES
from pupilmark.imaging.conversion import to_gray
from pupilmark_dataset.commands.label import label as label_command
from pupilmark_dataset.labeling.writer import LABELS_FILE
from pupilmark_dataset.loading import read_faces
from support.cli import run_pupilmark
from support.label_files import write_images
from support.paths import PORTRAIT
from support.records import compute_error_percent

LABELED_NAMES = ("right_pupil", "left_pupil", "mouth_right", "mouth_left")


@pytest.fixture
def image_directory(tmp_path):
    write_images(tmp_path / "my images", "a.jpg")
    return tmp_path / "my images"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run_label(output_directory):
    """Run the command in this process, and return the faces that it wrote."""

    def run_label(*arguments):
        label_command.main([*map(str, arguments), "--out", str(output_directory)], standalone_mode=False)
        return read_faces(output_directory)

    return run_label


@pytest.fixture
def partial_points(face):
    return xy_to_points(face.points)[[LANDMARK_INDEX[name] for name in LABELED_NAMES]].round(1) + 0.5


@pytest.fixture
def gray_video(portrait, tmp_path):
    """Three identical frames at 1 fps, stored losslessly with one channel."""
    with av.open(str(path := tmp_path / "gray clip.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=1)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt = portrait.shape[:2], "gray"
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(to_gray(portrait), "gray")))
        container.mux(stream.encode(None))
    return path


def write_table(directory, *rows):
    header = ",".join(["image", "person", *(f"{name}_{axis}" for name in LABELED_NAMES for axis in "xy")])
    lines = [",".join([image, person, *(f"{p.real},{p.imag}" for p in points)]) for image, person, points in rows]
    (directory / "labels.csv").write_text("\n".join([header, *lines]))


def list_image_names(labels):
    return [label.image.name for label in labels]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def compute_label_error_percent(label, face):
    points = np.where(label.supervised_mask[:, None], points_to_xy(label.points), face.points)
    return compute_error_percent(points, face.points)


def test_unlabeled_image_gets_landmarks(run_label, image_directory, face):
    (label,) = run_label(image_directory)
    assert label.supervised_mask.sum() >= 13
    assert compute_label_error_percent(label, face) < 4


def test_video_is_sampled_by_interval_as_one_person(run_label, video_path):
    labels = run_label(video_path, "--interval", 0.4)  # 2 s of video
    assert list_image_names(labels) == [f"clip-{index}.png" for index in range(0, 50, 10)]
    assert {label.person for label in labels} == {"clip"}


def test_grayscale_video_is_labeled(run_label, gray_video, face):
    labels = run_label(gray_video)
    assert list_image_names(labels) == [f"gray clip-{index}.png" for index in range(3)]
    assert compute_label_error_percent(labels[0], face) < 4


def test_partial_labels_are_kept_and_completed(run_label, image_directory, face, partial_points):
    write_table(image_directory, ("a.jpg", "ann", partial_points))
    (label,) = run_label(image_directory)
    assert label.supervised_mask.all()
    assert np.allclose(label.points[PUPIL_INDICES], partial_points[:2])
    assert compute_label_error_percent(label, face) < 4


def test_labels_that_the_model_contradicts_are_skipped(run_label, image_directory, partial_points, caplog):
    write_table(image_directory, ("a.jpg", "correct", partial_points), ("a.jpg", "shifted", partial_points + 25j))
    assert [label.person for label in run_label(image_directory)] == ["correct"]
    assert "skipped 1 of 2" in caplog.text


@pytest.mark.parametrize("pattern", ["", "**/*.jpg"])
def test_images_in_a_test_directory_are_skipped(run_label, image_directory, pattern, caplog):
    write_images(image_directory, "Test/b.jpg")
    assert list_image_names(run_label(image_directory / pattern)) == ["a.jpg"]
    assert "skipped 1 that belong to a test set" in caplog.text


def test_unusual_file_names_are_read_back(run_label, tmp_path):
    names = ["a b.jpg", " c.jpg", "-d.jpg", "=e.jpg", "f,g.1.jpg", "no suffix"]
    write_images(tmp_path, *names)
    assert len(run_label(*(tmp_path / name for name in names))) == len(names)


def test_image_that_is_given_twice_is_labeled_once(run_label, image_directory):
    assert list_image_names(run_label(image_directory, image_directory / "a.jpg")) == ["a.jpg"]


def test_rerun_adds_no_file(run_label, image_directory, gray_video, output_directory):
    image_names = list_image_names(run_label(image_directory, gray_video))
    file_names = list_file_names(output_directory)
    assert list_image_names(run_label(image_directory, gray_video)) == image_names
    assert list_file_names(output_directory) == file_names


def test_rerun_does_not_reuse_another_image_of_the_same_name(run_label, image_directory, tmp_path):
    run_label(image_directory)
    write_images(tmp_path, "other/a.jpg")
    labels = run_label(tmp_path / "other", image_directory)
    assert [label.image.resolve() for label in labels] == [tmp_path / "other/a.jpg", image_directory / "a.jpg"]


def test_rerun_does_not_replace_corrected_labels(run_label, image_directory, output_directory):
    run_label(image_directory)
    table = output_directory / LABELS_FILE
    table.write_text(corrected := table.read_text().replace('"a",', '"ann",'))
    with pytest.raises(PupilmarkError, match="--overwrite"):
        run_label(image_directory)
    assert table.read_text() == corrected


def test_unreadable_sources_are_reported_and_the_others_are_labeled(image_directory, output_directory):
    (image_directory / "0.jpg").write_bytes(PORTRAIT.read_bytes()[:900])
    result = run_pupilmark("label", "missing/test/b.mp4", image_directory, "--out", output_directory, status=1)
    assert "0.jpg" in result.stderr
    assert "2 of the sources" in result.stderr
    assert list_image_names(read_faces(output_directory)) == ["a.jpg"]


def test_unreadable_labeled_image_is_skipped(run_label, image_directory, partial_points, output_directory):
    (image_directory / "0.jpg").write_text("not an image")
    write_table(image_directory, ("0.jpg", "ann", partial_points), ("a.jpg", "ben", partial_points))
    with pytest.raises(SystemExit, match="1"):
        run_label(image_directory)
    assert list_image_names(read_faces(output_directory)) == ["a.jpg"]


def test_directory_with_an_invalid_label_file_is_skipped(run_label, image_directory, output_directory, tmp_path):
    invalid_directory = shutil.copytree(image_directory, tmp_path / "invalid")
    (invalid_directory / "a.pts").write_text("1 2")
    with pytest.raises(SystemExit, match="1"):
        run_label(invalid_directory, image_directory)
    assert list_image_names(read_faces(output_directory)) == ["a.jpg"]


def test_five_point_model_is_rejected(run_label, image_directory):
    with pytest.raises(PupilmarkError, match="expected a landmarks model"):
        run_label(image_directory, "--model", "lowres")
