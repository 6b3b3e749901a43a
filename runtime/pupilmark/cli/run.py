"""`pupilmark run`."""

import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.core import ParameterSource

from pupilmark.cli.model_options import model_options
from pupilmark.cli.options import PATH_TYPE, POSITIVE_FLOAT, overwrite_option
from pupilmark.cli.run_loop import CameraSummaryOutput, RunSummary, stop_on_signals, write_events
from pupilmark.errors import PupilmarkError
from pupilmark.eye_regions import DEFAULT_EYE_REGION_SIZE
from pupilmark.geometry.eye_proportions import DEFAULT_IRIS_MM
from pupilmark.landmarker import (
    MAX_FACES,
    MAX_IRIS_MM,
    MAX_MM_PER_PIXEL,
    MIN_IRIS_MM,
    MIN_MM_PER_PIXEL,
    Landmarker,
    parse_box_crop,
)
from pupilmark.log import log
from pupilmark.model import Model
from pupilmark.outputs.base import Output
from pupilmark.outputs.line_writer import LineWriter
from pupilmark.outputs.record_output import RecordEncoder, RecordOutput, encode_json_record
from pupilmark.outputs.records import CsvEncoder
from pupilmark.sources.base import Source
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.factory import DECODERS, create_sources, validate_source_combination
from pupilmark.sources.file_sources import skip_own_outputs
from pupilmark.streaming import process_sources
from pupilmark.utils.output_policy import OutputPolicy

if TYPE_CHECKING:
    from pupilmark.cli.progress import ProgressOutput

_MAX_JOBS = 256


def _parse_box(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    values = re.split(r"[,;\s]+", text.strip("()[] "))
    try:
        parse_box_crop(values)
    except PupilmarkError as error:
        raise click.BadParameter(f"{text!r}; expected X,Y,W,H in pixels, with a positive size") from error
    return [float(value) for value in values]


def _parse_resolution(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    match = re.fullmatch(r"([1-9][0-9]{0,4})\s*[x*\u00d7]\s*([1-9][0-9]{0,4})", (text or "").strip().lower())
    if text is not None and not match:
        raise click.BadParameter(f"{text!r}; expected WIDTHxHEIGHT, such as 1280x720")
    return match and (int(match[1]), int(match[2]))


def _parse_address(context: click.Context, parameter: click.Parameter, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]*):)?([0-9]{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise click.BadParameter(f"{text!r}; expected HOST:PORT or PORT")
    return match[1] or "127.0.0.1", int(match[2])


def _check_records_suffix(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".jsonl", ".csv"):
        raise click.BadParameter(f"{path} ends in neither .jsonl nor .csv; for annotated images, use --draw")
    return path


@click.command()
@click.argument("source_arguments", nargs=-1, required=True, metavar="SOURCE...")
@model_options
@click.option(
    "--max-faces", type=click.IntRange(1, MAX_FACES), default=1, show_default=True, help="Maximum faces per image."
)
@click.option(
    "--min-score", type=click.FloatRange(0, 1), help="Omit faces with a lower score; 0.9 omits most failures."
)
@click.option(
    "--box",
    metavar="X,Y,W,H",
    callback=_parse_box,
    help="Detect a face, or with --eye one eye, only in this box, in pixels.",
)
@click.option("--mirror", is_flag=True, help="The source is a mirror image. Left and right remain the subject's.")
@click.option("--smooth/--no-smooth", default=True, help="Smooth the landmarks over time in video.  [default: smooth]")
@click.option("--pupils", is_flag=True, help="Measure each eye's pupil, iris and eyelids.")
@click.option("--eye", is_flag=True, help="The source is a close-up of one or both eyes: measure the pupils.")
@click.option(
    "--iris-mm",
    type=click.FloatRange(MIN_IRIS_MM, MAX_IRIS_MM),
    default=DEFAULT_IRIS_MM,
    show_default=True,
    help="The assumed iris diameter in mm, which sets the scale of pupil diameters.",
)
@click.option(
    "--mm-per-pixel",
    type=click.FloatRange(MIN_MM_PER_PIXEL, MAX_MM_PER_PIXEL),
    help="The scale of a calibrated rig at the eye's distance. Millimeters then need no iris.",
)
@click.option(
    "--out",
    type=PATH_TYPE,
    callback=_check_records_suffix,
    help="Write records to this .jsonl or .csv file, not to standard output.",
)
@click.option(
    "--draw", type=PATH_TYPE, help="A directory for annotated copies or, for one source, an image or video file."
)
@click.option("--eye-crops", type=PATH_TYPE, help="A directory for upright crops of each eye.")
@click.option(
    "--eye-size",
    type=click.IntRange(16, 2048),
    default=DEFAULT_EYE_REGION_SIZE,
    show_default=True,
    help="The side of each eye crop, in pixels.",
)
@click.option("--eye-images", is_flag=True, help="Write a video's eye crops as PNG files instead of video.")
@click.option("--preview", is_flag=True, help="Serve the annotated frame and the eye crops to a browser.")
@click.option(
    "--preview-address",
    default="127.0.0.1:8765",
    show_default=True,
    metavar="HOST:PORT",
    callback=_parse_address,
    help="The address that --preview listens on.",
)
@click.option(
    "--resolution", metavar="WxH", callback=_parse_resolution, help="Request this resolution from the camera."
)
@click.option(
    "--fps",
    type=POSITIVE_FLOAT,
    help="The frame rate of numbered images, a stack or a raw stream, or the rate to request from a camera.",
)
@click.option(
    "--exposure", type=POSITIVE_FLOAT, metavar="MS", help="Request this exposure from the camera, in milliseconds."
)
@click.option(
    "--decoder",
    type=click.Choice(DECODERS),
    default="auto",
    help="Video decoder. auto uses a Jetson's hardware decoder if present.",
)
@click.option("--max-frames", type=click.IntRange(1), help="Stop each source after this many frames.")
@click.option(
    "--jobs",
    type=click.IntRange(1, _MAX_JOBS),
    default=1,
    show_default=True,
    help="Spread files over this many processes. The records and their order stay the same.",
)
@overwrite_option
def run(
    source_arguments: tuple[str, ...],
    decoder: str,
    max_frames: int | None,
    jobs: int,
    out: Path | None,
    preview: bool,
    preview_address: tuple[str, int],
    overwrite: bool,
    **options: Any,
) -> None:
    """Write one record for each image or frame of each SOURCE.

    A SOURCE is an image, a video, a directory, a glob, - for a pipe, a camera index, /dev/videoN, csi://N, rtsp://...,
    gst:PIPELINE, or env:NAME for the source in that environment variable. Files are read in order, and cameras
    concurrently.
    """
    settings = CameraSettings(options.pop("resolution"), options.pop("fps"), options.pop("exposure"))
    image_options = _ImageOutputOptions(*map(options.pop, _ImageOutputOptions._fields))
    _check_eye_options(options, image_options)
    sources = _create_sources(source_arguments, settings, decoder, image_options)
    is_live = sources[0].is_live
    if jobs > 1 and (is_live or preview):
        raise click.UsageError("--jobs is for files, and cannot be combined with a camera or --preview")

    input_paths = [path for source in sources for path in source.input_paths]
    stop_event = threading.Event()
    with OutputPolicy("run", input_paths, overwrite=overwrite, compare_contents=True) as policy, ExitStack() as stack:
        policy.claim_files(out)
        header, encode_record = _create_record_encoder(out, options)
        record_writer = stack.enter_context(closing(LineWriter(out, header)))
        outputs = [
            stack.enter_context(closing(output)) for output in _create_image_outputs(sources, policy, image_options)
        ]
        if (job_count := min(jobs, len(sources))) > 1:
            from pupilmark.cli.worker import RunPlan
            from pupilmark.cli.worker_pool import WorkerPool

            summary = RunSummary()
            plan = RunPlan(sources, options, max_frames, encode_record, outputs, stop_event)
            stack.enter_context(stop_on_signals(stop_event))  # before the fork, so that the workers inherit it
            pool = stack.enter_context(closing(WorkerPool(plan, job_count, record_writer.write, summary)))
            progress = _create_progress_output(sources, stack)  # after the fork, since tqdm starts a thread
            pool.run(progress.show_totals if progress else None)
        else:
            landmarker = stack.enter_context(Landmarker(**options))
            outputs.insert(0, RecordOutput(encode_record, record_writer.write))
            if preview:
                from pupilmark.outputs.preview import PreviewServer

                outputs.append(stack.enter_context(closing(PreviewServer(*preview_address, sources))))
            if progress := _create_progress_output(sources, stack):
                outputs.append(progress)
            if is_live:
                outputs.append(CameraSummaryOutput(sources))
            summary = RunSummary()
            with stop_on_signals(stop_event):
                write_events(process_sources(sources, landmarker, stop_event, max_frames), outputs, summary)

    was_interrupted = stop_event.is_set() and not is_live
    if summary.frame_count or not summary.failed_source_count:
        log.info(f"{'interrupted after ' if was_interrupted else ''}{summary}")
    if summary.failed_source_count or was_interrupted:
        raise SystemExit(1)


class _ImageOutputOptions(NamedTuple):
    draw: Path | None
    eye_crops: Path | None
    eye_size: int
    eye_images: bool


def _check_eye_options(options: dict[str, Any], image_options: _ImageOutputOptions) -> None:
    if options["eye"] and (image_options.eye_crops or options["max_faces"] > 1):
        raise click.UsageError("--eye-crops and --max-faces are for faces, and cannot be combined with --eye")
    if options["mm_per_pixel"] is not None:
        if not (options["pupils"] or options["eye"]):
            raise click.UsageError("--mm-per-pixel scales pupil diameters, so it needs --pupils or --eye")
        if click.get_current_context().get_parameter_source("iris_mm") != ParameterSource.DEFAULT:
            raise click.UsageError("--mm-per-pixel and --iris-mm both set the scale; pass only one")
    if image_options.eye_crops and not (schema := Model.open(options["model"]).schema).eye_center_indices:
        schema.require_roles(("right_eye", "left_eye"), "--eye-crops")


def _create_sources(
    arguments: Sequence[str], settings: CameraSettings, decoder: str, image_options: _ImageOutputOptions
) -> list[Source]:
    output_directories = [path.resolve() for path in (image_options.draw, image_options.eye_crops) if path]
    # A shell glob also matches pupilmark's outputs.
    sources = skip_own_outputs("the output directory", create_sources(arguments, settings, decoder), output_directories)
    try:
        validate_source_combination(sources, settings)
    except PupilmarkError as error:
        raise click.UsageError(str(error)) from error
    return sources


def _create_record_encoder(out: Path | None, options: dict[str, Any]) -> tuple[bytes, RecordEncoder]:
    """Return the header and the encoder for the format of `out`."""
    if out and out.suffix.lower() == ".csv":
        encoder = CsvEncoder(Model.open(options["model"]).schema, options["pupils"], options["eye"])
        return encoder.header, encoder.encode
    return b"", encode_json_record


def _create_image_outputs(
    sources: Sequence[Source], policy: OutputPolicy, options: _ImageOutputOptions
) -> Iterator[Output]:
    # Imported on demand: start-up time and memory count on a device.
    if options.draw:
        from pupilmark.outputs.annotated import AnnotatedOutput

        yield AnnotatedOutput(options.draw, sources, policy)
    if options.eye_crops:
        from pupilmark.outputs.eye_crops import EyeCropOutput

        yield EyeCropOutput(options.eye_crops, sources, options.eye_size, options.eye_images)


def _create_progress_output(sources: Sequence[Source], stack: ExitStack) -> "ProgressOutput | None":
    if not sys.stderr.isatty() or (len(sources) == 1 and sources[0].is_still):
        return None
    from pupilmark.cli.progress import ProgressOutput

    return stack.enter_context(closing(ProgressOutput(sources)))
