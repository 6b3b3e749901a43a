"""The policy for every path that a command writes.

1. An input is never replaced.
2. Without `--overwrite`, an existing file is replaced only if the same command wrote it, from sources that are all
   sources of this run, and it has not been modified since. A hidden sidecar file, the receipt
   `.NAME.pupilmark`, records the command, the sources and the output's checksum.
3. The output of a camera or a pipe cannot be reproduced, so it gets no receipt.
4. Two processes never write one file: a claimed path is locked, and a generated name is created exclusively.
"""

import fcntl
import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from pathlib import Path

import msgspec

from pupilmark.errors import PupilmarkError, wrap_errors

_MAX_NAME_BYTES = 180
_SAMPLE_BYTES = 4096


class _Receipt(msgspec.Struct):
    command: str
    sources: list[str]
    """One fingerprint per source."""
    sha256: str


class OutputPolicy(ExitStack):
    """Claim (validate and lock) every output before any work, and write them all inside the `with` block.

    `sources` are the files or directories that the outputs describe; None stands for a camera or a pipe. They are
    identified by path or, with `compare_contents`, by content too. `other_inputs` are only protected from replacement.
    """

    def __init__(
        self,
        command: str,
        sources: Iterable[Path | None] = (),
        *,
        other_inputs: Iterable[Path | str | None] = (),
        overwrite: bool = False,
        compare_contents: bool = False,
    ) -> None:
        super().__init__()
        self._command, self._overwrite, self._compare_contents = command, overwrite, compare_contents
        self._sources = list(sources)
        self._inputs = [*filter(None, self._sources), *(Path(path) for path in other_inputs if path)]
        self._claimed: set[Path] = set()

    def claim_files(self, *paths: Path | None) -> None:
        """Raise PupilmarkError unless each of `paths` may be written. None, an omitted option, is skipped."""
        for path in filter(None, paths):
            with wrap_errors(path, "cannot be written"):
                self._claim_file(path)

    def claim_directory(self, path: Path, is_reproducible: Callable[[Path], bool]) -> None:
        """Claim a directory that is one output, such as a model or a training run.

        If it is not empty, `is_reproducible(path)` says whether this command would write or resume its content.
        """
        _check_is_not_file(path)
        self._claimed.add(Path(os.path.realpath(path)))
        with wrap_errors(path, "cannot be written"):
            self._lock(path, path, os.O_RDONLY, directory=path)
            if not self._overwrite and any(path.glob("[!.]*")) and not is_reproducible(path):
                raise _create_overwrite_error(
                    path, f"holds files that this `pupilmark {self._command}` would not write again"
                )

    def _claim_file(self, path: Path) -> None:
        target = Path(os.path.realpath(path))
        if target in self._claimed:
            raise PupilmarkError(f"{path}: given for two outputs; choose a different path for each")
        self._claimed.add(target)
        if target.is_dir():
            raise PupilmarkError(f"{path}: a directory; expected a file name for the output")
        if path.exists():
            self._check_is_not_input(path, target)
            if not path.is_file():  # a FIFO or a device stores nothing
                return
        receipt_path = _get_receipt_path(target)
        self._lock(path, receipt_path, os.O_RDWR | os.O_CREAT, directory=target.parent)
        fingerprints = self._fingerprint_sources(target.parent)
        self.callback(self._update_receipt, target, _get_file_version(target), fingerprints)
        if self._overwrite or not target.exists() or not target.stat().st_size:
            return
        receipt = _read_receipt(target)
        if receipt is None:
            raise _create_overwrite_error(path, "exists, and this command would not write the same file again")
        if receipt.command != self._command:
            raise _create_overwrite_error(path, f"exists, and is an output of `pupilmark {receipt.command}`")
        if fingerprints is None or not set(receipt.sources) <= set(fingerprints):
            raise _create_overwrite_error(path, "exists, and holds the results of other inputs")
        if receipt.sha256 != _hash_file(target):
            raise _create_overwrite_error(path, "has been modified since pupilmark wrote it")

    def _check_is_not_input(self, path: Path, target: Path) -> None:
        for input_path in filter(os.path.exists, self._inputs):
            is_inside = input_path.is_dir() and target.is_relative_to(input_path.resolve())
            if path.samefile(input_path) or (is_inside and not is_unmodified_output(target)):
                raise PupilmarkError(f"{path}: is an input, and would be overwritten; choose another output path")

    def _lock(self, output: Path, lock_path: Path, flags: int, directory: Path) -> None:
        """Lock `lock_path` on behalf of `output`. The kernel releases the lock even if the process is killed."""
        for missing in reversed([path for path in (directory, *directory.parents) if not path.exists()]):
            self.callback(_remove_if_empty, missing)
        while True:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(lock_path, flags, 0o666)
            self.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PupilmarkError(
                    f"{output}: another pupilmark process is writing it; choose another output path"
                ) from None
            if os.fstat(descriptor).st_nlink:  # 0 if the previous lock holder deleted the file after `os.open`
                return

    @cached_property
    def _source_identities(self) -> list[tuple[str, str, bytes]] | None:
        """The real directory, name and content sample of each source; None if one of them cannot be read twice."""
        identities = []
        resolve_directory = cache(os.path.realpath)  # a run may have 100,000 files in a few directories
        for path in self._sources:
            if path is None:
                return None
            if os.path.isfile(path) and not os.path.islink(path):  # noqa: PTH113, PTH114 (they never raise)
                directory, name = os.path.split(path)
                directory = resolve_directory(directory)
            elif path.is_fifo() or path.is_char_device() or path.is_socket():
                return None
            else:
                directory, name = os.path.realpath(path), ""
            identities.append((directory, name, _hash_file_samples(path) if self._compare_contents else b""))
        return identities

    def _fingerprint_sources(self, directory: Path) -> list[str] | None:
        """Paths are relative to `directory`, so that a receipt stays valid when a whole project is moved."""
        if self._source_identities is None:
            return None
        get_relative_path = cache(partial(os.path.relpath, start=directory))
        return [
            hashlib.sha256(os.fsencode(os.path.normpath(f"{get_relative_path(parent)}/{name}")) + sample).hexdigest()[
                :16
            ]
            for parent, name, sample in self._source_identities
        ]

    def _update_receipt(self, target: Path, old_version: object, fingerprints: list[str] | None) -> None:
        receipt_path = _get_receipt_path(target)
        # If this fails, as on a full disk, the output has no valid receipt, so the next run is refused.
        with suppress(OSError):
            if _get_file_version(target) != old_version:
                receipt_path.write_bytes(b"")  # in place, since this inode is the lock
                if fingerprints is not None:
                    receipt = _Receipt(self._command, fingerprints, _hash_file(target))
                    receipt_path.write_bytes(msgspec.json.encode(receipt))
            if not receipt_path.stat().st_size or not target.exists():
                receipt_path.unlink()


class OutputDirectory:
    """A directory of files that are named after their sources. No file in it is ever replaced."""

    def __init__(self, path: Path) -> None:
        _check_is_not_file(path)
        self.path = path
        # A stem is a name up to its first dot. Stems are lowercased, since some file systems ignore case.
        self._used_stems = {entry.name.partition(".")[0].lower() for entry in path.glob("*")}
        self._attempt_counts: Counter[str] = Counter()

    def reserve_stem(self, name: str) -> str:
        """Return the first unused stem of NAME, NAME-2 and so on, without creating a file.

        Reserving in the order of the sources makes the names independent of the order in which they are written.
        """
        name = os.fsencode(re.sub(r"[^\w -]+", "_", name))[:_MAX_NAME_BYTES].decode(errors="ignore")
        while True:
            self._attempt_counts[name] += 1
            stem = name if self._attempt_counts[name] == 1 else f"{name}-{self._attempt_counts[name]}"
            if stem.lower() not in self._used_stems:
                self._used_stems.add(stem.lower())
                return stem

    def create_file(self, name: str, suffix: str, reserved_stem: str | None = None) -> Path:
        """Create the empty file STEM + `suffix`. The caller owns every STEM.* of that stem.

        STEM is `reserved_stem`, if given and still free, or else the next stem for `name`.
        """
        stem = reserved_stem or self.reserve_stem(name)
        with wrap_errors(self.path, "cannot be written"):
            self.path.mkdir(parents=True, exist_ok=True)
            while True:
                with suppress(FileExistsError):  # another process created it after the directory was listed
                    (path := self.path / (stem + suffix)).touch(exist_ok=False)
                    return path
                stem = self.reserve_stem(name)


def is_unmodified_output(path: Path) -> bool:
    """Whether a command wrote the file at `path`, and it has not been modified since."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path  # `run` calls this for every image
    receipt = _read_receipt(target)
    return receipt is not None and target.is_file() and receipt.sha256 == _hash_file(target)


def _create_overwrite_error(path: Path, reason: str) -> PupilmarkError:
    return PupilmarkError(f"{path}: {reason}; choose another output path, or pass --overwrite to replace it")


def _check_is_not_file(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise PupilmarkError(f"{path}: a file; expected a directory for the output")


def _get_receipt_path(target: Path) -> Path:
    name = os.fsencode(target.name)
    short_name = target.name if len(name) <= _MAX_NAME_BYTES else hashlib.sha256(name).hexdigest()
    return target.with_name(f".{short_name}.pupilmark")


def _read_receipt(target: Path) -> _Receipt | None:
    try:
        return msgspec.json.decode(_get_receipt_path(target).read_bytes(), type=_Receipt)
    except (OSError, msgspec.DecodeError):
        return None


def _get_file_version(path: Path) -> tuple[int, int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def _hash_file_samples(path: Path) -> bytes:
    """Hash the file's size, start, middle and end, which distinguishes recordings without reading them in full."""
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb", buffering=0) as file:  # an unreadable source is reported later
        size = os.fstat(file.fileno()).st_size
        digest.update(str(size).encode())
        for offset in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
