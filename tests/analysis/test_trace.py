"""`pupilmark trace`: its tables, plot and HTML report."""

import re
import shutil

import numpy as np
import pytest

from pupilmark import read_image
from pupilmark_analysis.curves import compute_mean_response
from pupilmark_analysis.trials import Trial
from pupilmark_bench.synthetic.rendered_reflex import FPS, SyntheticReflex, render_reflex_frames
from support.cli import get_error_line, invoke_pupilmark
from support.manual import get_page_text
from support.requirements import skip_unless
from support.traces import (
    REFLEX,
    TIMES,
    analyze,
    create_eye,
    create_face,
    read_csv_rows,
    run_trace,
    write_close_up,
    write_frames,
)
from support.videos import write_video


@pytest.fixture(scope="module")
def rendered_reflex_report(tmp_path_factory):
    """The JSON report of `run --pupils` and `trace` on a rendered video of REFLEX."""
    directory = tmp_path_factory.mktemp("rendered_reflex")
    frames = [np.dstack([frame[:1200, :1200]] * 3) for frame in render_reflex_frames(REFLEX, seconds=4.6)]
    video = write_video(directory / "a.mp4", frames, times=[round(1000 * index / FPS) for index in range(len(frames))])
    invoke_pupilmark("run", video, "--pupils", "--out", directory / "a.csv")
    return run_trace(directory, "a.csv", "--stimulus", REFLEX.stimulus_s)


def test_rendered_video_gives_blink_interval(rendered_reflex_report):
    assert [eye["blinks_s"] for eye in rendered_reflex_report["eyes"]] == [[list(REFLEX.blink_s)]] * 2


def test_rendered_video_gives_reflex_amplitude(rendered_reflex_report):
    amplitudes = [reflex["amplitude_mm"] for reflex in rendered_reflex_report["reflexes"]]
    assert amplitudes == pytest.approx([REFLEX.amplitude_mm] * 2, rel=0.05)


def test_rendered_video_gives_reflex_latency(rendered_reflex_report):
    latencies = [reflex["latency_s"] for reflex in rendered_reflex_report["reflexes"]]
    assert latencies == pytest.approx([REFLEX.latency_s] * 2, abs=1 / FPS)


@pytest.fixture(scope="module")
def sample_table_path(tmp_path_factory):
    """The table of a ramp with a leading gap, a one-frame blink, an unclear frame and a 2 s closure."""
    directory = tmp_path_factory.mktemp("sample_table")
    diameters = 4 + TIMES / 8
    diameters[:3] = diameters[30] = diameters[100:160] = np.nan
    frames = [{"eye": create_eye(diameter)} for diameter in diameters.tolist()]
    frames[60] = {"eye": {"open": True, "reason": "unclear"}}
    invoke_pupilmark(
        "trace", write_frames(directory / "a.jsonl", frames, source="=$a$.mp4"), "--out", directory / "b.csv"
    )
    return directory / "b.csv"


@pytest.fixture(scope="module")
def sample_rows(sample_table_path):
    return read_csv_rows(sample_table_path)


def test_only_short_gaps_are_flagged_as_filled(sample_rows):
    assert [index for index, row in enumerate(sample_rows) if row["filled"] == "1"] == [28, 29, 30, 31, 32, 60]


def test_only_short_closures_are_flagged_as_blinks(sample_rows):
    assert [index for index, row in enumerate(sample_rows) if row["blink"] == "1"] == [30]


def test_short_gap_is_interpolated(sample_rows):
    assert float(sample_rows[30]["diameter_mm"]) == pytest.approx(4 + TIMES[30] / 8, abs=1e-3)


def test_interpolated_row_keeps_its_reason(sample_rows):
    assert [row["reason"] for row in sample_rows[27:31]] == ["", "gap_margin", "gap_margin", "closed"]


@pytest.mark.parametrize("row_index", [0, 120], ids=["leading gap", "long gap"])
def test_other_gaps_are_not_interpolated(sample_rows, row_index):
    assert sample_rows[row_index]["diameter_mm"] == ""


def test_table_escapes_formula_in_source_name(sample_rows):
    assert (sample_rows[0]["source"], sample_rows[0]["participant"]) == ("./=$a$.mp4", "'=$a$")


def test_plot_is_written_next_to_table(sample_table_path):
    assert read_image(sample_table_path.with_suffix(".png")).std() > 0


def test_frames_with_equal_timestamps_are_all_traced(tmp_path):
    times = TIMES.copy()
    times[50] = times[49]
    invoke_pupilmark("trace", write_close_up(tmp_path / "a.jsonl", times / 4 + 4, times))
    assert [float(row["time_s"]) for row in read_csv_rows(tmp_path / "a.trace.csv")] == times.tolist()


def test_table_never_overwrites_records(tmp_path):
    (path := tmp_path / "a.csv").write_text("records")
    assert "is an input" in get_error_line(invoke_pupilmark("trace", path, "--out", path, status=1))


MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Two participants with two recordings each. A recording has a red and a blue trial of a known amplitude."""
    directory, lines = tmp_path_factory.mktemp("study"), ["source,participant,time_s,duration_s,condition"]
    times = np.arange(24 * FPS) / FPS
    for index, amplitude_mm in enumerate([1.0, 1.2, 1.4, 1.8]):
        red, blue = SyntheticReflex(6, amplitude_mm, 2), SyntheticReflex(6, amplitude_mm + 1, 14)
        sizes = red.compute_diameter_mm(times) + blue.compute_diameter_mm(times) - 6
        frames = [{"faces": [create_face(0, size)]} for size in sizes.tolist()]
        write_frames(directory / f"{index}.jsonl", frames, times, source=f"{index}.mp4")
        lines += [f"{index}.mp4,p{index // 2},{time_s},0.2,{name}" for time_s, name in [(2, "red"), (14, MARKUP)]]
    (directory / "events.csv").write_text("\n".join([*lines, "0.mp4,p0,99,0.2,red"]))
    run_trace(directory, *sorted(directory.glob("*.jsonl")), "--events", "events.csv", "--html", "study.html")
    return directory


def test_trial_table_has_a_row_for_each_stimulus_and_eye(study_directory):
    rows = read_csv_rows(study_directory / "study.trials.csv")
    assert len(rows) == 2 * 9
    assert [(row["trial"], row["eye"], row["valid"]) for row in rows[3:5]] == [("2", "left", "1"), ("3", "right", "0")]


def test_averages_are_by_participant_and_condition(study_directory):
    rows = read_csv_rows(study_directory / "study.averages.csv")
    assert [(row["participant"], row["trials"], row["amplitude_mm_n"]) for row in rows] == [
        ("p0", "3", "2"),
        ("p0", "2", "2"),
        ("p1", "2", "2"),
        ("p1", "2", "2"),
    ]
    assert [float(row["amplitude_mm"]) for row in rows] == pytest.approx([1.1, 2.1, 1.6, 2.6], abs=0.02)
    assert float(rows[2]["amplitude_mm_sd"]) == pytest.approx(np.std([1.4, 1.8], ddof=1), abs=0.01)


def test_interval_of_the_mean_is_over_participants(study_directory):
    epochs = analyze(*study_directory.glob("*.jsonl"), stimuli=[study_directory / "events.csv"]).epochs
    response = compute_mean_response([epoch for epoch in epochs if epoch.trial.condition == "red"])
    trough = np.nanargmin(response.mean)
    half_width_mm = 12.706 * np.std([1.1, 1.6], ddof=1) / np.sqrt(2)
    assert (response.sample_count, response.unit) == (2, "participants")
    actual_mm = 0.06 * response.mean[trough], 0.06 * (response.high - response.mean)[trough]
    assert actual_mm == pytest.approx((-1.35, half_width_mm), rel=0.01)


def test_condition_and_duration_options_select_and_complete_events(tmp_path):
    (tmp_path / "events.csv").write_text("time_s,condition\n1.5,light\n1.8,button\n")
    options = ["--events", "events.csv", "--condition", "light", "--duration", 1]
    (trial,) = run_trace(tmp_path, write_close_up(tmp_path / "a.jsonl"), *options)["reflexes"]
    assert (trial["duration_s"], trial["valid"]) == (1, True)


def test_manual_lists_every_column(study_directory, sample_rows):
    documented = set(re.findall(r"`(\w+)`", get_page_text("trace.md")))
    assert {*sample_rows[0], *Trial.__struct_fields__} - documented == set()


@pytest.mark.slow
def test_html_report_renders_in_a_browser_without_a_request(study_directory):
    from playwright.sync_api import sync_playwright

    skip_unless(chromium := shutil.which("chromium"), "needs Chromium")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.set_viewport_size({"width": 400, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (study_directory / "study.html").as_uri())
        assert requests == [url]
        assert page.locator(".means h3").nth(1).inner_text().startswith(MARKUP)
        assert page.locator(".means .band").first.bounding_box()["height"] > 20
        assert (page.locator("tr.trial").count(), page.locator("tr.invalid").count()) == (18, 2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
