"""Queries of the CPU, the Jetson board, its JetPack release and its power mode."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

FILESYSTEM_ROOT = Path("/")
# JetPack major versions, by Jetson Linux (L4T) major release.
_JETPACK_BY_L4T_RELEASE = {32: 4, 34: 5, 35: 5, 36: 6, 38: 7, 39: 7}


def is_jetson() -> bool:
    has_release_file = (FILESYSTEM_ROOT / "etc/nv_tegra_release").exists()
    return has_release_file or "nvidia,tegra" in _read_system_file("proc/device-tree/compatible")


def get_hardware_name() -> str:
    """Return the board or CPU name, noting if the CPU lacks the INT8 dot product that fast INT8 convolutions need."""
    cpu_info = _read_system_file("proc/cpuinfo")
    cpu = re.search(r"^model name\s*: (.+)$", cpu_info, re.MULTILINE)
    warning = ", no INT8 dot product" if cpu_info and not re.search(r"_vnni\b|\basimddp\b", cpu_info) else ""
    name = _read_system_file("proc/device-tree/model") or (cpu and cpu[1]) or platform.system()
    return f"{name} ({platform.machine()}{warning})"


def get_jetpack_version() -> tuple[int | None, str] | None:
    """Return (JetPack major version or None if unknown, Jetson Linux version); None if this is not a Jetson."""
    release = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", _read_system_file("etc/nv_tegra_release"))
    return (_JETPACK_BY_L4T_RELEASE.get(int(release[1])), f"{release[1]}.{release[2]}") if release else None


def get_power_mode() -> str | None:
    if not shutil.which("nvpmodel"):
        return None
    output = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, check=False).stdout
    mode = re.search(r"Power Mode: *(.+)", output)
    return mode[1].strip() if mode else None


def describe_offline_cores() -> str | None:
    """Return the online and the present CPU numbers if they differ, as in a power mode that turns cores off."""
    online, present = (_read_system_file(f"sys/devices/system/cpu/{name}") for name in ("online", "present"))
    return f"online {online}, present {present}" if online and present and online != present else None


def _read_system_file(relative_path: str) -> str:
    path = FILESYSTEM_ROOT / relative_path
    return path.read_text(errors="replace").strip("\0\n") if path.exists() else ""
