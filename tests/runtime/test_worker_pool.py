"""`pupilmark run --jobs`."""

import os
import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pupilmark.cli import worker_pool
from pupilmark.imaging.image_io import write_image
from support.cli import COMMAND, get_error_line, invoke_pupilmark, run_pupilmark
from support.paths import PORTRAIT
from support.records import parse_records
from support.videos import read_video_times, write_video

LONG_VIDEO_FRAME_COUNT = 3000


@pytest.fixture(scope="module")
def small_frames(clip_frames):
    return clip_frames[:, 120:360:2, 200:440:2]


@pytest.fixture(scope="module")
def input_directory(small_frames, tmp_path_factory):
    """A video, which ends after the files that follow it; two directories with the same names; and a damaged file."""
    directory = tmp_path_factory.mktemp("inputs")
    write_video(directory / "0.mp4", small_frames[:30])
    for name in "ab":
        (directory / name).mkdir()
        write_video(directory / name / "clip.mp4", small_frames[:3])
        for index in range(5):
            write_image(directory / name / f"{index}.png", small_frames[index + 9 * (name == "b")])
    (directory / "a/2.png").write_text("no")
    return directory


@pytest.fixture(scope="module")
def runs(input_directory, tmp_path_factory):
    """The same run with --jobs 1 and --jobs 3."""
    runs = []
    for job_count in (1, 3):
        directory = tmp_path_factory.mktemp("outputs")
        options = "--jobs", job_count, "--draw", directory / "drawn", "--eye-crops", directory / "eyes"
        result = invoke_pupilmark("run", input_directory, *options, "--eye-size", 16, status=1)
        runs.append(SimpleNamespace(stdout=result.stdout, stderr=result.stderr, directory=directory))
    return runs


def test_records_are_identical(runs):
    assert len(parse_records(runs[0].stdout)) == 30 + 2 * 3 + 9
    assert runs[1].stdout == runs[0].stdout


def test_messages_and_summary_are_identical(runs):
    serial, parallel = (re.sub(r"in [\d.]+ s \(\d+ fps\)", "", run.stderr) for run in runs)
    assert "2.png: not an image" in serial
    assert parallel == serial


def test_image_outputs_are_identical(runs):
    serial, parallel = (
        {path.relative_to(run.directory): path.read_bytes() for path in run.directory.glob("*/*")} for run in runs
    )
    assert Path("drawn/4-2.jpg") in serial
    assert parallel == serial


def test_csv_is_identical_with_small_buffers(input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "_MAX_BUFFER_MEMORY_BYTES", 1)
    monkeypatch.setattr(worker_pool, "_MAX_PENDING_TASKS", 3)
    for job_count in (1, 2):
        invoke_pupilmark("run", input_directory / "b", "--jobs", job_count, "--out", tmp_path / f"{job_count}.csv")
    assert (tmp_path / "2.csv").read_bytes() == (tmp_path / "1.csv").read_bytes()


@pytest.mark.slow
def test_worker_reads_standard_input(small_frames, tmp_path):
    with write_video(tmp_path / "a.mkv", small_frames[:3]).open("rb") as file:
        result = run_pupilmark("run", PORTRAIT, "-", "--jobs", 2, stdin=file)
    assert [record["source"] for record in parse_records(result.stdout)] == [str(PORTRAIT), "-", "-", "-"]


def test_model_error_is_reported_once(input_directory):
    result = invoke_pupilmark("run", input_directory, "--jobs", 2, "--model", "missing", status=1)
    assert "missing" in get_error_line(result)


@pytest.mark.parametrize("arguments", [["987"], [PORTRAIT, "--preview"]])
def test_camera_or_preview_is_a_usage_error(arguments):
    assert "--jobs is for files" in get_error_line(invoke_pupilmark("run", *arguments, "--jobs", 2, status=2))


@pytest.mark.parametrize("seed", range(20))
def test_tasks_cover_the_sources_in_order_with_videos_alone(seed):
    rng = np.random.default_rng(seed)
    sources = [SimpleNamespace(index=index, is_still=rng.random() > 0.1) for index in range(rng.integers(1, 300))]
    tasks = [sources[source_range] for source_range in worker_pool.split_sources(sources, int(rng.integers(2, 9)))]
    assert [source for task in tasks for source in task] == sources
    assert all(len(task) == 1 or all(source.is_still for source in task) for task in tasks)


@pytest.fixture(scope="module")
def long_videos(small_frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("long_videos")
    path = write_video(directory / "a.mp4", list(small_frames) * (LONG_VIDEO_FRAME_COUNT // len(small_frames)))
    return [path, Path(shutil.copy(path, directory / "b.mp4"))]


@contextmanager
def start_run(*arguments):
    """Yield a run with --jobs 2 in its own process group, the ids of its workers, and its first record."""
    command = [COMMAND, "run", *arguments, "--jobs", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            first_line = process.stdout.readline()
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            yield process, list(map(int, children.split())), first_line
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_interrupted_run_writes_a_prefix_and_closes_its_videos(long_videos, tmp_path, send_signal, signal_number):
    with start_run(*long_videos, "--draw", tmp_path) as (process, _, first_line):
        while not (tmp_path / "b.mp4").exists():
            time.sleep(0.01)
        send_signal(process.pid, signal_number)
        records, stderr = parse_records(first_line + process.stdout.read()), process.stderr.read()
        assert process.wait() == 1
    assert [(record["source"], record["frame"]) for record in records] == [
        (str(long_videos[0]), index) for index in range(len(records))
    ]
    assert f"interrupted after {len(records)} frame" in stderr
    assert len(read_video_times(tmp_path / "a.mp4")) == len(records) < LONG_VIDEO_FRAME_COUNT
    assert read_video_times(tmp_path / "b.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["closed pipe", "SIGKILL"])
def test_workers_exit_with_their_parent(long_videos, tmp_path, interruption):
    with start_run(*long_videos, "--draw", tmp_path) as (process, _, _):
        process.stdout.close() if interruption == "closed pipe" else process.kill()
        assert "Traceback" not in process.stderr.read()  # it returns when the workers have closed the pipe too
    assert len(read_video_times(tmp_path / "a.mp4")) < LONG_VIDEO_FRAME_COUNT


@pytest.mark.slow
def test_killed_worker_is_an_error_that_names_its_file(long_videos):
    with start_run(*long_videos) as (process, worker_ids, _):
        os.kill(worker_ids[0], signal.SIGKILL)
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert f"Error: {long_videos[0]}: the worker process was killed by signal 9" in stderr


@pytest.mark.slow
def test_full_temporary_directory_is_an_error(long_videos):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    arguments = "run", *long_videos, "--backend", "cpu", "--jobs", 2
    assert "set TMPDIR" in get_error_line(run_pupilmark(*arguments, status=1, preexec_fn=limit_file_size))
