"""The output that writes one record for each image or frame."""

from collections.abc import Callable

from pupilmark.outputs.base import Output
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.outputs.records import create_record, encode_json_line
from pupilmark.sources.base import Source

RecordEncoder = Callable[[FrameResult], bytes]
"""Returns the complete lines of one result."""


def encode_json_record(result: FrameResult) -> bytes:
    return encode_json_line(create_record(result))


class RecordOutput(Output):
    """`write_lines` writes to a file or, in a worker process, sends to the parent process."""

    def __init__(self, encode: RecordEncoder, write_lines: Callable[[bytes], None]) -> None:
        self._encode, self._write_lines = encode, write_lines

    def write(self, source: Source, result: FrameResult) -> None:
        self._write_lines(self._encode(result))
