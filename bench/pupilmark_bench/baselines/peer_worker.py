"""Runs a third-party tool in the peers' own Python environment, so this file must not import pupilmark.

The first output line is a JSON description of the tool. Each input line is then a request: {"frames": a .npy path,
"still": bool, "restart": bool, "max_faces": int, "all_vertices": bool}. Each response line has, for every frame, the
elapsed seconds and each face's points: all of the tool's vertices, or the 17 nearest to pupilmark's landmarks.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

PointsGetter = Callable[[list[int] | None], Any]
"""Returns [x, y] for the given vertex indices of one face, or for all vertices, then with z if the tool has a depth.
Called outside the timed section."""
ProcessFunction = Callable[[Any], list[PointsGetter]]
"""Returns one `PointsGetter` for each face in an RGB frame."""

MESH_VERTICES = [70, 107, 336, 300, 33, 159, 133, 145, 362, 386, 263, 374, 468, 473, 1, 61, 291]
IBUG_VERTICES = [17, 21, 22, 26, 36, 37, 39, 41, 42, 44, 45, 46, 38, 43, 30, 48, 54]
DLIB_MODEL = Path(sys.prefix) / "usr/share/dlib/shape_predictor_68_face_landmarks.dat"


def serve_requests(
    name: str,
    create_tool: Callable[[bool, int], ProcessFunction],
    landmark_vertices: list[int],
    *,
    has_pupils: bool = True,
    note: str = "",
) -> None:
    """Answer requests from stdin until it closes.

    `create_tool(still, max_faces)` returns a new instance of the tool, for independent images or for video.
    """
    tools: dict[tuple[bool, int], ProcessFunction] = {}
    description = {"name": name, "landmark_vertices": landmark_vertices, "has_pupils": has_pupils, "note": note}
    print(json.dumps(description), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        mode = request["still"], request["max_faces"]
        if request["restart"] or mode not in tools:
            tools[mode] = create_tool(*mode)
        seconds, results = [], []
        for frame in np.load(request["frames"]):
            start_s = time.perf_counter()
            results.append(tools[mode](frame))
            seconds.append(time.perf_counter() - start_s)
        # After the last frame, so that this work does not evict the tool from the CPU's caches.
        indices = None if request["all_vertices"] else landmark_vertices
        points = [[get_points(indices) for get_points in faces] for faces in results]
        print(json.dumps({"seconds": seconds, "points": points}), flush=True)


def serve_mediapipe() -> None:
    import mediapipe

    def get_points(landmarks: Any, size: tuple[int, int], indices: list[int] | None) -> Any:
        if indices is None:
            return (np.array([[point.x, point.y, point.z] for point in landmarks]) * (*size, size[0]) - 0.5).tolist()
        return (np.array([[landmarks[index].x, landmarks[index].y] for index in indices]) * size - 0.5).tolist()

    def create_tool(still: bool, max_faces: int) -> ProcessFunction:
        mesh = mediapipe.solutions.face_mesh.FaceMesh(still, max_faces, refine_landmarks=True)

        def process_frame(frame: Any) -> list[PointsGetter]:
            faces = mesh.process(frame).multi_face_landmarks or []
            return [partial(get_points, face.landmark, frame.shape[1::-1]) for face in faces]

        return process_frame

    serve_requests(f"MediaPipe {mediapipe.__version__}", create_tool, MESH_VERTICES)


def serve_dlib() -> None:
    """dlib has no tracker, so video uses its best case: one detection, and then a box that follows the nose tip."""
    import dlib

    detector, predictor = dlib.get_frontal_face_detector(), dlib.shape_predictor(str(DLIB_MODEL))

    def get_points(shape: Any, indices: list[int] | None) -> Any:
        return [[shape.part(index).x, shape.part(index).y] for index in indices or range(shape.num_parts)]

    def create_tool(still: bool, max_faces: int) -> ProcessFunction:
        tracking_state: list[Any] = []

        def process_frame(frame: Any) -> list[PointsGetter]:
            boxes = tracking_state[:1] or list(detector(frame))[:max_faces]
            shapes = [predictor(frame, box) for box in boxes]
            if shapes and not still:
                box, nose = boxes[0], shapes[0].part(30)
                offset = tracking_state[1] if tracking_state else box.center() - nose
                tracking_state[:] = dlib.translate_rect(box, nose + offset - box.center()), offset
            return [partial(get_points, shape) for shape in shapes]

        return process_frame

    # The model was trained on the whole 300-W archive, so its error on 300W is probably a training error.
    serve_requests(f"dlib {dlib.__version__}", create_tool, IBUG_VERTICES, has_pupils=False, note="trained on 300-W")


if __name__ == "__main__":
    {"MediaPipe": serve_mediapipe, "dlib": serve_dlib}[sys.argv[1]]()
