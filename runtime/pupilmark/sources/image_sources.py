"""Multi-image sources: animations, TIFF stacks and numbered image files."""

import threading
from collections.abc import Generator, Sequence
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.imaging.conversion import DepthScaler
from pupilmark.imaging.image_io import read_frames, read_samples
from pupilmark.sources.base import Frame, Source, get_evenly_spaced_indices


class ImageStack(Source):
    """An animation, which has frame durations, or a TIFF stack, whose pages have timestamps only with `fps`."""

    path: Path

    def __init__(self, path: Path, frame_count: int, has_durations: bool, fps: float | None) -> None:
        super().__init__(str(path))
        self.path, self.expected_frame_count, self._fps = path, frame_count, fps
        self.is_timed, self.takes_fps = has_durations or fps is not None, True
        self._has_durations = has_durations

    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        scaler = DepthScaler()
        if not self._has_durations:  # animations have 8 bits, and seeking in them decodes every frame
            for samples, _ in read_frames(self.path, get_evenly_spaced_indices(self.expected_frame_count or 1)):
                if samples.itemsize == 1:
                    break
                scaler.observe(samples)
        elapsed_ms = 0.0
        for index, (samples, duration_ms) in enumerate(read_frames(self.path)):
            pixels = scaler.scale(samples)
            time_s = index / self._fps if self._fps else elapsed_ms / 1000 if self._has_durations else None
            yield Frame(pixels, pixels.view, index, time_s)
            elapsed_ms += duration_ms


class ImageSequence(Source):
    """Numbered files as one video. `indices` are their frame numbers from 0, with gaps where files are missing."""

    takes_fps = True

    def __init__(self, pattern: Path, paths: Sequence[Path], indices: Sequence[int], fps: float) -> None:
        super().__init__(str(pattern))
        self.path, self.expected_frame_count = paths[0], len(paths)
        self._pattern, self._paths, self._indices, self._fps = pattern, paths, indices, fps

    @property
    def input_paths(self) -> Sequence[Path | None]:
        return self._paths

    @property
    def output_name(self) -> str:
        return self._pattern.stem.replace("*", "").strip("_-. ") or self._pattern.resolve().parent.name

    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        scaler, error_messages = self._create_depth_scaler(), []
        for index, path in zip(self._indices, self._paths, strict=True):
            try:
                pixels = scaler.scale(read_samples(path))
            except PupilmarkError as error:
                error_messages.append(str(error))
                continue
            yield Frame(pixels, pixels.view, index, index / self._fps)
        if error_messages:
            raise PupilmarkError(
                f"{error_messages[0]}; skipped {len(error_messages)} of the {len(self._paths)} frames of {self.name}"
            )

    def _create_depth_scaler(self) -> DepthScaler:
        scaler = DepthScaler()
        for index in get_evenly_spaced_indices(len(self._paths)):
            try:
                samples = read_samples(self._paths[index])
            except PupilmarkError:
                continue  # `read_frames` reports it
            if samples.itemsize == 1:
                break
            scaler.observe(samples)
        return scaler
