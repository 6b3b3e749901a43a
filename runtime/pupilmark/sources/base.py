"""The interface of frame sources, and the two sources that need no video decoder."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pupilmark.arrays import Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.utils.credentials import redact_credentials

STDIN_PATH = Path("/dev/stdin")


@dataclass(slots=True)
class Frame:
    """One decoded frame and its position in the source."""

    pixels: Pixels
    """Upright uint8, (height, width) or (height, width, 3). For video, the luma plane, which needs no conversion."""
    get_color_pixels: Callable[[], Pixels]
    """Returns the frame in RGB, unless the source is grayscale. Only the first call converts it."""
    index: int = 0
    time_s: float | None = None
    """Seconds since the first frame; None for a still image."""
    captured_at: float | None = None
    """Unix seconds, for a live source."""


class Source(ABC):
    """A sequence of frames. `name` identifies it in records and messages."""

    is_still = False
    """Whether the source is a single image."""
    is_timed = True
    """Whether frames have timestamps, and are tracked. False for a still image, and for a stack with no frame rate."""
    is_live = False
    is_own_output = False
    """Whether pupilmark wrote the file, as an annotated copy, an eye crop or a plot."""
    takes_fps = False
    """Whether the source is a camera or may lack timestamps, so that `--fps` applies."""
    takes_camera_settings = False
    """Whether the source is a V4L2 or CSI camera, so that a resolution and an exposure can be requested."""
    path: Path | None = None
    expected_frame_count: int | None = None
    """An estimate for the progress bar, available after the first frame."""
    dropped_frame_count = 0

    def __init__(self, name: str) -> None:
        # Bytes of a file name that are not UTF-8 cannot go into JSON.
        self.name = name.encode(errors="backslashreplace").decode()

    @property
    def input_paths(self) -> Sequence[Path | None]:
        """The files that the source reads, for `OutputPolicy`; [None] for a camera."""
        return [self.path] if self.path or self.is_live else []

    @property
    def output_name(self) -> str:
        """The file name stem of the source's outputs in an output directory."""
        return self.path.stem if self.path else "camera"

    @abstractmethod
    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        """Yield every readable frame, then raise PupilmarkError if any was unreadable.

        Setting `stop` interrupts the wait for a live source's next frame.
        """


class ImageFile(Source):
    is_still, is_timed = True, False
    path: Path

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        from pupilmark.imaging.image_io import read_image  # video-only runs do not import Pillow

        pixels = read_image(self.path)
        yield Frame(pixels, lambda: pixels)


class InvalidSource(Source):
    """Defers `error_message` until `read_frames`, so that the other sources are still processed."""

    is_still, is_timed = True, False

    def __init__(self, name: str, error_message: str, path: Path | None = None) -> None:
        super().__init__(name if path else redact_credentials(name))
        self._error_message, self.path = error_message, path

    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        raise PupilmarkError(f"{self.name}: {self._error_message}")


def get_evenly_spaced_indices(count: int) -> list[int]:
    """Return up to 16 evenly spaced indices of `range(count)`, for sampling a stream's bit depth."""
    return sorted({step * (count - 1) // 15 for step in range(16)})
