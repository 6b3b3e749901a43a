"""Reads a Jetson's clocks, temperature and power from `tegrastats` while a workload runs."""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from statistics import mean

import msgspec

from pupilmark.errors import PupilmarkError

_INTERVAL_MS, _LOAD_SECONDS = 200, 3.0
# For each module, the rails whose sum is its input power.
_MODULE_POWER_RAILS = (
    ("VDD_IN",),  # Orin Nano, Orin NX, Xavier NX, TX2
    ("POM_5V_IN",),  # Nano
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),  # Thor, whose VIN rail includes the carrier board
)


class BoardReadings(msgspec.Struct):
    """A field is None if this board's `tegrastats` does not print it. The GPU clock requires root."""

    cpu_mhz: int | None
    gpu_mhz: int | None
    hottest_celsius: float | None
    watts: float | None
    """Input power of the whole module, including idle power."""
    millijoules_per_frame: float | None


def measure_under_load(run_load: Callable[[], int]) -> BoardReadings | None:
    """Sample `tegrastats` while calling `run_load`, which returns the number of frames that it processed.

    Returns None if `tegrastats` is not installed, and raises PupilmarkError if it prints nothing.
    """
    if not shutil.which("tegrastats"):
        return None
    # Line buffering, because buffered output would be lost when the process is terminated.
    command = ["stdbuf", "-oL", "tegrastats", "--interval", str(_INTERVAL_MS)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output_file,
        subprocess.Popen(command, stdout=output_file) as process,
    ):
        try:
            start_s, frame_count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start_s) < _LOAD_SECONDS:
                frame_count += run_load()
        finally:
            process.terminate()
        process.wait()
        output_file.seek(0)
        lines = output_file.readlines()
    if not lines:
        raise PupilmarkError("tegrastats printed nothing; run it directly to see its error")
    # Skip the first readings, whose averages include the time before the load.
    return parse_tegrastats(lines[len(lines) // 4 :], seconds / frame_count)


def parse_tegrastats(lines: Iterable[str], frame_seconds: float) -> BoardReadings:
    lines = list(lines)
    text, totals_mw = "\n".join(lines), []
    for line in lines:
        rails = {name: int(milliwatts) for name, milliwatts in re.findall(r"(\w+) (\d+)(?:mW)?/\d+", line)}
        if names := next((names for names in _MODULE_POWER_RAILS if set(names) <= set(rails)), None):
            totals_mw.append(sum(rails[name] for name in names))
    watts = mean(totals_mw) / 1000 if totals_mw else None
    return BoardReadings(
        cpu_mhz=max(map(int, re.findall(r"%@(\d+)", " ".join(re.findall(r"CPU \[.*?\]", text)))), default=None),
        gpu_mhz=max(map(int, re.findall(r"GR3D_FREQ (?:\d+%)?@\[?(\d+)", text)), default=None),
        # The PMIC sensor reads a constant 100 on some boards.
        hottest_celsius=max(map(float, re.findall(r"(?<!PMIC)@([\d.]+)C", text)), default=None),
        watts=watts,
        millijoules_per_frame=watts and 1000 * watts * frame_seconds,
    )
