"""Atomic file writes: a failure leaves the existing file unchanged."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pupilmark.errors import wrap_errors


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with `path`'s name. If the block succeeds, that file replaces `path`.

    Creates missing parent directories. An OSError becomes a PupilmarkError.
    """
    with wrap_errors(path, "cannot be written"):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(tempfile.mkdtemp(prefix=".pupilmark-", dir=target.parent))
        try:
            temporary_path = temporary_directory / target.name
            yield temporary_path
            _sync_file(temporary_path)
            temporary_path.replace(target)
        finally:
            shutil.rmtree(temporary_directory)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def _sync_file(path: Path) -> None:
    # Without fsync the rename can reach the disk before the data, and a power failure then corrupts the file.
    with path.open("r+b") as file:
        os.fsync(file.fileno())
