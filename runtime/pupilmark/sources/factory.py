"""Create sources from SOURCE arguments. FFmpeg is imported only if a source needs it."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.log import log
from pupilmark.sources.base import InvalidSource, Source
from pupilmark.sources.camera_settings import CameraSettings
from pupilmark.sources.file_sources import FileSourceFactory, join_sequences
from pupilmark.sources.live import LiveSource
from pupilmark.utils.credentials import redact_credentials

if TYPE_CHECKING:
    from pupilmark.sources.video import Decoder

DECODERS = ("auto", "software", "gstreamer")
_DEFAULT_SETTINGS = CameraSettings()
_LIVE_SOURCE_PATTERN = re.compile(r"\d+$|/dev/(video|v4l/)|(csi|rtsps?)://|gst:", re.IGNORECASE)


def create_sources(
    arguments: Iterable[str], settings: CameraSettings = _DEFAULT_SETTINGS, decoder: str = "auto"
) -> list[Source]:
    """Return the sources that `arguments` name. Directories and globs expand in natural sort order.

    Args:
        arguments: Paths, globs, "-", camera indices, URLs, "gst:PIPELINE" or "env:NAME".
        settings: Camera settings. `settings.fps` is also the frame rate of numbered images, stacks and raw streams.
        decoder: One of DECODERS.

    Raises:
        PupilmarkError: A live source is malformed, or its environment variable is not set. A missing or unreadable
            file raises later, from its source's `read_frames`.
    """
    if decoder not in DECODERS:
        raise PupilmarkError(f"unknown decoder {decoder!r}; choose {', '.join(DECODERS)}")
    file_factory = FileSourceFactory(partial(_get_decoder, decoder), settings.fps)
    sources: list[Source] = []
    for argument in map(_resolve_environment_reference, arguments):
        sources += (
            [_create_live_source(argument, settings, decoder)] if _is_live(argument) else file_factory.expand(argument)
        )
    _number_cameras([source for source in sources if isinstance(source, LiveSource)])
    return join_sequences(sources, settings.fps) if settings.fps else sources


def validate_source_combination(sources: Sequence[Source], settings: CameraSettings) -> None:
    """Raise PupilmarkError unless `sources` can be processed together, and each of `settings` applies to one."""
    files = [source for source in sources if not source.is_live]
    if 0 < len(files) < len(sources):
        raise PupilmarkError(
            f"{files[0].name}: not a camera, but another source is; a camera never ends, so process files separately"
        )
    if (settings.resolution or settings.exposure_ms) and not any(source.takes_camera_settings for source in sources):
        raise PupilmarkError("--resolution and --exposure apply only to a USB or CSI camera")
    if not settings.fps:
        return
    if not any(source.takes_fps or isinstance(source, InvalidSource) for source in sources):
        raise PupilmarkError(
            "--fps applies only to numbered images, a stack, a raw stream, or a USB or CSI camera; "
            f"{sources[0].name} is none of them"
        )
    if stills := [source.name for source in sources if source.is_still and not isinstance(source, InvalidSource)]:
        log.warning(f"--fps does not apply to {len(stills)} images outside any numbered sequence, such as {stills[0]}")


def _number_cameras(cameras: Sequence[LiveSource]) -> None:
    """Give several cameras distinct names. Their URLs may differ only in a part that is redacted."""
    name_counts: Counter[str] = Counter()
    for index, camera in enumerate(cameras if len(cameras) > 1 else []):
        name_counts[camera.name] += 1
        camera.camera_index = index
        if name_counts[camera.name] > 1:
            camera.name += f" ({name_counts[camera.name]})"


def _is_live(argument: str) -> bool:
    return bool(_LIVE_SOURCE_PATTERN.match(argument)) and not (argument.isdigit() and Path(argument).exists())


def _resolve_environment_reference(argument: str) -> str:
    """Replace `env:NAME` with that variable's value. This syntax keeps passwords out of the process list."""
    match = re.fullmatch(r"env:(\w+)", argument)
    if match and not os.environ.get(match[1], "").strip():
        raise PupilmarkError(
            f"{argument}: the environment variable {match[1]} is not set; export the source's URL in it"
        )
    return os.environ[match[1]].strip() if match else argument


def _create_live_source(argument: str, settings: CameraSettings, decoder: str) -> Source:
    from pupilmark.sources import cameras

    scheme, _, location = argument.partition(":")
    scheme = scheme.lower()
    if scheme.startswith("rtsp"):
        return LiveSource(argument, partial(cameras.read_rtsp_frames, f"{scheme}:{location}", _get_decoder(decoder)))
    if scheme == "gst":
        with wrap_errors("the gst: pipeline", "cannot be parsed", ValueError):
            return LiveSource(argument, partial(cameras.read_gstreamer_frames, shlex.split(location)))
    if scheme == "csi":
        if not re.fullmatch(r"//[0-9]{1,2}", location):
            raise PupilmarkError(f"{redact_credentials(argument)}: expected csi:// and a sensor ID, such as csi://0")
        return LiveSource(argument, partial(cameras.read_csi_frames, int(location[2:]), settings), takes_settings=True)
    device = f"/dev/video{argument}" if argument.isdigit() else argument
    return LiveSource(device, partial(cameras.read_v4l2_frames, device, settings), takes_settings=True)


@cache
def _get_decoder(name: str) -> "Decoder":
    from pupilmark.sources import hardware_decoder, video

    if name == "auto" and hardware_decoder.has_hardware_decoder():
        log.info("using the hardware decoder through GStreamer (--decoder software disables it)")
        return hardware_decoder.decode_in_gstreamer
    return hardware_decoder.decode_in_gstreamer if name == "gstreamer" else video.decode_in_software
