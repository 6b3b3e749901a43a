"""Configures the C allocator for training."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def disable_memory_trimming() -> None:
    """Stop glibc from returning large tensors to the kernel. Their page faults take half of a `paper` step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
