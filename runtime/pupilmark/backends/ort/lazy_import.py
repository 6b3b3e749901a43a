"""Imports ONNX Runtime at first use: a board may lack it, and old Arm builds abort the process as they load."""

import platform
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

from pupilmark.backends import hardware
from pupilmark.errors import PupilmarkError, format_exception_message

# Before this version, its Arm CPU detection sizes a vector by the online cores and indexes it by CPU number.
_FIRST_VERSION_FOR_OFFLINE_CORES = (1, 27)
_DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")


def import_onnxruntime() -> Any:
    """Return the `onnxruntime` module, or raise PupilmarkError with the cause and its fix."""
    if platform.machine() == "aarch64" and (cores := hardware.describe_offline_cores()):
        _check_offline_core_support(cores)
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise PupilmarkError(
            f"ONNX Runtime does not import ({format_exception_message(error)}); "
            'in pupilmark\'s directory, run: pip install ".[cpu]"'
        ) from error


def get_import_failure_reason() -> str | None:
    """Return why ONNX Runtime cannot be imported, and the fix; None if it can."""
    try:
        import_onnxruntime()
    except PupilmarkError as error:
        return str(error)
    return None


def parse_version(version: str) -> tuple[int, ...]:
    """Return (major, minor)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_offline_core_support(cores: str) -> None:
    from importlib import metadata  # slow to import

    for distribution in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(distribution)
            if parse_version(version) < _FIRST_VERSION_FOR_OFFLINE_CORES:
                raise PupilmarkError(
                    f"ONNX Runtime {version} aborts when CPU cores are offline ({cores}); select a power mode with "
                    "all cores (on an Orin: sudo nvpmodel -m 0), or use --backend tensorrt"
                )
