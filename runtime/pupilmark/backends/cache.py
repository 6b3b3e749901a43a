"""The disk cache of engines and backend selections. Deleting it is always safe."""

import os
from contextlib import suppress
from pathlib import Path

from pupilmark.errors import PupilmarkError, format_exception_message, wrap_errors
from pupilmark.log import log
from pupilmark.utils.atomic_write import write_atomically

_FORMAT_VERSION = 1
_DIGEST_BYTES = 32
_UNWRITABLE_ADVICE = "set PUPILMARK_CACHE to a writable directory, or every start will be slow"


def get_cache_directory() -> Path:
    if directory := os.environ.get("PUPILMARK_CACHE"):
        return Path(directory)
    with wrap_errors("the cache", "has no default location", RuntimeError, advice="set PUPILMARK_CACHE to a directory"):
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pupilmark"


def _compute_sha256(content: bytes) -> bytes:
    import hashlib  # loads 4 MB of OpenSSL, which CPU inference never needs

    return hashlib.sha256(content).digest()


class CacheEntry:
    """A cache file, named by the hash of `key_parts`. Its content is prefixed with a SHA-256 checksum."""

    def __init__(self, suffix: str, *key_parts: object) -> None:
        key = _compute_sha256(repr((_FORMAT_VERSION, *key_parts)).encode()).hex()[:24]
        self.path = get_cache_directory() / f"{key}.{suffix}"

    def read(self) -> bytes | None:
        """Return the content; None if the file is missing or corrupt."""
        try:
            stored = self.path.read_bytes()
        except OSError:  # a cache miss; `write` reports a directory that is not accessible
            return None
        if _compute_sha256(stored[_DIGEST_BYTES:]) != stored[:_DIGEST_BYTES]:
            log.warning(f"{self.path}: checksum mismatch; recreating this cache entry")
            return None
        return stored[_DIGEST_BYTES:]

    def write(self, content: bytes) -> None:
        try:
            write_atomically(self.path, _compute_sha256(content) + content)
        except PupilmarkError as error:
            log.warning(f"{error}; {_UNWRITABLE_ADVICE}")

    def has_files(self) -> bool:
        """Return whether `path` is a directory with files in it, for a library that manages its own cache."""
        try:
            return any(self.path.iterdir())
        except OSError:
            return False

    def create_directory(self) -> Path | None:
        """Create `path` as an empty directory. Return None, with a warning, if that is not possible."""
        try:
            with suppress(FileNotFoundError):
                self.path.rmdir()
            self.path.mkdir(parents=True)
        except OSError as error:
            log.warning(f"{self.path}: cannot be written ({format_exception_message(error)}); {_UNWRITABLE_ADVICE}")
            return None
        return self.path
