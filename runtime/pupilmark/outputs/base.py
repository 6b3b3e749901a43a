"""The interface of outputs."""

from abc import ABC, abstractmethod

from pupilmark.outputs.frame_result import FrameResult
from pupilmark.sources.base import Source


class Output(ABC):
    """Receives each source's results in order. The results of several cameras are interleaved."""

    @abstractmethod
    def write(self, source: Source, result: FrameResult) -> None:
        """Write the `result` of one frame of `source`. A PupilmarkError from here ends the run."""

    def end_source(self, source: Source) -> None:  # noqa: B027 (optional)
        """Close the files of `source`, after its last frame."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Close every file, including those of the sources that have not ended."""
