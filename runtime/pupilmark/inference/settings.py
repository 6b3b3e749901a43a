"""The model and settings that a record states, so that a measurement can be reproduced."""

import zlib

import msgspec

from pupilmark.model import GraphVariant, Model

PACKAGE_VERSION = "0.1.0"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of a `Landmarker` that affect its results. It holds no path, since records are shared."""

    pupilmark: str = PACKAGE_VERSION
    model: str
    """The last component of the model's directory."""
    model_id: str
    """From `compute_model_id`."""
    backend: str
    max_faces: int
    min_score: float | None
    box: tuple[float, ...] | None
    mirror: bool
    smooth: bool
    pupils: bool
    eye: bool
    iris_mm: float
    mm_per_pixel: float | None = None


def get_model_name(model: Model) -> str:
    # Bytes of a file name that are not UTF-8 cannot go into JSON.
    return model.directory.resolve().name.encode(errors="backslashreplace").decode()


def compute_model_id(model: Model, variant: GraphVariant) -> str:
    """Return a checksum of the model's `variant` graphs as text, which changes with any of their weights."""
    checksums = [network.variants[variant].crc32 for _, network in sorted(model.manifest.networks.items())]
    # Without the prefix, a spreadsheet parses a value such as 12e45678 as a number.
    return f"crc32:{zlib.crc32(msgspec.json.encode(checksums)):08x}"
