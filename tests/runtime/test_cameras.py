"""Several cameras in one process: four local RTSP servers, and fake cameras for exact sequences of events."""

import json
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from pupilmark import FrameResult, Landmarker, PupilmarkError
from pupilmark.imaging.image_io import write_image
from pupilmark.sources.base import Frame
from pupilmark.sources.factory import create_sources
from pupilmark.sources.live import AuthenticationError, LiveSource
from pupilmark.streaming import process_sources
from support.cli import COMMAND, get_error_line, invoke_pupilmark
from support.records import compute_error_percent, get_record_points, parse_records
from support.rtsp_process import PASSWORD, serve_rtsp
from support.videos import read_video_times

SHIFT_PX = 24
RECORDS_PER_PHASE = 4


@pytest.fixture(scope="module")
def images(portrait):
    """Four small images, each with the face SHIFT_PX further right."""
    return [np.roll(portrait[:448:2, ::2], index * SHIFT_PX, axis=1) for index in range(4)]


@pytest.fixture(scope="module")
def servers(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cameras")
    with ExitStack() as stack:
        for index, image in enumerate(images):
            write_image(directory / f"{index}.jpg", image)
        yield [stack.enter_context(serve_rtsp(image=directory / f"{index}.jpg", fps=10)) for index in range(4)]


@pytest.fixture(scope="module")
def rtsp_run(servers, tmp_path_factory):
    """A run on four servers. The first is suspended from the start, and the second later; then both resume."""
    directory, phases = tmp_path_factory.mktemp("drawn"), {}
    arguments = [COMMAND, "run", *(server.get_url() for server in servers), "--draw", directory]
    servers[0].process.send_signal(signal.SIGSTOP)
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        stack.callback(process.kill)
        timeout = threading.Timer(120, process.kill)  # a blocked run fails the tests instead of hanging them
        timeout.start()
        stack.callback(timeout.cancel)

        def read_phase(running_servers):
            records, counts, start_time = [], Counter(), time.time()
            while min(counts[server.redacted_url] for server in running_servers) < RECORDS_PER_PHASE:
                records.append(record := json.loads(process.stdout.readline()))
                counts[record["source"]] += record["captured_at"] > start_time
            return records

        phases["stalled at the start"] = read_phase(servers[1:])
        servers[1].process.send_signal(signal.SIGSTOP)
        phases["stalled later"] = read_phase(servers[2:])
        for server in servers[:2]:
            server.process.send_signal(signal.SIGCONT)
        phases["resumed"] = read_phase(servers)
        process.send_signal(signal.SIGINT)
        records = [record for phase in phases.values() for record in phase] + parse_records(process.stdout.read())
        stderr = process.stderr.read().decode()
        process.wait()
    records_by_server = [
        [record for record in records if record["source"] == server.redacted_url] for server in servers
    ]
    return SimpleNamespace(
        phases=phases, records=records_by_server, stderr=stderr, returncode=process.returncode, directory=directory
    )


def test_running_cameras_give_records_while_one_has_not_started(rtsp_run, servers):
    sources = {record["source"] for record in rtsp_run.phases["stalled at the start"]}
    assert sources == {server.redacted_url for server in servers[1:]}


def test_running_cameras_give_records_while_one_is_stalled(rtsp_run, servers):
    sources = {record["source"] for record in rtsp_run.phases["stalled later"][-RECORDS_PER_PHASE:]}
    assert sources <= {server.redacted_url for server in servers[2:]}


def test_each_camera_has_its_own_tracker(rtsp_run, images, landmarker):
    for records, image in zip(rtsp_run.records, images, strict=True):
        expected_points = landmarker.detect(image)[0].points
        assert {face["id"] for record in records for face in record["faces"]} == {0}
        assert max(compute_error_percent(get_record_points(record), expected_points) for record in records) < 5


def test_each_camera_numbers_its_own_frames(rtsp_run):
    for records in rtsp_run.records:
        assert (np.diff([record["frame"] for record in records]) > 0).all()


def test_each_camera_gets_its_own_annotated_video(rtsp_run):
    frame_counts = [len(read_video_times(rtsp_run.directory / f"camera{index}.mp4")) for index in range(4)]
    assert frame_counts == [len(records) for records in rtsp_run.records]


def test_each_camera_gets_its_own_summary(rtsp_run, servers):
    for server, records in zip(servers, rtsp_run.records, strict=True):
        assert f"{server.redacted_url}: {len(records)} frames" in rtsp_run.stderr


def test_interrupted_cameras_exit_0(rtsp_run):
    assert rtsp_run.returncode == 0, rtsp_run.stderr


def test_passwords_are_redacted(rtsp_run):
    assert PASSWORD not in rtsp_run.stderr + json.dumps(rtsp_run.records)


def test_rejected_camera_fails_alone(servers):
    result = invoke_pupilmark("run", servers[2].get_url("wrong"), servers[3].get_url(), "--max-frames", 3, status=1)
    assert [record["source"] for record in parse_records(result.stdout)] == [servers[3].redacted_url] * 3
    assert "Unauthorized" in get_error_line(result)
    assert "retrying" not in result.stderr


def test_cameras_that_differ_only_in_redacted_parts_get_distinct_names():
    sources = create_sources([f"rtsp://127.0.0.1/live?token={token}" for token in "abc"])
    assert [source.name for source in sources] == [f"rtsp://127.0.0.1/live?***{end}" for end in ("", " (2)", " (3)")]


def create_fake_camera(name, image, failures=()):
    """Return a camera whose first connections raise `failures`, and whose next one repeats `image`."""
    failures = iter(failures)

    def connect(_):
        camera.connection_count += 1
        if error := next(failures, None):
            raise error
        for _ in count():
            yield Frame(image, image.view)
            time.sleep(0.05)

    camera = LiveSource(name, connect)
    camera.connection_count = 0
    return camera


def collect_events(cameras, landmarker, max_frames):
    """Return each camera's result count and its error."""
    result_counts, errors = Counter(), {}
    for camera, event in process_sources(cameras, landmarker, threading.Event(), max_frames):
        if isinstance(event, FrameResult):
            result_counts[camera.name] += 1
        else:
            errors[camera.name] = event.error and str(event.error)
    return result_counts, errors


def test_camera_that_starts_late_joins_the_running_one(images, landmarker):
    cameras = [create_fake_camera("late", images[0], [PupilmarkError("offline")]), create_fake_camera("b", images[1])]
    with closing(process_sources(cameras, landmarker, threading.Event())) as events:
        event = next(event for camera, event in events if camera.name == "late")
    assert len(event.faces) == 1


def test_run_ends_when_no_camera_starts(images, landmarker):
    cameras = [create_fake_camera(name, images[0], [PupilmarkError("offline")] * 99) for name in "ab"]
    assert collect_events(cameras, landmarker, None) == ({}, {"a": "a: offline", "b": "b: offline"})


def test_rejected_credentials_are_not_retried(images, landmarker):
    cameras = [create_fake_camera("a", images[0], [AuthenticationError("401")]), create_fake_camera("b", images[1])]
    assert collect_events(cameras, landmarker, 10) == ({"b": 10}, {"a": "a: 401", "b": None})
    assert cameras[0].connection_count == 1


def test_invalid_frame_ends_only_its_camera(images, portrait):
    cameras = [create_fake_camera("small", images[0][:50, :50]), create_fake_camera("large", portrait)]
    result_counts, errors = collect_events(cameras, Landmarker(backend="cpu", box=(170, 120, 200, 200)), 2)
    assert result_counts == {"large": 2}
    assert "small: the box lies outside the 50x50 image" in errors["small"]


def test_ready_frames_are_run_together(images, monkeypatch):
    cameras = [create_fake_camera(str(index), image) for index, image in enumerate(images)]
    landmarker, task_counts = Landmarker(backend="cpu"), []
    run_tasks = landmarker.run_tasks
    monkeypatch.setattr(landmarker, "run_tasks", lambda tasks: task_counts.append(len(tasks)) or run_tasks(tasks))
    with closing(process_sources(cameras, landmarker, threading.Event())) as events:
        next(events)
        while not all(camera.dropped_frame_count for camera in cameras):
            time.sleep(0.01)
        for _ in cameras:
            next(events)
    assert task_counts[-1] == 4
