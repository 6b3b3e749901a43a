"""`pupilmark run`. Tests of imports, signals and resource limits use a subprocess; the others run in process."""

import csv
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
import termios
from types import SimpleNamespace

import numpy as np
import pytest

from pupilmark import read_image
from pupilmark.imaging.image_io import write_image
from support.cli import COMMAND, get_error_line, invoke_pupilmark, run_pupilmark
from support.paths import PORTRAIT
from support.records import get_record_points, parse_records
from support.videos import read_video_times, write_video

VIDEO_TIMES_MS = [0, 40, 50, 200, 240]
CSV_SOURCE_NAMES = ["=SUM(1,2).jpg", "@a;=1+1.png", os.fsdecode(b"caf\xe9.jpg")]
LONG_VIDEO_FRAME_COUNT = 2000
FILE_SIZE_LIMIT = 100_000


@pytest.fixture(scope="module")
def image_result():
    return invoke_pupilmark("run", PORTRAIT, "--backend", "cpu")


@pytest.fixture(scope="module")
def image_record(image_result):
    (record,) = parse_records(image_result.stdout)
    return record


def test_record_landmarks_match_python_api(image_record, face):
    assert get_record_points(image_record) == pytest.approx(face.points, abs=1e-3)


def test_backend_is_logged(image_result):
    assert "backend: cpu" in image_result.stderr


def test_summary_counts_frames_with_faces(image_result):
    assert "1 with a face" in image_result.stderr


def test_image_run_imports_no_training_or_video_library():
    program = (
        "import sys; from pupilmark.cli import main; main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    )
    result = run_pupilmark("-c", program, "run", PORTRAIT, "--backend", "cpu", command=sys.executable)
    modules = set(result.stdout.split())
    assert "onnxruntime" in modules
    assert not {"torch", "onnx", "sklearn", "av", "pupilmark_train"} & modules


def test_cpu_run_writes_nothing_to_home_directory(tmp_path):
    """ONNX Runtime's telemetry, if enabled, stores a device id there. GPU backends cache their engines there."""
    run_pupilmark("run", PORTRAIT, "--backend", "cpu", env={"HOME": str(tmp_path)})
    assert not list(tmp_path.iterdir())


def test_missing_extra_reports_install_command():
    program = "import sys; sys.modules['torch'] = None; from pupilmark.cli import main; main()"
    result = run_pupilmark("-c", program, "train", command=sys.executable, status=1)
    assert 'pip install ".[train]"' in get_error_line(result)


@pytest.fixture(scope="module")
def video_run(clip_frames, tmp_path_factory):
    """A run on a variable-rate video whose third frame is black."""
    directory = tmp_path_factory.mktemp("video_run")
    frames = [*clip_frames[:2], np.zeros_like(clip_frames[0]), *clip_frames[2:4]]
    source = write_video(directory / "in.mp4", frames, VIDEO_TIMES_MS)
    result = invoke_pupilmark("run", source, "--draw", directory / "out.mp4")
    return SimpleNamespace(records=parse_records(result.stdout), annotated_path=directory / "out.mp4")


def test_video_gives_one_timed_record_per_frame(video_run):
    actual = [(record["frame"], round(record["time_s"] * 1000)) for record in video_run.records]
    assert actual == list(enumerate(VIDEO_TIMES_MS))


def test_face_id_persists_across_empty_frame(video_run):
    assert [[face["id"] for face in record["faces"]] for record in video_run.records] == [[0], [0], [], [0], [0]]


def test_annotated_video_keeps_timestamps(video_run):
    assert read_video_times(video_run.annotated_path) == pytest.approx(np.divide(VIDEO_TIMES_MS, 1000))


@pytest.fixture
def input_tree(tmp_path):
    """A working directory whose `in/` has two images named x, a hidden image, a damaged image and a text file."""
    for name in ("in/a/x.JPG", "in/b/x.jpg", "in/b/.hidden.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PORTRAIT, tmp_path / name)
    (tmp_path / "in/a/bad.png").write_text("no")
    (tmp_path / "in/notes.txt").write_text("no")
    return tmp_path


@pytest.mark.parametrize("source", ["in", "in/*/*"])
def test_damaged_file_does_not_stop_other_files(input_tree, source):
    result = invoke_pupilmark("run", source, cwd=input_tree, status=1)
    assert [record["source"] for record in parse_records(result.stdout)] == ["in/a/x.JPG", "in/b/x.jpg"]
    assert "in/a/bad.png: not an image" in get_error_line(result)


def test_annotated_images_get_unique_names(input_tree):
    for source in ("in", "in/*/*"):
        invoke_pupilmark("run", source, "--draw", "drawn", cwd=input_tree, status=1)
    assert {path.name for path in (input_tree / "drawn").iterdir()} == {"x.jpg", "x-2.jpg", "x-3.jpg", "x-4.jpg"}


def test_draw_marks_only_landmarks(portrait, face, tmp_path):
    invoke_pupilmark("run", PORTRAIT, "--draw", tmp_path / "a.png")
    is_changed = (read_image(tmp_path / "a.png") != portrait).any(axis=2)
    x, y = face.points.round().astype(int).T
    assert is_changed[y, x].all()
    assert is_changed.mean() < 0.01


@pytest.mark.parametrize(("option", "name"), [("--draw", "a.jpg"), ("--draw", "link.jpg"), ("--out", "link.csv")])
def test_output_file_never_overwrites_input(tmp_path, option, name):
    source = shutil.copy(PORTRAIT, tmp_path / "a.jpg")
    os.link(source, tmp_path / "link.jpg")
    (tmp_path / "link.csv").symlink_to(source)
    assert "is an input" in get_error_line(invoke_pupilmark("run", source, option, tmp_path / name, status=1))
    assert source.read_bytes() == PORTRAIT.read_bytes()


def test_draw_into_input_directory_uses_new_name(tmp_path):
    source = shutil.copy(PORTRAIT, tmp_path / "a.jpg")
    invoke_pupilmark("run", source, "--draw", tmp_path)
    assert source.read_bytes() == PORTRAIT.read_bytes()
    assert (tmp_path / "a-2.jpg").exists()


@pytest.mark.parametrize(
    "arguments", [["missing.jpg"], [PORTRAIT, "--model", PORTRAIT], [PORTRAIT, "--box", "900,0,9,9"]]
)
def test_run_without_records_keeps_existing_output(tmp_path, arguments):
    (tmp_path / "out.jsonl").write_text("earlier")
    result = invoke_pupilmark("run", *arguments, "--out", tmp_path / "out.jsonl", "--overwrite", status=1)
    assert str(arguments[0]) in get_error_line(result)
    assert (tmp_path / "out.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "a.jpg"], "neither .jsonl nor .csv"),
        (["--box", "1,2,3"], "expected X,Y,W,H"),
        (["--fps", "30"], "--fps applies only to"),
        (["--backend", "x"], "--backend"),
        (["0"], "not a camera"),
    ],
)
def test_usage_error_exits_2(arguments, message):
    assert message in get_error_line(invoke_pupilmark("run", PORTRAIT, *arguments, status=2))


@pytest.fixture(scope="module")
def csv_rows(tmp_path_factory):
    """One row for each of CSV_SOURCE_NAMES. The second image has no face."""
    directory = tmp_path_factory.mktemp("csv")
    for name in CSV_SOURCE_NAMES[::2]:
        shutil.copy(PORTRAIT, directory / name)
    write_image(directory / CSV_SOURCE_NAMES[1], np.zeros((50, 50), np.uint8))
    invoke_pupilmark("run", *CSV_SOURCE_NAMES, "--backend", "cpu", "--out", "out.CSV", cwd=directory)
    return list(csv.DictReader((directory / "out.CSV").read_text().splitlines()))


def test_csv_escapes_formulas_in_source_names(csv_rows):
    assert [row["source"] for row in csv_rows[:2]] == [f"./{name}" for name in CSV_SOURCE_NAMES[:2]]


def test_csv_accepts_non_utf8_source_name(csv_rows):
    (row,) = csv_rows[2:]
    assert row["source"].startswith("caf")


def test_csv_row_matches_python_api(csv_rows, face):
    assert float(csv_rows[0]["left_pupil_y"]) == pytest.approx(face["left_pupil"][1], abs=1e-3)
    assert csv_rows[0]["left_eye_open"] == "1"


def test_csv_row_without_face_has_empty_cells(csv_rows):
    assert [csv_rows[1][column] for column in ("frame", "face_id", "left_pupil_y")] == ["0", "", ""]


@pytest.fixture(scope="module")
def eye_crop_run(video_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("eye_crops")
    result = invoke_pupilmark("run", PORTRAIT, video_path, "--eye-crops", directory, "--eye-size", 64)
    image_index, video_index = (
        parse_records((directory / f"{path.stem}.eyes.jsonl").read_text()) for path in (PORTRAIT, video_path)
    )
    video_records = parse_records(result.stdout)[1:]
    return SimpleNamespace(
        directory=directory, image_index=image_index, video_index=video_index, video_records=video_records
    )


def test_eye_crop_has_requested_size(eye_crop_run):
    assert read_image(eye_crop_run.directory / eye_crop_run.image_index[0]["file"]).shape == (64, 64, 3)


def test_eye_crop_video_has_every_frame(eye_crop_run):
    assert len(read_video_times(eye_crop_run.directory / "clip.face0.left.mp4")) == 50
    assert len(eye_crop_run.video_index) == 2 * 50


def test_eye_crop_transform_maps_center_to_pupil(eye_crop_run):
    for entry in eye_crop_run.video_index:
        pupil = eye_crop_run.video_records[entry["frame"]]["faces"][0]["landmarks"][f"{entry['eye']}_pupil"][:2]
        assert np.array(entry["to_frame"]) @ (31.5, 31.5, 1) == pytest.approx(pupil, abs=5)


def test_eye_images_writes_one_png_per_eye_and_frame(video_path, tmp_path):
    invoke_pupilmark("run", video_path, "--eye-crops", tmp_path / "images", "--eye-images", "--max-frames", 3)
    assert len(list((tmp_path / "images").glob("*.png"))) == 6


@pytest.fixture(scope="module")
def long_video_path(clip_frames, tmp_path_factory):
    frames = list(clip_frames[:, 120:360:2, 200:440:2]) * (LONG_VIDEO_FRAME_COUNT // len(clip_frames))
    return write_video(tmp_path_factory.mktemp("long_video") / "long.mp4", frames)


@pytest.mark.parametrize("interruption", ["SIGINT", "SIGTERM", "SIGKILL", "closed pipe"])
def test_interrupted_run_leaves_valid_outputs(long_video_path, tmp_path, interruption):
    arguments = [COMMAND, "run", long_video_path, "--draw", tmp_path / "out.mp4"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(100)]
        if interruption == "closed pipe":
            process.stdout.close()
        else:
            process.send_signal(getattr(signal, interruption))
            lines += process.stdout.readlines()
        assert "Traceback" not in process.stderr.read()
    record_count = len(parse_records("".join(lines)))
    max_lost_frames = 26 if interruption == "SIGKILL" else 0  # the unfinished 1 s fragment
    assert process.returncode == (-9 if interruption == "SIGKILL" else 1)
    assert record_count < LONG_VIDEO_FRAME_COUNT
    assert len(read_video_times(tmp_path / "out.mp4")) >= record_count - max_lost_frames


def run_until_file_size_limit(source, option, output_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT, FILE_SIZE_LIMIT))

    # A GPU backend would also write its engine cache under the limit.
    arguments = "run", source, "--backend", "cpu", option, output_path
    result = run_pupilmark(*arguments, status=1, preexec_fn=limit_file_size)
    assert f"{output_path.name}: cannot be written" in get_error_line(result)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_full_disk_leaves_complete_records(long_video_path, tmp_path, name):
    run_until_file_size_limit(long_video_path, "--out", tmp_path / name)
    assert (tmp_path / name).read_text().endswith("\n")
    assert (tmp_path / name).stat().st_size > FILE_SIZE_LIMIT - 2000


def test_full_disk_leaves_playable_video(long_video_path, tmp_path):
    run_until_file_size_limit(long_video_path, "--draw", tmp_path / "a.mp4")
    assert len(read_video_times(tmp_path / "a.mp4")) >= 25


def test_terminal_shows_progress_bar(long_video_path, tmp_path):
    controller, terminal = os.openpty()
    with os.fdopen(controller, "rb", buffering=0) as output, os.fdopen(terminal, "wb") as stderr:
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, np.array([24, 100, 0, 0], np.uint16).tobytes())
        arguments = [COMMAND, "run", long_video_path, "--max-frames", "20", "--out", tmp_path / "a.csv"]
        # tqdm otherwise redraws only every 0.1 s, which a fast run never reaches.
        subprocess.run(arguments, stderr=stderr, env=os.environ | {"TQDM_MININTERVAL": "0"}, check=True)
        assert f"/{LONG_VIDEO_FRAME_COUNT}" in output.read(100_000).decode(errors="replace")
