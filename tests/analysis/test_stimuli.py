"""Reading stimuli, and matching them with recordings."""

import pytest

from pupilmark import PupilmarkError
from pupilmark_analysis.stimuli import Stimulus, read_stimuli
from support.traces import DIAMETERS, TIMES, analyze, write_close_up


def read_content(directory, content):
    (directory / "a.csv").write_bytes(content.encode())
    return read_stimuli([str(directory / "a.csv")])


@pytest.mark.parametrize(
    "content",
    [
        "1.5\n4\n",
        "\ufeffTime s\r\n1,5\r\n\r\n4\r\n",
        "Flashes;\ntrial;Time_s\n1;1,5\n2;4\n",
        "onset,color\n1.5,red\n4,blue",
    ],
)
def test_stimulus_file_dialects_are_parsed(content, tmp_path):
    assert read_content(tmp_path, content) == [Stimulus(1.5), Stimulus(4)]


def test_stimulus_list_is_parsed():
    assert read_stimuli(["1.5, 4"]) == [Stimulus(1.5), Stimulus(4)]


@pytest.mark.parametrize("argument", ["2,5", "3,5;6,5"])
def test_ambiguous_comma_is_rejected(argument):
    with pytest.raises(PupilmarkError, match="one time or two"):
        read_stimuli([argument])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("1,2\n2,7\n", "line 1: 1,2: one time or two"),
        ("time_s,duration\n1,-1\n", "line 2: a duration of -1"),
        ("time_s,duration_ms\n1,200\n", "expected seconds"),
        ("source,time_s\na.mp4,1\n,2\n", "line 3: no source"),
    ],
)
def test_invalid_file_is_rejected(content, expected_message, tmp_path):
    with pytest.raises(PupilmarkError, match=expected_message):
        read_content(tmp_path, content)


def test_conditions_that_differ_only_in_case_get_a_warning(tmp_path, caplog):
    read_content(tmp_path, "time_s,condition\n1,red\n9,Red\n")
    assert "both 'Red' and 'red'" in caplog.text


def test_off_event_ends_its_on_event(tmp_path):
    assert read_content(tmp_path, "time_s,event\n1.5,light_on\n1.7,light_off\n") == [Stimulus(1.5, 0.2, "light_on")]


def analyze_events(directory, content, sources=("videos/a.mp4", "videos/b.mp4")):
    (directory / "events.csv").write_text(content)
    paths = [write_close_up(directory / f"run{index}.jsonl", source=source) for index, source in enumerate(sources)]
    return analyze(*paths, stimuli=[directory / "events.csv"]).report.reflexes


@pytest.mark.parametrize("name", ["videos/b.mp4", "B.MP4", "b", "run1.jsonl", "C:\\study\\videos\\b.mp4"])
def test_each_recording_gets_its_own_stimuli(name, tmp_path):
    trials = analyze_events(tmp_path, f"source,time_s,condition\na.mp4,1.5,red\n{name},6,blue\n")
    assert [(trial.participant, trial.stimulus_s, trial.condition) for trial in trials] == [
        ("a", 1.5, "red"),
        ("b", 6, "blue"),
    ]


def test_stimulus_without_a_recording_gets_a_row(tmp_path):
    trials = analyze_events(tmp_path, "source,time_s\na,1.5\nc,1.5\n")
    assert [(trial.source, trial.reason) for trial in trials] == [("videos/a.mp4", None), ("c", "no_recording")]


@pytest.mark.parametrize(("name", "expected_message"), [("a.mp4", "matches both"), ("c", "no stimulus belongs")])
def test_source_must_select_one_recording(name, expected_message, tmp_path):
    with pytest.raises(PupilmarkError, match=expected_message):
        analyze_events(tmp_path, f"source,time_s\n{name},1.5\n", ["x/a.mp4", "y/a.mp4"])


def test_recordings_with_one_file_name_are_different_participants(tmp_path):
    trials = analyze_events(tmp_path, "time_s\n1.5\n", ["x/a.mp4", "y/a.mp4"])
    assert [trial.participant for trial in trials] == ["run0", "run1"]


def test_stimulus_that_the_next_one_cuts_off_is_invalid(tmp_path):
    assert analyze_events(tmp_path, "time_s\n1.5\n1.7\n", ["a.mp4"])[0].reason == "overlap"


def test_most_specific_bids_file_applies(tmp_path):
    paths = [write_close_up(tmp_path / f"sub-0{n}/beh/sub-0{n}_task-plr_physio.jsonl") for n in (1, 2)]
    header = "onset\tduration\ttrial_type\n"
    (tmp_path / "task-plr_events.tsv").write_text(f"{header}1.5\t1\tred\n")
    (tmp_path / "task-other_events.tsv").write_text(f"{header}3\t1\tgreen\n")
    (tmp_path / "sub-02/beh/sub-02_task-plr_events.tsv").write_text(f"{header}-2\t0\tblue\nn/a\tn/a\tn/a\n")
    trials = analyze(*paths, stimuli=[tmp_path]).report.reflexes
    assert [(trial.participant, trial.duration_s, trial.condition, trial.reason) for trial in trials] == [
        ("sub-01", 1, "red", None),
        ("sub-02", 0, "blue", "outside_recording"),
        ("sub-02", None, "", "no_onset"),
    ]


def test_unix_times_go_to_the_live_recordings_that_span_them(tmp_path):
    paths = [write_close_up(tmp_path / f"{n}.jsonl", source="0", unix_start_s=1.8e9 + 100 * n) for n in (0, 1)]
    trials = analyze(*paths, stimuli=[1.8e9 + 2.5, 1.8e9 + 101.5]).report.reflexes
    assert [(trial.participant, round(trial.stimulus_s, 3)) for trial in trials] == [("0", 2.5), ("1", 1.5)]


def test_unix_time_is_rejected_for_file_records(tmp_path):
    with pytest.raises(PupilmarkError, match="not live"):
        analyze(write_close_up(tmp_path / "a.jsonl"), stimuli=[1.8e9])


def test_unix_time_is_rejected_if_a_spreadsheet_rounded_the_records(tmp_path):
    rows = [f"1,0,{n},{TIMES[n]},{1.8e9 + TIMES[n]:.0f},1,,{DIAMETERS[n]}\n" for n in range(len(TIMES))]
    header = "version,source,frame,time_s,captured_at,eye_open,eye_reason,eye_pupil_diameter_mm\n"
    (tmp_path / "a.csv").write_text("".join([header, *rows]))
    with pytest.raises(PupilmarkError, match="captured_at is rounded"):
        analyze(tmp_path / "a.csv", stimuli=[1.8e9 + 1.5])
