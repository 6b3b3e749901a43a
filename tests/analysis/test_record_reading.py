"""Reading the records of `pupilmark run`."""

import csv
import io

import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark_analysis import record_parsers
from pupilmark_analysis.records import read_recordings
from support.cli import invoke_pupilmark
from support.paths import PORTRAIT, ROOT
from support.traces import DIAMETERS, TIMES, analyze, create_eye, write_close_up, write_frames

RELEASED_CSV = ROOT / "tests/released/0.1.0/outputs/eye.csv"


def read_rows(path):
    (recording,) = read_recordings(path)
    return recording.frames.rows(), recording.eyes.drop("face_x", "face_y", "face_width").rows()


@pytest.mark.parametrize("options", [[], ["--pupils"], ["--eye"]], ids=["plain", "pupils", "eye"])
def test_csv_and_json_lines_are_read_alike(options, tmp_path):
    video = ROOT / "tests/released/0.1.0/inputs" / ("eye.mp4" if "--eye" in options else "face.mp4")
    for name in ("a.csv", "a.jsonl"):
        invoke_pupilmark("run", video, *options, "--max-frames", 3, "--out", tmp_path / name)
    assert read_rows(tmp_path / "a.csv") == read_rows(tmp_path / "a.jsonl")
    assert read_recordings(tmp_path / "a.csv")[0].provenance["iris_mm"] == 11.7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_csv_saved_by_a_spreadsheet_is_read_in_batches(encoding, tmp_path, monkeypatch):
    header, *rows = csv.reader(RELEASED_CSV.read_text().splitlines())
    rows = [[cell if "mp4" in cell else cell.replace(".", ",") for cell in row] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=";").writerows(
        [["Study 1"], header, *rows[:9], [], ["  "], *rows[9:], [""] * 23]
    )
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode(encoding))
    expected = read_rows(RELEASED_CSV)
    monkeypatch.setattr(record_parsers, "_BATCH_CHARACTERS", 5000)
    assert read_rows(tmp_path / "a.csv") == expected


def test_invalid_number_is_located(tmp_path):
    (tmp_path / "a.csv").write_text(RELEASED_CSV.read_text().replace("5.9987", "six"))
    with pytest.raises(PupilmarkError, match="line 3: 'six' where a number was expected for eye_pupil_diameter_mm"):
        read_recordings(tmp_path / "a.csv")


def test_interleaved_sources_are_separate_recordings(tmp_path):
    lines = [write_close_up(tmp_path / name, source=name).read_text().splitlines(True) for name in "ab"]
    (tmp_path / "both.jsonl").write_text("".join(np.ravel(lines, "F")))
    assert [(eye.source, eye.frames) for eye in analyze(tmp_path / "both.jsonl").report.eyes] == [
        ("a", 360),
        ("b", 360),
    ]


def test_both_eyes_of_a_goggle_are_traced(tmp_path):
    frames = [{"eyes": {"right": create_eye(size), "left": create_eye(size - 1)}} for size in DIAMETERS.tolist()]
    trials = analyze(write_frames(tmp_path / "a.jsonl", frames), stimuli=[1.5]).report.reflexes
    assert [(trial.eye, trial.baseline_difference_mm) for trial in trials] == [("right", 1), ("left", 1)]


def test_recording_without_an_eye_keeps_its_trials(tmp_path):
    report = analyze(write_frames(tmp_path / "a.jsonl", [{"faces": []}] * len(TIMES)), stimuli=[1.5]).report
    assert (report.eyes[0].measured_percent, report.reflexes[0].reason) == (0, "no_baseline")


@pytest.mark.parametrize("frame_count", [1, 10])
def test_concatenated_runs_are_rejected(frame_count, tmp_path):
    path = write_close_up(tmp_path / "a.jsonl", DIAMETERS[:frame_count], TIMES[:frame_count])
    path.write_text(path.read_text() * 2)
    with pytest.raises(PupilmarkError, match=rf"frame 0 of a\.mp4 at 0 s follows frame {frame_count - 1}"):
        read_recordings(path)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_truncated_last_line_is_skipped_with_a_warning(suffix, tmp_path, caplog):
    (path := tmp_path / f"a{suffix}").write_text(RELEASED_CSV.with_suffix(suffix).read_text()[:-90])
    assert len(read_recordings(path)[0].frames) == 137
    assert "which is truncated" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_records_of_a_still_image_are_rejected(name, tmp_path):
    invoke_pupilmark("run", PORTRAIT, "--out", tmp_path / name)
    with pytest.raises(PupilmarkError, match="still image"):
        read_recordings(tmp_path / name)


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [(PORTRAIT, "cannot be read as records"), (RELEASED_CSV.with_suffix(".trace.csv"), "no column eye_open")],
)
def test_other_file_is_rejected(path, expected_message):
    with pytest.raises(PupilmarkError, match=expected_message):
        read_recordings(path)
