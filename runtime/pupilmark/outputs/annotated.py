"""Images and video with the landmarks drawn on them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.imaging.file_types import is_image_name, is_video_name
from pupilmark.imaging.image_io import write_image
from pupilmark.outputs.base import Output
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.outputs.video_writer import VideoWriter
from pupilmark.sources.base import InvalidSource, Source
from pupilmark.utils.output_policy import OutputDirectory, OutputPolicy

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")


class AnnotatedOutput(Output):
    """`path` is an output directory or, for a single source, an output file."""

    def __init__(self, path: Path, sources: Sequence[Source], policy: OutputPolicy) -> None:
        self._path, self._directory = path, None
        self._videos: dict[Source, VideoWriter] = {}
        if path.is_dir() or not (is_image_name(path) or is_video_name(path)):
            self._directory = OutputDirectory(path)
            self._stems = {source: self._directory.reserve_stem(source.output_name) for source in sources}
            return
        policy.claim_files(path)
        source = sources[0]
        if len(sources) > 1:
            raise PupilmarkError(f"{path}: one file, but there are {len(sources)} sources; give --draw a directory")
        if not (source.is_still or source.is_timed):
            raise PupilmarkError(
                f"{path}: one file, but {source.name} is a stack; give --draw a directory, or pass --fps"
            )
        suffixes = _IMAGE_SUFFIXES if source.is_still else _VIDEO_SUFFIXES
        if path.suffix.lower() not in suffixes and not isinstance(source, InvalidSource):
            raise PupilmarkError(f"{path}: unsupported suffix for {source.name}; expected {', '.join(suffixes)}")

    def write(self, source: Source, result: FrameResult) -> None:
        image = result.draw()
        if result.time_s is None:
            if self._directory and not source.is_still:  # a page of a stack
                path = self._directory.create_file(f"{self._stems[source]}_{result.frame_index:07}", ".jpg")
            else:
                path = self._create_path(source, ".jpg")
            write_image(path, image, mark_as_output=True)
            return
        if source not in self._videos:
            self._videos[source] = VideoWriter(self._create_path(source, ".mp4"), image.shape, mark_as_output=True)
        self._videos[source].write(image, result.time_s)

    def end_source(self, source: Source) -> None:
        if video := self._videos.pop(source, None):
            video.close()

    def close(self) -> None:
        with ExitStack() as stack:  # every video is closed even if one fails
            for video in self._videos.values():
                stack.callback(video.close)

    def _create_path(self, source: Source, suffix: str) -> Path:
        if self._directory is None:
            return self._path
        return self._directory.create_file(source.output_name, suffix, self._stems[source])
