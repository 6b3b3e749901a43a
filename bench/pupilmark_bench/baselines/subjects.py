"""Adapters that give pupilmark and its peers one interface, so that each measurement is implemented once."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.landmarker import Landmarker
from pupilmark.results import Eye
from pupilmark_bench.synthetic.clips import FRAME_SECONDS, to_rgb


class RunResult(NamedTuple):
    seconds: Array
    """(frames,) latencies."""
    points: Points
    """(frames, landmarks) of the first face, in image pixels. NaN where no face was detected."""
    eyes: Sequence[Eye] = ()
    """Both eyes of each frame's first face. Empty for a peer."""


class BenchmarkSubject(Protocol):
    name: str

    def run_frames(self, frames: Array, *, still: bool = False, restart: bool = False) -> RunResult:
        """Process and time each RGB frame.

        With `still`, the frames are independent images. Otherwise they continue the video of the previous call, unless
        `restart` resets the tracker.
        """


def _create_run_result(seconds: list[float], points: list[Any], schema: LandmarkSchema = DEFAULT_SCHEMA) -> RunResult:
    missing_points = np.full((len(schema.names), 2), np.nan)
    return RunResult(np.array(seconds), xy_to_points(np.array([missing_points if xy is None else xy for xy in points])))


class PupilmarkAdapter:
    def __init__(self, landmarker: Landmarker, name: str = "pupilmark") -> None:
        self.landmarker, self.name = landmarker, name
        self._time_s = 0.0

    def run_frames(self, frames: Array, *, still: bool = False, restart: bool = False) -> RunResult:
        if restart:
            self.landmarker.reset()
        seconds, results = [], []
        for frame in frames:
            self._time_s += FRAME_SECONDS
            start_s = time.perf_counter()
            faces = self.landmarker.detect(frame) if still else self.landmarker.track(frame, self._time_s)
            seconds.append(time.perf_counter() - start_s)
            results.append(faces)
        eyes = [eye for faces in results for face in faces[:1] for eye in face.eyes.values()]
        points = [faces[0].points if faces else None for faces in results]
        return _create_run_result(seconds, points, self.landmarker.model.schema)._replace(eyes=eyes)


EXTERNAL_PEERS = ("MediaPipe", "dlib")
PEERS = (*EXTERNAL_PEERS, "eager", "stock")


class PeerAdapter:
    """Runs a peer in a subprocess, because MediaPipe needs NumPy 1.

    The subprocess inherits the CPU affinity, and times only the tool's calls.
    """

    def __init__(self, python: Path, tool: str = "MediaPipe") -> None:
        """`python` is the interpreter of the peers' environment. Only the `EXTERNAL_PEERS` use it."""
        self._temporary_directory = tempfile.TemporaryDirectory()
        command = [str(python), "-I", str(Path(__file__).with_name("peer_worker.py")), tool]
        self._failure_message = f"{python}: cannot run {tool}; `make bench` creates the peers' environment"
        if tool not in EXTERNAL_PEERS:
            command = [sys.executable, "-m", "pupilmark_bench.baselines.torch_peer", tool]
            self._failure_message = f'the {tool} peer needs torch; in the source directory, run: pip install ".[all]"'
        with wrap_errors(python, "cannot be run", advice="`make bench` creates the peers' environment"):
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        description = self._read_response()
        self.name: str = description["name"]
        self.landmark_vertices: list[int] = description["landmark_vertices"]
        """The tool's vertex that is nearest to each of pupilmark's landmarks."""
        self.has_pupils: bool = description["has_pupils"]
        self.note: str = description["note"]
        """A caveat that is printed beside the peer's accuracy."""

    def run_frames(self, frames: Array, *, still: bool = False, restart: bool = False) -> RunResult:
        response = self._send_request(frames, still=still, restart=restart, max_faces=1, all_vertices=False)
        return _create_run_result(response["seconds"], [faces[0] if faces else None for faces in response["points"]])

    def detect_vertices(self, image: Pixels, max_faces: int) -> list[Points]:
        """Return all of the tool's vertices, in image pixels, for each face in `image`."""
        return [xy_to_points(mesh) for mesh in self.detect_meshes(image, max_faces)]

    def detect_meshes(self, image: Pixels, max_faces: int) -> list[Array]:
        """Like `detect_vertices`, as (vertices, 2) arrays, or (vertices, 3) if the tool has a depth."""
        response = self._send_request(
            to_rgb(image)[None], still=True, restart=False, max_faces=max_faces, all_vertices=True
        )
        return [np.array(mesh) for mesh in response["points"][0]]

    def _send_request(self, frames: Array, **options: bool | int) -> Any:
        path = Path(self._temporary_directory.name) / "frames.npy"
        np.save(path, np.ascontiguousarray(frames))
        assert self._process.stdin
        self._process.stdin.write(json.dumps({"frames": str(path), **options}).encode() + b"\n")
        self._process.stdin.flush()
        return self._read_response()

    def close(self) -> None:
        self._process.communicate()
        self._temporary_directory.cleanup()

    def _read_response(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            self.close()
            raise PupilmarkError(self._failure_message)
        return json.loads(line)
