"""Create sources from files, directories and globs. Pillow and FFmpeg identify the file formats."""

import glob
import mimetypes
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pupilmark.errors import PupilmarkError
from pupilmark.imaging.file_types import OUTPUT_MARKER, is_image_name, is_video_name, list_visible_files, split_numbers
from pupilmark.log import log
from pupilmark.sources.base import STDIN_PATH, ImageFile, InvalidSource, Source
from pupilmark.sources.numbering import find_sequences
from pupilmark.utils.output_policy import is_unmodified_output

if TYPE_CHECKING:
    from pupilmark.sources.video import Decoder

_MAX_LOGGED_NAMES = 3
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_MAX_EXIF_END_BYTES = 66_000  # the EXIF segment comes first or second, and holds at most 64 KiB
_NOT_MEDIA_MESSAGE = "not an image or a video; expected a format that Pillow or FFmpeg decodes"


@dataclass(frozen=True)
class FileSourceFactory:
    get_decoder: Callable[[], "Decoder"]
    fps: float | None = None

    def expand(self, argument: str) -> list[Source]:
        """Return the sources of a path, a glob or "-". An unusable `argument` gives one InvalidSource."""
        path = STDIN_PATH if argument == "-" else Path(argument)
        if argument and path.is_dir():
            return self._open_files(argument, list_visible_files(path))
        if argument and path.exists():
            source = (
                self._open_file(path, is_explicit=True)
                if path.is_file() and argument != "-"
                else self._open_pipe(argument, path)
            )
            return [source or InvalidSource(argument, _NOT_MEDIA_MESSAGE, path)]
        if "://" in argument:
            return [InvalidSource(argument, "unsupported URL scheme; expected rtsp://, csi:// or a file")]
        matches = [Path(match) for match in glob.glob(argument, recursive=True)]  # noqa: PTH207 (may be absolute)
        if not matches:
            return [
                InvalidSource(argument, "no such file; expected an image, a video, a directory, a glob or a camera")
            ]
        files = {file for match in matches for file in (list_visible_files(match) if match.is_dir() else [match])}
        return self._open_files(argument, [file for file in files if file.is_file()])

    def _open_files(self, argument: str, files: Iterable[Path]) -> list[Source]:
        split_part = cache(split_numbers)  # the directories' names repeat
        files = sorted(files, key=lambda path: (list(map(split_part, path.parts)), path.parts))
        sources_by_path = {file: self._open_file(file, is_explicit=False) for file in files}
        _log_skipped_files(
            argument, "neither images nor videos", [file for file, source in sources_by_path.items() if not source]
        )
        sources = [source for source in sources_by_path.values() if source]
        return skip_own_outputs(argument, sources) or [InvalidSource(argument, "contains no images or videos")]

    def _open_file(self, path: Path, is_explicit: bool) -> Source | None:
        """Return None if `path` is not media. A damaged file with a media suffix gives a source that raises when read.

        `is_explicit` means that the user named the file, rather than a directory or a glob that contains it.
        """
        # The MIME type check only avoids importing Pillow for video-only runs.
        may_be_image = not (mimetypes.guess_type(f"name{path.suffix}")[0] or "").startswith("video/")
        if may_be_image and is_image_name(path):
            return (None if _is_unmarked_jpeg(path) else self._open_image(path)) or ImageFile(path)
        from pupilmark.sources.video import VideoFile, probe_video

        video = probe_video(path)
        if video is None:
            if is_video_name(path):
                return VideoFile(path, self.get_decoder())
            return self._open_image(path) if is_explicit else None
        if video.is_playlist and not is_explicit:  # its segments are listed as separate sources
            return None
        if video.is_still and (image := self._open_image(path)):
            return image
        source = VideoFile(path, self.get_decoder(), self.fps)
        source.is_still, source.is_timed, source.is_own_output = video.is_still, not video.is_still, video.is_own_output
        source.takes_fps = not (video.has_timestamps or video.is_still)
        return source

    def _open_image(self, path: Path) -> Source | None:
        from pupilmark.imaging.image_io import probe_image
        from pupilmark.sources.image_sources import ImageStack

        try:
            image = probe_image(path)
        except PupilmarkError:
            return None
        source = (
            ImageFile(path)
            if image.frame_count == 1
            else ImageStack(path, image.frame_count, image.has_durations, self.fps)
        )
        source.is_own_output = image.is_own_output or is_unmodified_output(path)  # plots and BMP files have no marker
        return source

    def _open_pipe(self, name: str, path: Path) -> Source:
        """A pipe can be read only once, so it is not probed."""
        from pupilmark.sources.video import VideoFile

        if path.is_char_device():
            return InvalidSource(name, "a terminal or a device; expected a pipe that carries video")
        source = VideoFile(path, self.get_decoder(), self.fps, name)
        source.takes_fps = True
        return source


def _is_unmarked_jpeg(path: Path) -> bool:
    """Whether `path` is a JPEG file that pupilmark did not write, and so needs no probing.

    Every file is probed before the first result and outside of `--jobs`, and Pillow takes several times as long.
    """
    with suppress(OSError), path.open("rb", buffering=0) as file:
        head = file.read(_MAX_EXIF_END_BYTES)
        return head.startswith(_JPEG_SIGNATURE) and OUTPUT_MARKER.encode() not in head
    return False


def skip_own_outputs(subject: str, sources: list[Source], directories: Collection[Path] | None = None) -> list[Source]:
    """Filter out pupilmark's outputs (only those in `directories`, if given), unless every source is one."""
    if all(source.is_own_output for source in sources):
        return sources
    skipped = {
        source: source.path
        for source in sources
        if source.is_own_output and source.path and (directories is None or source.path.resolve().parent in directories)
    }
    _log_skipped_files(subject, "outputs of pupilmark", list(skipped.values()))
    return [source for source in sources if source not in skipped]


def join_sequences(sources: list[Source], fps: float) -> list[Source]:
    """Replace numbered images by one timed source for each sequence, at the position of its first file."""
    from pupilmark.sources.image_sources import ImageSequence

    stills = {source.path: source for source in sources if isinstance(source, ImageFile)}
    sequences_by_path: dict[Path | None, Source] = {}
    for sequence in find_sequences(stills):
        source = ImageSequence(*sequence, fps)
        sequences_by_path |= dict.fromkeys(sequence.paths, source)
        missing_count = sequence.indices[-1] + 1 - len(sequence.paths)
        gap_note = f"; {missing_count} missing frame numbers leave gaps in the timestamps" if missing_count else ""
        log.info(f"{source.name}: {len(sequence.paths)} frames at {fps:g} fps{gap_note}")
    return list(dict.fromkeys(sequences_by_path.get(source.path, source) for source in sources))


def _log_skipped_files(subject: str, description: str, paths: Sequence[Path]) -> None:
    if paths:
        names = ", ".join(path.name for path in paths[:_MAX_LOGGED_NAMES])
        if len(paths) > _MAX_LOGGED_NAMES:
            names += ", ..."
        log.warning(f"{subject}: skipped {len(paths)} file{'s' * (len(paths) > 1)}, as {description}: {names}")
