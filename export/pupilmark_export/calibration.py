"""Runs the float graphs on a user's frames to measure activation ranges, and collects frames for verification."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pupilmark.backends.ort.cpu import OnnxRunner
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.inference.face_detector import TwoStageDetector
from pupilmark.inference.pupil_estimator import PupilEstimator
from pupilmark.model import Model
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_calib import calibration_data
from pupilmark_calib.calibration_data import InputExtractor, NetworkInputs, generate_calibration_inputs
from pupilmark_calib.observer import RangeObserver
from pupilmark_calib.ranges import FORMAT_VERSION, CalibrationMethod, CalibrationRanges, NetworkRanges
from pupilmark_export.float_graph import FloatGraph
from pupilmark_export.targets import CPU_TARGET
from pupilmark_export.verification.verifier import Verifier

MAX_VERIFICATION_FRAMES = 256
_HOLD_OUT_INTERVAL = 5
_SAMPLE_INPUT_COUNT = 64

FloatGraphs = Mapping[NetworkRole, FloatGraph]


@dataclass(frozen=True)
class VerificationFrames:
    inputs: list[NetworkInputs]
    description: str

    def create_verifier(self, graph: FloatGraph) -> Verifier:
        return Verifier(graph.weights.network, [inputs[graph.role] for inputs in self.inputs], self.description)


def measure_ranges(
    graphs: FloatGraphs, source: str, method: CalibrationMethod, max_frames: int, *, hold_out: bool
) -> tuple[CalibrationRanges, VerificationFrames | None]:
    """Measure the activation ranges of one calibration group: the face networks, or the eye network.

    Args:
        graphs: One group from `split_calibration_groups`.
        source: An image, video, directory or glob pattern.
        method: How a range is computed from the activations.
        max_frames: The maximum number of frames to sample from `source`.
        hold_out: Whether to reserve every fifth usable frame for verification.

    Returns:
        The ranges, and the held-out frames or None if there are none.

    Raises:
        PupilmarkError: `source` is unreadable or live, or has no usable frame.
    """
    observers = {
        role: RangeObserver(graph.lower_for_target(CPU_TARGET).model, method) for role, graph in graphs.items()
    }
    held_out: list[NetworkInputs] = []
    frame_count = 0
    schema = graphs["landmarks"].schema if "landmarks" in graphs else DEFAULT_SCHEMA
    for frame_number, inputs in enumerate(
        generate_calibration_inputs(source, _create_input_extractor(graphs), max_frames, schema=schema), 1
    ):
        if hold_out and frame_number % _HOLD_OUT_INTERVAL == 0 and len(held_out) < MAX_VERIFICATION_FRAMES:
            held_out.append(inputs)
            continue
        frame_count += 1
        for role, observer in observers.items():
            observer.add(inputs[role])
    if "search" in graphs:
        # A user's frames show few face sizes and rolls, but the search network must not clip at any of them.
        for index, pixels in enumerate(generate_sample_inputs(graphs["search"].input_spec, _SAMPLE_INPUT_COUNT)):
            observers["search"].add(np.rot90(pixels, index // 4))
    networks = {role: NetworkRanges(graphs[role].weights.sha256, observers[role].compute_ranges()) for role in graphs}
    frames = VerificationFrames(held_out, f"{len(held_out)} frames held out of --calib") if held_out else None
    return CalibrationRanges(FORMAT_VERSION, method, frame_count, networks), frames


def load_verification_frames(graphs: FloatGraphs, source: str, option_name: str) -> VerificationFrames:
    """Sample frames from `source`, test sets included. The report names `option_name` as their origin."""
    inputs = list(
        generate_calibration_inputs(
            source, _create_input_extractor(graphs), MAX_VERIFICATION_FRAMES, allow_test_sets=True
        )
    )
    return VerificationFrames(inputs, f"{len(inputs)} frames of {option_name}")


def generate_verification_frames(graphs: FloatGraphs) -> VerificationFrames:
    """Return augmented crops of the bundled portraits, for when the user supplies no frames."""
    inputs_by_network = [
        generate_sample_inputs(graph.input_spec, _SAMPLE_INPUT_COUNT, graph.schema) for graph in graphs.values()
    ]
    inputs = [dict(zip(graphs, row, strict=True)) for row in zip(*inputs_by_network, strict=True)]
    return VerificationFrames(inputs, f"{len(inputs)} varied views of the two public-domain portraits")


def _create_input_extractor(graphs: FloatGraphs) -> InputExtractor:
    def create_runner(role: NetworkRole) -> OnnxRunner:
        return OnnxRunner(graphs[role].to_cpu_graph())

    if "search" in graphs:
        return partial(
            calibration_data.extract_two_stage_inputs,
            face_detector=TwoStageDetector(create_runner("landmarks"), create_runner("search")),
        )
    shipped_model = Model.open()
    face_detector = TwoStageDetector(
        OnnxRunner(shipped_model.load_graph("landmarks", "cpu")), OnnxRunner(shipped_model.load_graph("search", "cpu"))
    )
    if "eye" in graphs:
        return partial(
            calibration_data.extract_eye_inputs,
            face_detector=face_detector,
            pupil_estimator=PupilEstimator(create_runner("eye")),
        )
    return partial(
        calibration_data.extract_single_stage_inputs,
        face_detector=face_detector,
        input_spec=graphs["landmarks"].input_spec,
    )
