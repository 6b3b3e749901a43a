"""List and classify image and video files. Pillow and FFmpeg are imported lazily."""

import io
import os
import re
from functools import cache
from operator import attrgetter
from pathlib import Path

from pupilmark.log import log

HEIF_SUFFIXES = {".heic", ".heif"}
"""A plugin decodes these, and is registered with Pillow only when one is opened."""
UNDECODED_IMAGE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
"""Pillow identifies these, but has no decoder for them or would run an external program."""
OUTPUT_MARKER = "pupilmark output"
"""In the metadata of annotated copies and eye crops, so that later runs do not read them as inputs."""


def is_image_name(path: Path) -> bool:
    """Whether the suffix is that of a format that Pillow decodes. The file is not opened."""
    return _is_image_suffix(path.suffix.lower())


def is_video_name(path: Path) -> bool:
    """Whether FFmpeg would write video to a file of this name. The file is not opened."""
    import av

    buffer = io.BytesIO()
    buffer.name = f"name{path.suffix}".encode(errors="replace").decode()
    try:
        with av.open(buffer, "w") as container:
            return container.default_video_codec not in ("none", "png")  # PNG is an audio format's cover art
    except ValueError:
        return False


def list_image_files(directory: Path) -> list[Path]:
    return [path for path in list_visible_files(directory) if is_image_name(path)]


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, recursively and sorted by name, except hidden ones such as macOS's `._*`."""
    try:
        with os.scandir(directory) as listing:
            entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=attrgetter("name"))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        log.warning(f"{directory}: skipped, since the directory cannot be read")
        return []
    files = []
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            files += list_visible_files(directory / entry.name)
        elif entry.is_file():
            files.append(directory / entry.name)
    return files


def split_numbers(name: str) -> list[str | int]:
    """Split `name` into text (even indices) and integers (odd indices), as a natural sort key: 2.png before 10.png."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


@cache
def _is_image_suffix(suffix: str) -> bool:
    from PIL import Image

    Image.preinit()  # only the common formats, since loading every plugin takes 10% of `run`'s start-up time
    name = Image.EXTENSION.get(suffix) or Image.registered_extensions().get(suffix)
    return suffix in HEIF_SUFFIXES or (name in Image.OPEN and name not in UNDECODED_IMAGE_FORMATS)
