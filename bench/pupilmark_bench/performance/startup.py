"""Start-up time and peak memory of `pupilmark run`, measured from outside its process."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pupilmark.errors import PupilmarkError

PUPILMARK_COMMAND = [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-m", "pupilmark"]
# Enough records to fill the stdout pipe, so that the process is still alive when its memory is read.
_SOURCE_REPEATS = 200


class StartupCost(NamedTuple):
    seconds: float
    peak_mb: float | None
    """Peak resident set size up to the first record. None on a system without /proc."""


def measure_startup(source: Path, options: Sequence[str], command: Sequence[str] = PUPILMARK_COMMAND) -> StartupCost:
    """Start `command run` with `options` on the image or video `source`, and measure up to its first record.

    Raises:
        PupilmarkError: The command exits without writing a record.
    """
    start_s = time.perf_counter()
    with _run_to_first_record([*command, "run", *options, str(source)]):
        seconds = time.perf_counter() - start_s
    # A separate run, because `run` probes every repeated source before its first record.
    with _run_to_first_record([*command, "run", *options, *[str(source)] * _SOURCE_REPEATS]) as process_id:
        # Not getrusage: a child's ru_maxrss starts from its parent's resident size.
        return StartupCost(seconds, read_memory_mb("VmHWM", process_id))


@contextmanager
def _run_to_first_record(arguments: Sequence[str]) -> Iterator[int]:
    """Yield the process id once the command has written one line, and then terminate the process."""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        if not process.stdout.readline():
            last_line = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            raise PupilmarkError(f"`pupilmark run` exited with status {process.returncode} and no record: {last_line}")
        try:
            yield process.pid
        finally:
            process.terminate()
            process.communicate()


def read_memory_mb(field: str, process_id: int) -> float | None:
    """Return a memory `field` of /proc/PID/status, such as VmRSS or VmHWM, in MB. None if it is unavailable."""
    status_path = Path(f"/proc/{process_id}/status")
    match = re.search(rf"{field}:\s*(\d+)", status_path.read_text()) if status_path.exists() else None
    return int(match[1]) * 1024 / 1e6 if match else None
