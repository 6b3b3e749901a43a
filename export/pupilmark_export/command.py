"""`pupilmark export` and `pupilmark calibrate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from pupilmark.cli.options import PATH_TYPE, POSITIVE_FLOAT, json_option, overwrite_option, print_report, require_suffix
from pupilmark.errors import PupilmarkError
from pupilmark.model import MANIFEST_FILE, Precision
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark.verification.drift import DEFAULT_MAX_DRIFT
from pupilmark_calib.calibration_data import DEFAULT_MAX_FRAMES
from pupilmark_calib.ranges import CalibrationMethod, CalibrationRanges
from pupilmark_export.calibration import FloatGraphs, VerificationFrames, generate_verification_frames, measure_ranges
from pupilmark_export.lowering.selection import parse_lowering
from pupilmark_export.lowering.strategies import Lowering
from pupilmark_export.model_directory_claim import claim_model_directory
from pupilmark_export.pipeline import DEFAULT_METHOD, ExportOptions, export_model, load_graphs, split_calibration_groups
from pupilmark_export.targets import CPU_TARGET, TARGETS
from pupilmark_export.variant_compiler import VariantCompiler
from pupilmark_train.weights import SHIPPED_LANDMARK_WEIGHTS


def _add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.argument("weights", nargs=-1, type=PATH_TYPE),
        overwrite_option,
        click.option("--search", type=PATH_TYPE, help="Search network weights to use instead of the shipped ones."),
        click.option(
            "--method",
            type=click.Choice(get_args(CalibrationMethod), case_sensitive=False),
            default=DEFAULT_METHOD,
            show_default=True,
            help="Calibration method that computes each activation range.",
        ),
        click.option(
            "--max-frames",
            type=click.IntRange(1),
            default=DEFAULT_MAX_FRAMES,
            show_default=True,
            help="Calibrate on at most this many frames, sampled evenly from --calib.",
        ),
    ):
        command = option(command)
    return command


def _list_weights(weights: tuple[Path, ...], search: Path | None) -> list[Path]:
    return [*(weights or [SHIPPED_LANDMARK_WEIGHTS]), *filter(None, [search])]


def _parse_lowering_option(context: click.Context, parameter: click.Parameter, name: str) -> tuple[Lowering, ...]:
    try:
        return parse_lowering(name)
    except PupilmarkError as error:
        raise click.BadParameter(str(error)) from error


@click.command()
@click.option("--out", required=True, type=PATH_TYPE, help="The model directory to write.")
@click.option(
    "--target",
    type=click.Choice(list(TARGETS), case_sensitive=False),
    default="cpu",
    show_default=True,
    help="The inference runtime to compile for. jetson and rtx also write the CPU graphs.",
)
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision), case_sensitive=False),
    default="int8",
    show_default=True,
    help="Precision of the hidden convolutions. fp16 requires --target jetson or rtx.",
)
@click.option("--calib", metavar="SOURCE", help="A directory, dataset or video of faces, or a ranges file (.json).")
@click.option("--verify", metavar="SOURCE", help="A directory or video of faces to measure drift on.")
@click.option(
    "--max-drift",
    type=POSITIVE_FLOAT,
    default=DEFAULT_MAX_DRIFT,
    show_default=True,
    metavar="PERCENT",
    help="Fail if the mean landmark error against PyTorch exceeds this percentage of the interpupillary distance.",
)
@click.option(
    "--mixed", is_flag=True, help="Mixed precision: keep a minimal set of layers in FP32 to meet --max-drift."
)
@click.option(
    "--keep-float",
    multiple=True,
    metavar="LAYER",
    help="Keep this layer of the landmark network in FP32, or search:LAYER or eye:LAYER. May be repeated.",
)
@click.option(
    "--lowering",
    "lowerings",
    default="auto",
    callback=_parse_lowering_option,
    help="SpatialModel lowering: auto, literal, by-edge, rankN, rankN-product or rankN-coarseS.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="Faces per run of the landmark network: the CPU's maximum, and the count that a GPU engine is tuned for.",
)
@click.option("--eye/--no-eye", default=True, help="Include the eye network, which --pupils and --eye need.")
@json_option
@_add_shared_options
def export(
    weights: tuple[Path, ...],
    search: Path | None,
    out: Path,
    batch: int,
    eye: bool,
    json_path: Path | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Compile WEIGHTS into a verified model directory.

    Each of WEIGHTS is a landmark, search or eye network. Shipped weights are used for any network that is not given.
    """
    export_options = ExportOptions(**options)
    if not any(export_options.precision in target.precisions for target in TARGETS[export_options.target]):
        raise click.UsageError(
            f"--precision {export_options.precision} is not supported by --target {export_options.target}; "
            "pass --precision int8 or fp32, or --target jetson or rtx"
        )
    if json_path and json_path.resolve() == (out / MANIFEST_FILE).resolve():
        raise click.UsageError(
            f"--json {json_path} would overwrite the model's manifest; choose another path for the report"
        )
    weights_paths, other_inputs = _list_weights(weights, search), [export_options.calib, export_options.verify]
    with OutputPolicy("export", weights_paths, other_inputs=other_inputs, overwrite=overwrite) as policy:
        graphs = load_graphs(weights, search, batch, eye)
        claim_model_directory(policy, out, graphs)
        policy.claim_files(json_path)
        print_report(export_model(graphs, out, export_options), json_path)
    click.echo(f"\nwrote {out}")


@click.command()
@click.option(
    "--calib", required=True, metavar="SOURCE", help="A directory, dataset or video of faces. No labels are needed."
)
@click.option(
    "--out", required=True, type=PATH_TYPE, callback=require_suffix(".json"), help="The ranges file to write (.json)."
)
@click.option("--sensitivity", is_flag=True, help="Print the drift caused by quantizing each layer on its own.")
@_add_shared_options
def calibrate(
    weights: tuple[Path, ...],
    search: Path | None,
    calib: str,
    out: Path,
    method: CalibrationMethod,
    max_frames: int,
    sensitivity: bool,
    overwrite: bool,
) -> None:
    """Measure the INT8 activation ranges of WEIGHTS (default: shipped), for `pupilmark export --calib FILE`."""
    with OutputPolicy("calibrate", [*_list_weights(weights, search), Path(calib)], overwrite=overwrite) as policy:
        policy.claim_files(out)
        groups = split_calibration_groups(load_graphs(weights, search))
        results = [measure_ranges(group, calib, method, max_frames, hold_out=sensitivity) for group in groups]
        ranges = results[0][0]
        for group_ranges, _ in results[1:]:
            ranges.networks |= group_ranges.networks
        ranges.save(out)
    click.echo(f"wrote {out}: {method} on {ranges.frames} frames")
    if sensitivity:
        for group, (_, held_out) in zip(groups, results, strict=True):
            _print_sensitivity(group, ranges, held_out or generate_verification_frames(group))


def _print_sensitivity(graphs: FloatGraphs, ranges: CalibrationRanges, frames: VerificationFrames) -> None:
    click.echo(f"drift with one layer in INT8, % of interpupillary distance or iris diameter, on {frames.description}")
    for role, float_graph in graphs.items():
        verifier = frames.create_verifier(float_graph)
        compiler = VariantCompiler(float_graph, CPU_TARGET, "int8", ranges.networks[role].tensors, verifier)
        for layer, drift in compiler.measure_sensitivity().items():
            click.echo(f"{role:<11}{layer:<11}{drift.mean_percent:.3f}")
