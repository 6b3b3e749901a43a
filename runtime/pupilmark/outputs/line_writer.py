"""A line writer that leaves no partial record in a file."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pupilmark.errors import PupilmarkError, format_exception_message


class OutputError(PupilmarkError):
    """A write failure. It ends the run, whereas an input error ends only its source."""


class LineWriter:
    """Writes unbuffered to `path`, or to standard output if it is None.

    The file is opened at the first write, so a run without records leaves an existing file unchanged.
    """

    def __init__(self, path: Path | None, header: bytes = b"") -> None:
        self._path, self._header = path, header
        self._file: BinaryIO | None = None

    def write(self, lines: bytes) -> None:
        written_bytes = 0
        try:
            if self._file is None:
                self._file = self._open()
                lines = self._header + lines
            while written_bytes < len(lines):
                written_bytes += self._file.write(lines[written_bytes:])
        except BrokenPipeError:
            raise
        except OSError as error:
            self._truncate_partial_write(written_bytes)
            name = self._path or "standard output"
            advice = "the earlier records are complete" if self._file else "choose another output path"
            raise OutputError(f"{name}: cannot be written ({format_exception_message(error)}); {advice}") from error

    def close(self) -> None:
        if self._file and self._path:
            self._file.close()

    def _open(self) -> BinaryIO:
        if self._path is None:
            return getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._path.open("wb", buffering=0)

    def _truncate_partial_write(self, byte_count: int) -> None:
        with suppress(OSError):
            if byte_count and self._file and stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                self._file.truncate(self._file.tell() - byte_count)
