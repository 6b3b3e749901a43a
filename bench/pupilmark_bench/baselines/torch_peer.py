"""Baselines for `bench` that run the shipped weights uncompiled: in PyTorch eager mode, or as a stock ONNX export."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from pupilmark.arrays import Array
from pupilmark.backends.base import Runner
from pupilmark.backends.ort.cpu import OnnxRunner
from pupilmark.geometry.points import points_to_xy
from pupilmark.geometry.schema import NAMES
from pupilmark.inference.face_detector import TwoStageDetector
from pupilmark.inference.tasks import run_task
from pupilmark.model import Graph
from pupilmark.tracking.tracker import Tracker
from pupilmark_bench.baselines.peer_worker import PointsGetter, ProcessFunction, serve_requests
from pupilmark_bench.synthetic.clips import FRAME_SECONDS
from pupilmark_export.torch_export import export_torch_network
from pupilmark_graph.serialization import serialize_model
from pupilmark_train.models.base import Network
from pupilmark_train.weights import SHIPPED_LANDMARK_WEIGHTS, SHIPPED_SEARCH_WEIGHTS, load_weights


def _create_graph(network: Network, content: bytes = b"") -> Graph:
    return Graph(
        network.input_spec.kind, "cpu", "fp32", network.input_spec.get_batch_shape(1), content, schema=network.schema
    )


class EagerRunner(Runner):
    def __init__(self, network: Network) -> None:
        super().__init__(_create_graph(network))
        self._network = network

    def _execute(self, pixels: Array) -> Sequence[Array]:
        with torch.inference_mode():
            return [output.numpy() for output in self._network(torch.from_numpy(pixels))]


def main(tool: str) -> None:
    torch.set_num_threads(1)
    networks = [load_weights(path).network for path in (SHIPPED_LANDMARK_WEIGHTS, SHIPPED_SEARCH_WEIGHTS)]
    landmarks, search = (
        EagerRunner(network)
        if tool == "eager"
        else OnnxRunner(_create_graph(network, serialize_model(export_torch_network(network, optimize=True))))
        for network in networks
    )
    face_detector = TwoStageDetector(landmarks, search)

    def get_points(points: Array | list[complex], indices: list[int] | None) -> Any:
        return points_to_xy(np.asarray(points)).tolist()

    def create_tool(still: bool, max_faces: int) -> ProcessFunction:
        tracker, times = Tracker(face_detector, max_faces, None, smooth=True), count(0, FRAME_SECONDS)

        def process_frame(frame: Array) -> list[PointsGetter]:
            if still:
                return [
                    partial(get_points, face.points) for face in run_task(face_detector.detect(frame, None, max_faces))
                ]
            return [partial(get_points, track.points) for track in run_task(tracker.update(frame, next(times)))]

        return process_frame

    serve_requests("PyTorch eager" if tool == "eager" else "stock ONNX export", create_tool, list(range(len(NAMES))))


if __name__ == "__main__":
    main(sys.argv[1])
