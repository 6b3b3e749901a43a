"""The export pipeline: loads weights, calibrates, compiles, verifies, and writes the model directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pupilmark.backends import hardware
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.geometry.schema import PUPIL_ROLES
from pupilmark.log import log
from pupilmark.model import Precision
from pupilmark.verification.drift import DEFAULT_MAX_DRIFT
from pupilmark_calib.calibration_data import DEFAULT_MAX_FRAMES
from pupilmark_calib.ranges import CalibrationMethod, CalibrationRanges, load_shipped_ranges
from pupilmark_export import calibration
from pupilmark_export.calibration import FloatGraphs, VerificationFrames
from pupilmark_export.float_graph import FloatGraph
from pupilmark_export.lowering.selection import ALL_LOWERINGS
from pupilmark_export.lowering.strategies import Lowering
from pupilmark_export.model_writer import write_model
from pupilmark_export.pinned_layers import resolve_pinned_layers
from pupilmark_export.report import ExportReport
from pupilmark_export.targets import TARGETS
from pupilmark_export.variant_compiler import VariantCompiler
from pupilmark_train.weights import (
    SHIPPED_EYE_WEIGHTS,
    SHIPPED_LANDMARK_WEIGHTS,
    SHIPPED_SEARCH_WEIGHTS,
    Weights,
    load_weights,
)

DEFAULT_METHOD: CalibrationMethod = "percentile"
# One batch holds both eyes of a face, or four tiles of a search level.
_BATCH_SIZES: dict[NetworkRole, int] = {"eye": 2, "search": 4}
_REPORT_VERSION = 1
_CALIBRATION_ADVICE = "pass --calib with a directory or a video of faces, or --precision fp32"

_SourcedRanges = tuple[CalibrationRanges, str]
"""Ranges, and a description of their source for the report."""


@dataclass(frozen=True)
class ExportOptions:
    """The options of `pupilmark export`. Each field has the name of its Click parameter."""

    target: str = "cpu"
    precision: Precision = "int8"
    calib: str | None = None
    verify: str | None = None
    method: CalibrationMethod = DEFAULT_METHOD
    max_frames: int = DEFAULT_MAX_FRAMES
    max_drift: float = DEFAULT_MAX_DRIFT
    mixed: bool = False
    keep_float: tuple[str, ...] = ()
    lowerings: tuple[Lowering, ...] = ALL_LOWERINGS


def load_graphs(
    weights: Sequence[Path] = (), search: Path | None = None, batch_size: int = 1, with_eye: bool = True
) -> FloatGraphs:
    """Load the networks of one model, with shipped weights for each required network that is not given.

    Args:
        weights: Landmark, search or eye weights, at most one of each.
        search: Weights that must be those of a search network.
        batch_size: The landmark network's batch size. Those of the search and eye networks are fixed.
        with_eye: Whether to include an eye network, if the landmark network supports one.

    Returns:
        The graphs by role, with those of `weights` first.

    Raises:
        PupilmarkError: Weights are unreadable, two have the same role, or the model cannot use one of them.
    """
    loaded: dict[NetworkRole, Weights] = {}
    for network_weights in [*map(load_weights, weights), *([load_weights(search, "search")] if search else [])]:
        if (role := network_weights.header.recipe.traits.role) in loaded:
            raise PupilmarkError(
                f"{network_weights.path}: a second {role} network, after {loaded[role].path}; pass only one"
            )
        loaded[role] = network_weights
    user_roles = set(loaded)
    loaded["landmarks"] = loaded.get("landmarks") or load_weights(SHIPPED_LANDMARK_WEIGHTS)
    traits, schema = loaded["landmarks"].header.recipe.traits, loaded["landmarks"].network.schema
    with_eye_network = with_eye and traits.supports_eye_network
    if with_eye_network and "eye" in loaded:
        schema.require_roles(PUPIL_ROLES, f"{loaded['eye'].path}: an eye network")
    auxiliary_networks: list[tuple[NetworkRole, Path, bool]] = [
        ("search", SHIPPED_SEARCH_WEIGHTS, traits.uses_search),
        ("eye", SHIPPED_EYE_WEIGHTS, with_eye_network and bool(schema.pupil_indices)),
    ]
    for role, shipped_path, is_used in auxiliary_networks:
        if is_used:
            loaded[role] = loaded.get(role) or load_weights(shipped_path)
        elif role in loaded:
            task = loaded["landmarks"].header.recipe.task
            conflict = "--no-eye" if role == "eye" and not with_eye else f"landmark weights of task {task!r}"
            raise PupilmarkError(
                f"{loaded[role].path}: {role} weights cannot be exported with {conflict}; remove this path"
            )
    return {
        role: FloatGraph(network_weights, _BATCH_SIZES.get(role, batch_size), role in user_roles)
        for role, network_weights in loaded.items()
    }


def split_calibration_groups(graphs: FloatGraphs) -> list[FloatGraphs]:
    """Return the groups that --calib and --verify apply to: the face networks, the eye network, or both.

    A group is included if it has user-supplied weights. If neither has, the result is the face networks.
    """
    groups = [{role: graph for role, graph in graphs.items() if (role == "eye") == is_eye} for is_eye in (False, True)]
    return [group for group in groups if any(graph.is_user_supplied for graph in group.values())] or [groups[0]]


def export_model(graphs: FloatGraphs, output_directory: Path, options: ExportOptions) -> ExportReport:
    """Compile and verify `graphs`, write the model to `output_directory`, and return the report.

    Raises:
        PupilmarkError: `options.keep_float` names an unknown layer, INT8 ranges are missing, a frame source is
            unusable, or a graph exceeds `options.max_drift` or violates a target constraint. No file is written.
    """
    pinned_layers = resolve_pinned_layers(options.keep_float, graphs)
    user_ranges: list[_SourcedRanges] = []
    frames: dict[NetworkRole, VerificationFrames] = {}
    for group in split_calibration_groups(graphs):
        sourced_ranges, held_out = _calibrate(group, options)
        user_ranges += [sourced_ranges] if sourced_ranges else []
        if options.verify:
            held_out = calibration.load_verification_frames(group, options.verify, "--verify")
        frames |= dict.fromkeys(group, held_out) if held_out else {}
    frames = dict.fromkeys(graphs, calibration.generate_verification_frames(graphs)) | frames
    candidates = user_ranges + [(ranges, "shipped with the weights") for ranges in load_shipped_ranges()]
    ranges = {
        role: _find_ranges(float_graph, candidates)
        for role, float_graph in graphs.items()
        if options.precision == "int8"
    }

    compiled = []
    for role, float_graph in graphs.items():
        log.info(f"compiling the {role} network")
        verifier = frames[role].create_verifier(float_graph)
        tensors = ranges[role][0].networks[role].tensors if ranges else {}
        for target in TARGETS[options.target]:
            compiler = VariantCompiler(float_graph, target, options.precision, tensors, verifier, options.lowerings)
            compiled.append(compiler.compile(options.max_drift, options.mixed, pinned_layers[role]))

    first_ranges, ranges_source = next(iter(ranges.values()), (None, ""))
    report = ExportReport(
        format_version=_REPORT_VERSION,
        target=options.target,
        precision=options.precision,
        batch_size=graphs["landmarks"].batch_size,
        calibration=f"{first_ranges.method} on {first_ranges.frames} frames, {ranges_source}" if first_ranges else None,
        verified_on=next(iter(frames.values())).description,
        max_drift_percent=options.max_drift,
        hardware=hardware.get_hardware_name(),
        graphs={graph.path.name: variant_report for graph, variant_report in compiled},
    )
    weights = {role: float_graph.weights for role, float_graph in graphs.items()}
    calibration_summary = {"method": first_ranges.method, "frames": first_ranges.frames} if first_ranges else None
    write_model(output_directory, [graph for graph, _ in compiled], weights, report, calibration_summary)
    return report


def _calibrate(group: FloatGraphs, options: ExportOptions) -> tuple[_SourcedRanges | None, VerificationFrames | None]:
    """Return the ranges from --calib and its frames held out for verification. Either may be None."""
    if not options.calib:
        return None, None
    is_ranges_file, hold_out = options.calib.lower().endswith(".json"), not options.verify
    if options.precision != "int8":
        if is_ranges_file or not hold_out:
            return None, None
        return None, calibration.load_verification_frames(group, options.calib, "--calib")
    if not is_ranges_file:
        log.info("calibrating")
        ranges, frames = calibration.measure_ranges(
            group, options.calib, options.method, options.max_frames, hold_out=hold_out
        )
        return (ranges, "from --calib"), frames
    ranges = CalibrationRanges.load(Path(options.calib))
    for role, float_graph in group.items():
        if not ranges.matches_weights(role, float_graph.weights.sha256):
            raise PupilmarkError(
                f"{float_graph.weights.path}: {options.calib} was measured on other weights; {_CALIBRATION_ADVICE}"
            )
    return (ranges, "from a ranges file"), None


def _find_ranges(float_graph: FloatGraph, candidates: list[_SourcedRanges]) -> _SourcedRanges:
    for ranges, ranges_source in candidates:
        if ranges.matches_weights(float_graph.role, float_graph.weights.sha256):
            return ranges, ranges_source
    raise PupilmarkError(f"{float_graph.weights.path}: INT8 needs calibration; {_CALIBRATION_ADVICE}")
