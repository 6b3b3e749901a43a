"""NVIDIA's CUDA runtime bindings, with their status codes turned into exceptions."""

import ctypes
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pupilmark.errors import PupilmarkError


class CudaError(PupilmarkError):
    pass


def has_driver() -> bool:
    """Return whether the NVIDIA driver library loads. It imports no module, so it is cheap enough for every startup."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


NO_DRIVER_MESSAGE = (
    "no NVIDIA driver was found; install it (on a Jetson: sudo apt install nvidia-jetpack), or use --backend cpu"
)


def get_unavailable_reason() -> str | None:
    if not has_driver():
        return NO_DRIVER_MESSAGE
    try:
        if call_runtime("cudaGetDeviceCount") == 0:
            return "no CUDA device is visible; check CUDA_VISIBLE_DEVICES"
    except ImportError:
        return 'NVIDIA\'s CUDA bindings are missing; pip install "cuda-python==X.Y.*", where X.Y is your CUDA version'
    except (CudaError, RuntimeError) as error:
        return f"{error}; match cuda-python to your CUDA version, and join the video and render groups"
    return None


@cache
def get_runtime() -> Any:
    # cuda-python moved the module in 12.6; JetPack 6.0 needs 12.2.
    return import_module("cuda.bindings.runtime" if find_spec("cuda.bindings") else "cuda.cudart")


def call_runtime(function_name: str, *arguments: Any) -> Any:
    """Call a CUDA runtime function and return its first result, if any. Raises CudaError if it fails."""
    status, *results = getattr(get_runtime(), function_name)(*arguments)
    if status != get_runtime().cudaError_t.cudaSuccess:
        raise CudaError(f"{function_name} failed with {status.name}")
    return results[0] if results else None


def get_device_name() -> str:
    device = call_runtime("cudaGetDeviceProperties", call_runtime("cudaGetDevice"))
    name = device.name.partition(b"\0")[0].decode()
    return f"{name} (sm_{device.major}{device.minor}, {device.multiProcessorCount} SMs)"


def get_driver_version() -> str:
    version = call_runtime("cudaDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"
