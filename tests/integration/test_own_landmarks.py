"""A user's own landmark schema, through every command."""

import csv
import json

import numpy as np
import pytest

from pupilmark import Landmarker, read_image
from pupilmark.drawing import GREEN
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import LANDMARK_INDEX
from pupilmark_dataset.loading import read_faces
from pupilmark_train.tasks import landmarks as landmark_task
from support.cli import get_error_line, invoke_pupilmark
from support.paths import PORTRAIT

pytestmark = pytest.mark.slow

# No eyes, no mouth and no roles: the default model has to align the mean shape.
NAMES = ["cheek_a", "cheek_b", "forehead", "tip"]
SCHEMA_TEXT = f"points = {NAMES}\nmirror_pairs = [['cheek_a', 'cheek_b']]"


def derive_points(default_points):
    def average(*names):
        return np.mean([default_points[LANDMARK_INDEX[name]] for name in names])

    cheeks = [average(f"{side}_brow_outer", f"mouth_{side}") for side in ("right", "left")]
    return np.array([*cheeks, average("right_brow_inner", "left_brow_inner"), average("nose_tip")])


@pytest.fixture(scope="module")
def directory(labeled_directory, tmp_path_factory):
    """Has `mine.toml`, labels in `faces`, and the model that was trained, calibrated and exported from them."""
    directory = tmp_path_factory.mktemp("own")
    (directory / "mine.toml").write_text(SCHEMA_TEXT)
    (directory / "faces").mkdir()
    rows = [["image", *(f"{name}_{axis}" for name in NAMES for axis in "xy")]]
    for face in read_faces(labeled_directory / "pts"):
        (directory / "faces" / face.image.name).symlink_to(face.image)
        rows.append([face.image.name, *derive_points(face.points).view(float)])
    (directory / "faces/labels.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(landmark_task, "_HEAD_FIT_BATCH_COUNT", 4)
        for command in (
            "train fine-tune --init fast --landmarks mine.toml --data faces --max-minutes 0.001 --threads 1 --out run",
            "calibrate run --calib faces --out ranges.json",
            "export run --calib ranges.json --max-drift 5 --out model",
        ):
            invoke_pupilmark(*command.split(), cwd=directory)
    return directory


@pytest.fixture(scope="module")
def expected_points(face):
    return derive_points(xy_to_points(face.points))


def run_model(directory, source, *options, status=0):
    return invoke_pupilmark("run", source, "--model", "model", *options, status=status, cwd=directory)


def test_data_counts_and_draws_the_points(directory):
    result = invoke_pupilmark("data", "faces", "--landmarks", "mine.toml", "--draw", "drawn", cwd=directory)
    assert [line.split()[:2] for line in result.stdout.splitlines() if line.startswith(tuple(NAMES))] == [
        [name, "10"] for name in NAMES
    ]
    assert len(list((directory / "drawn").glob("*.jpg"))) == 10


def test_json_lines_have_the_points_and_no_eyes(directory, expected_points):
    (face,) = json.loads(run_model(directory, PORTRAIT).stdout)["faces"]
    assert list(face["landmarks"]) == NAMES
    points = [complex(x, y) for x, y, _ in face["landmarks"].values()]
    assert np.abs(points - expected_points).max() < 0.1 * abs(expected_points[0] - expected_points[1])
    assert not face.get("eyes")


def test_csv_has_the_columns_of_the_points(directory):
    run_model(directory, PORTRAIT, "--out", "faces.csv")
    (row,) = csv.DictReader((directory / "faces.csv").read_text().splitlines())
    assert [column.removesuffix("_confidence") for column in row if column.endswith("_confidence")] == NAMES


def test_drawing_marks_each_point(directory, portrait):
    run_model(directory, PORTRAIT, "--draw", "annotated.png")
    (face,) = Landmarker(directory / "model", "cpu").detect(portrait)
    x, y = face.points.round().astype(int).T
    assert (read_image(directory / "annotated.png")[y, x] == GREEN).all()


def test_tracking_keeps_one_id(directory, video_path, clip_frames):
    records = map(json.loads, run_model(directory, video_path).stdout.splitlines())
    assert [[face["id"] for face in record["faces"]] for record in records] == [[0]] * len(clip_frames)


@pytest.mark.parametrize(
    ("options", "names"), [(["--pupils"], "right_pupil, left_pupil"), (["--eye-crops", "crops"], "right_eye, left_eye")]
)
def test_eye_options_are_refused_by_name(directory, video_path, options, names):
    assert names in get_error_line(run_model(directory, video_path, *options, status=1))


def test_eval_scores_the_points(directory):
    invoke_pupilmark("eval", "faces", "--model", "model", "--json", "eval.json", "--html", "eval.html", cwd=directory)
    report = json.loads((directory / "eval.json").read_text())
    assert list(report["landmark_median_error"]) == NAMES
    assert report["missed_percent"] == 0
    assert report["median_error"] < 6


def test_label_writes_the_points(directory):
    invoke_pupilmark("label", PORTRAIT, "--model", "model", "--min-score", 0.5, "--out", "labeled", cwd=directory)
    assert (directory / "labeled/model-labeled.csv").read_text().startswith('"image","person","cheek_a_x"')
