"""`pupilmark doctor`."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version

import click
import numpy as np

from pupilmark.backends import cuda, hardware
from pupilmark.backends.base import Backend
from pupilmark.backends.cache import get_cache_directory
from pupilmark.backends.selection import BACKENDS, get_unusable_reason
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import xy_to_points
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.model import Model
from pupilmark.results import Face
from pupilmark.sources import argus, gstreamer
from pupilmark.verification.sample_inputs import PORTRAITS

_MAX_CROP_OFFSET = 0.25  # in face crop sides, for a schema without eyes
_MAX_PUPIL_ERROR = 0.1  # as a fraction of the face crop's side


@click.command()
@click.option("--model", "model_name", metavar="DIR|NAME", help="The model to self-test.  [default: default]")
def doctor(model_name: str | None) -> None:
    """Report the hardware and backends, and self-test each usable backend on a sample image. Exits 1 on failure."""
    model = Model.open(model_name)
    for label, text in _describe_system():
        click.echo(f"{label:<14}{text}")
    click.echo("\nbackends")
    has_failure = False
    for backend in BACKENDS.values():
        unusable_reason = get_unusable_reason(backend, model)
        try:
            status = (
                f"not usable: {unusable_reason}"
                if unusable_reason
                else f"ok: {backend.get_version_string()}; {_run_self_test(model, backend)}"
            )
        except PupilmarkError as error:
            status, has_failure = f"FAILED: {error}", True
        click.echo(f"{backend.name:<14}{status}")
    if has_failure:
        raise SystemExit(1)


def _describe_system() -> Iterator[tuple[str, str]]:
    yield "pupilmark", f"{version('pupilmark')}, Python {platform.python_version()}"
    yield "board", hardware.get_hardware_name()
    jetpack = hardware.get_jetpack_version()
    if jetpack:
        major, release = jetpack
        advice = (
            "; its TensorRT is too old, so use --backend cpu or upgrade to JetPack 6" if major and major < 6 else ""
        )
        yield "JetPack", f"{major or 'unknown'} (Jetson Linux {release}){advice}"
        mode = hardware.get_power_mode()
        yield "power mode", f"{mode}; `sudo nvpmodel -m ID` changes it" if mode else "unknown; run `sudo nvpmodel -q`"
    else:
        yield (
            "JetPack",
            "release file not found; is this a container?" if hardware.is_jetson() else "none: not a Jetson",
        )
        yield "power mode", "not applicable"
    yield "CUDA", cuda.get_unavailable_reason() or f"{cuda.get_driver_version()}, {cuda.get_device_name()}"
    yield "TensorRT", ", ".join(_list_tensorrt_versions()) or "not installed"
    if gstreamer.has_element("matroskamux"):
        advice = "no; it comes with nvidia-l4t-gstreamer" if jetpack else "no"
        yield "GStreamer", f"hardware decoder: {'yes' if gstreamer.has_element('nvv4l2decoder') else advice}"
        yield "CSI camera", _describe_csi_camera() if gstreamer.has_element("nvarguscamerasrc") else advice
    else:
        yield (
            "GStreamer",
            "missing, and needed for csi://; sudo apt install gstreamer1.0-tools gstreamer1.0-plugins-good",
        )
    try:
        yield "cache", str(get_cache_directory())
    except PupilmarkError as error:
        yield "cache", str(error)


def _describe_csi_camera() -> str:
    try:
        return "csi://0: " + ", ".join(map(str, argus.list_sensor_modes(0)))
    except PupilmarkError as error:
        return f"none: {error}"


def _list_tensorrt_versions() -> Iterator[str]:
    for name in ("tensorrt", "tensorrt_rtx"):
        with suppress(ImportError, OSError):  # the backend's own line gives the cause
            yield f"{name} {import_module(name).__version__}"


def _is_at_expected_position(face: Face, expected_pupils: tuple[complex, complex], expected_crop: Crop) -> bool:
    points, side = xy_to_points(face.points), abs(expected_crop.side)
    if not face.schema.eye_center_indices:
        return abs(Crop.from_landmarks(points, face.schema).center - expected_crop.center) <= _MAX_CROP_OFFSET * side
    eyes = np.array([points[indices].mean() for indices in face.schema.eye_center_indices])
    return bool(np.abs(eyes - expected_pupils).max() <= _MAX_PUPIL_ERROR * side)


def _run_self_test(model: Model, backend: Backend) -> str:
    portrait = PORTRAITS[0]
    # Only a model with a search network is expected to find the face without a box.
    image = read_image(portrait.path)
    box = None if model.has_network("search") else portrait.box
    with Landmarker(model.directory, backend.name, pupils=model.has_network("eye")) as landmarker:
        faces = landmarker.detect(image, box)
        if not faces or not _is_at_expected_position(faces[0], portrait.pupils, portrait.crop):
            raise PupilmarkError(
                "the sample image's face was not found at its expected position; export or install the model again"
            )
        latency_ms = 1000 * np.median(list(measure_run_seconds(landmarker.networks.landmarks, 200)))
    return f"self-test passed, graph {latency_ms:.2f} ms"
