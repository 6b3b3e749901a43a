"""The ranges file: the activation ranges from one calibration, valid for every target."""

from pathlib import Path
from typing import Literal

import msgspec

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.utils.atomic_write import write_atomically
from pupilmark.utils.versioned_json import decode_versioned, encode_indented_json
from pupilmark_calib.qdq import ActivationRange

FORMAT_VERSION = 1
_SHIPPED_RANGES_DIRECTORY = Path(__file__).parent / "shipped"
_MAX_FILE_BYTES = 10_000_000

CalibrationMethod = Literal["minmax", "percentile", "entropy"]


class NetworkRanges(msgspec.Struct):
    weights_sha256: str
    tensors: dict[str, ActivationRange]


class CalibrationRanges(msgspec.Struct):
    format_version: int
    method: CalibrationMethod
    frames: int
    networks: dict[NetworkRole, NetworkRanges]

    @classmethod
    def load(cls, path: Path) -> "CalibrationRanges":
        """Read the ranges file at `path`. Raises `PupilmarkError` if it is unreadable, too large or invalid."""
        with wrap_errors(path, "cannot be read"):
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise PupilmarkError(
                    f"{path}: exceeds the {_MAX_FILE_BYTES} byte limit of a ranges file; "
                    "pass a file written by `pupilmark calibrate`"
                )
            return decode_versioned(path, path.read_bytes(), cls, FORMAT_VERSION)

    def save(self, path: Path) -> None:
        write_atomically(path, encode_indented_json(self))

    def matches_weights(self, role: NetworkRole, weights_sha256: str) -> bool:
        """Return whether the ranges of the `role` network were measured on weights with this SHA-256 digest."""
        return role in self.networks and self.networks[role].weights_sha256 == weights_sha256


def load_shipped_ranges() -> list[CalibrationRanges]:
    return [CalibrationRanges.load(path) for path in sorted(_SHIPPED_RANGES_DIRECTORY.glob("*.json"))]
