"""Eye crops as images or video, with an index file of their crop-to-frame transforms."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from pupilmark.arrays import Pixels
from pupilmark.eye_regions import eye_region
from pupilmark.geometry.schema import SIDES
from pupilmark.imaging.image_io import write_image
from pupilmark.outputs.base import Output
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.outputs.line_writer import LineWriter
from pupilmark.outputs.records import create_frame_header, encode_json_line
from pupilmark.outputs.video_writer import VideoWriter
from pupilmark.sources.base import Source
from pupilmark.utils.output_policy import OutputDirectory

_NEAR_LOSSLESS_CRF = 10
_INDEX_SUFFIX = ".eyes.jsonl"
_IDLE_TIMEOUT_S = 2.0
"""An absent face's videos are closed after this long, to free their encoders. If it returns, it gets new files."""


_EyeKey = tuple[int, str]
"""The face id and the side."""


class EyeCropOutput(Output):
    """Writes crops of `size` x `size` pixels: one video per eye or, for stills and with `as_images`, PNG files."""

    def __init__(self, directory: Path, sources: Sequence[Source], size: int, as_images: bool) -> None:
        self._directory, self._size, self._as_images = OutputDirectory(directory), size, as_images
        self._stems = {source: self._directory.reserve_stem(source.output_name) for source in sources}
        self._writers: dict[Source, _SourceCropWriter] = {}

    def write(self, source: Source, result: FrameResult) -> None:
        if result.faces and source not in self._writers:
            index_path = self._directory.create_file(source.output_name, _INDEX_SUFFIX, self._stems[source])
            self._writers[source] = _SourceCropWriter(index_path, self._size, self._as_images, source.is_still)
        if writer := self._writers.get(source):
            writer.write(result)

    def end_source(self, source: Source) -> None:
        if writer := self._writers.pop(source, None):
            writer.close()

    def close(self) -> None:
        with ExitStack() as stack:
            for source in self._writers:
                stack.callback(self.end_source, source)


class _SourceCropWriter:
    """Writes one source's index file at `index_path`, and its crops beside it."""

    def __init__(self, index_path: Path, size: int, as_images: bool, is_still: bool) -> None:
        self._directory, self._stem = index_path.parent, index_path.name.removesuffix(_INDEX_SUFFIX)
        self._size, self._as_images, self._is_still = size, as_images, is_still
        self._index_writer = LineWriter(index_path)
        self._videos: dict[_EyeKey, VideoWriter] = {}
        self._last_seen_s: dict[_EyeKey, float] = {}
        self._video_counts: Counter[_EyeKey] = Counter()

    def write(self, result: FrameResult) -> None:
        for face in result.faces:
            for side in SIDES:
                region = eye_region(result.get_source_pixels(), face, side, self._size)
                is_open = face.eyes[side]["open"] if face.eyes else None
                fields = msgspec.to_builtins(create_frame_header(result)) | {
                    "id": face.id,
                    "eye": side,
                    "open": is_open,
                }
                fields |= self._write_crop(region.pixels, result, (face.id, side))
                self._index_writer.write(encode_json_line(fields | {"to_frame": region.to_frame.round(6).tolist()}))
        if result.time_s is not None:
            self._close_videos(
                [eye_key for eye_key, seen_s in self._last_seen_s.items() if result.time_s - seen_s > _IDLE_TIMEOUT_S]
            )

    def close(self) -> None:
        self._index_writer.close()
        self._close_videos(list(self._videos))

    def _write_crop(self, pixels: Pixels, result: FrameResult, eye_key: _EyeKey) -> dict[str, Any]:
        """Write one crop, and return the index fields that locate it."""
        name = "{}.face{}.{}".format(self._stem, *eye_key)
        if result.time_s is None or self._as_images:
            path = self._directory / (f"{name}.png" if self._is_still else f"{name}.{result.frame_index:07}.png")
            write_image(path, pixels, mark_as_output=True)
            return {"file": path.name, "file_frame": 0}
        if eye_key not in self._videos:
            self._video_counts[eye_key] += 1
            part_suffix = f"-{self._video_counts[eye_key]}" if self._video_counts[eye_key] > 1 else ""
            path = self._directory / f"{name}{part_suffix}.mp4"
            self._videos[eye_key] = VideoWriter(path, pixels.shape, _NEAR_LOSSLESS_CRF, mark_as_output=True)
        video = self._videos[eye_key]
        video.write(pixels, result.time_s)
        self._last_seen_s[eye_key] = result.time_s
        return {"file": video.path.name, "file_frame": video.frame_count - 1}

    def _close_videos(self, eye_keys: Iterable[_EyeKey]) -> None:
        with ExitStack() as stack:  # every video is closed even if one fails
            for eye_key in eye_keys:
                self._last_seen_s.pop(eye_key, None)
                stack.callback(self._videos.pop(eye_key).close)
