"""Pack a program directory into one self-extracting file: pack_binary.py DIRECTORY OUTPUT.

PyInstaller's own one-file mode extracts at every start, which takes seconds.
"""

import hashlib
import io
import sys
import tarfile
from pathlib import Path

from pupilmark.utils.atomic_write import atomic_path

_OFFSET_FIELD = "@ARCHIVE_OFFSET@"


def create_archive(directory: Path) -> bytes:
    """Return a .tar.gz of `directory`, plus the files.txt by which the launcher detects deleted files."""
    listing = "".join(f"{path.relative_to(directory)}\n" for path in sorted(directory.rglob("*"))).encode()
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz", compresslevel=6) as tar:
        for path in sorted(directory.iterdir()):
            tar.add(path, path.name)
        entry = tarfile.TarInfo("files.txt")
        entry.size = len(listing)
        tar.addfile(entry, io.BytesIO(listing))
    return archive.getvalue()


def pack_binary(directory: Path, output_path: Path) -> None:
    archive = create_archive(directory)
    script = Path(__file__).with_name("launcher.sh").read_text(encoding="ascii")
    script = script.replace("@DIGEST@", hashlib.sha256(archive).hexdigest()[:16])
    script = script.replace(_OFFSET_FIELD, str(len(script) + 1).ljust(len(_OFFSET_FIELD)))  # `tail -c` counts from 1
    with atomic_path(output_path) as temporary_path:
        temporary_path.write_bytes(script.encode() + archive)
        temporary_path.chmod(0o755)


if __name__ == "__main__":
    pack_binary(*map(Path, sys.argv[1:]))
