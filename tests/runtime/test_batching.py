"""The number of GPU launches in a frame, and trackers that share their networks."""

from collections import Counter

import numpy as np
import pytest

from pupilmark import Landmarker, PupilmarkError
from support.scenes import add_sensor_noise, draw_room, paste_head

ROLES_BY_INPUT_SIZE = {160: "search", 96: "landmarks", 64: "eye"}


@pytest.fixture(scope="module")
def engine_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("engines"))


@pytest.fixture
def count_launches(fake_gpu, engine_cache, monkeypatch):
    """Return a function that calls its argument, and returns the result and each network's launch count."""
    monkeypatch.setenv("PUPILMARK_CACHE", engine_cache)

    def count(function):
        fake_gpu.calls.clear()
        fake_gpu.launched_shapes.clear()
        result = function()
        assert fake_gpu.calls == dict.fromkeys(
            ["cudaGraphLaunch", "cudaStreamSynchronize"], len(fake_gpu.launched_shapes)
        )
        return result, Counter(ROLES_BY_INPUT_SIZE[shape[-1]] for shape in fake_gpu.launched_shapes)

    return count


def render_group(face_count, first_person=0, offset=0j):
    frame = draw_room(480, 640).copy()
    for index in range(face_count):
        paste_head(
            frame, (first_person + index) % 4, complex(110 + index % 3 * 200, 120 + index // 3 * 220) + offset, 90
        )
    return frame


def track_together(cameras, frames, time_s):
    tasks = [camera.create_track_task(frame, time_s) for camera, frame in zip(cameras, frames, strict=True)]
    return cameras[0].run_tasks(tasks)


@pytest.mark.parametrize("face_counts", [[1], [5], [2, 0, 3]])
def test_tracked_frames_cost_one_launch_per_network(count_launches, face_counts):
    with Landmarker(backend="tensorrt", max_faces=6, pupils=True) as first:
        cameras, frames = [first.clone() for _ in face_counts], list(map(render_group, face_counts))
        for _ in range(3):
            track_together(cameras, frames, 0)
        results, launch_counts = count_launches(lambda: track_together(cameras, frames, 0))
    assert list(map(len, results)) == face_counts
    assert launch_counts == {"search": 1, "landmarks": 1, "eye": 1}


@pytest.mark.parametrize("face_count", [1, 5])
def test_still_image_launch_count_is_independent_of_faces_and_tiles(count_launches, face_count):
    with Landmarker(backend="tensorrt", max_faces=6) as landmarker:
        landmarker.detect(image := render_group(face_count))
        faces, launch_counts = count_launches(lambda: landmarker.detect(image))
    assert len(faces) == face_count
    assert (launch_counts["search"], launch_counts["eye"]) == (1, 1)
    assert launch_counts["landmarks"] <= 4  # one for each refinement pass


def track_entering_faces(track_frames):
    """Return the results of `track_frames` on two videos in which faces enter, move and leave."""
    rng, results = np.random.default_rng(0), []
    for index, face_counts in enumerate([(1, 0), (1, 0), (4, 2), (4, 2), (4, 2), (2, 2), (2, 0), (4, 2)]):
        frames = [
            add_sensor_noise(render_group(face_count, camera, 2 * index), rng)
            for camera, face_count in enumerate(face_counts)
        ]
        for faces in track_frames(frames, index / 30):
            results.append([(face.id, face.points.tolist(), face.eyes) for face in faces])
    return results


@pytest.mark.parametrize("is_parallel", [False, True])
def test_batched_clones_match_independent_landmarkers(is_parallel):
    independent = [Landmarker(backend="cpu", max_faces=4, pupils=True) for _ in range(2)]
    expected = track_entering_faces(
        lambda frames, time_s: list(map(Landmarker.track, independent, frames, [time_s] * 2))
    )
    clones = [independent[0].clone() for _ in range(2)]
    for runner in clones[0].networks.get_runners():
        runner.is_parallel = is_parallel  # selects the GPU's speculative searches, with the CPU's exact arithmetic
    assert track_entering_faces(lambda frames, time_s: track_together(clones, frames, time_s)) == expected
    assert max(map(len, expected)) == 4


def test_clone_has_its_own_timestamps(landmarker, portrait):
    first = landmarker.clone()
    first.track(portrait, 5)
    assert len(first.clone().track(portrait, 0)) == 1
    with pytest.raises(PupilmarkError, match="decreased"):
        first.track(portrait, 0)
