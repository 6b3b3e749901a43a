"""Compares a benchmark report with a saved one."""

from collections.abc import Iterator
from pathlib import Path

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.log import log
from pupilmark.utils.tables import Cell, Table
from pupilmark.utils.versioned_json import decode_versioned
from pupilmark_bench.performance.benchmark import FORMAT_VERSION, BenchmarkReport
from pupilmark_bench.performance.configurations import ConfigurationResult

DEFAULT_TOLERANCE_PERCENT = 15.0
_ERROR_TOLERANCE_PERCENT = 2.0  # tighter, because accuracy does not vary with machine load
REGRESSION_MARKER = "WORSE"


def load_benchmark(path: Path) -> BenchmarkReport:
    """Read a `bench --json` report. Raises PupilmarkError if `path` is unreadable or not such a report."""
    with wrap_errors(path, "cannot be read", advice="pass a file that `pupilmark bench --json` wrote"):
        return decode_versioned(path, path.read_bytes(), BenchmarkReport, FORMAT_VERSION)


def compare_benchmarks(saved: BenchmarkReport, current: BenchmarkReport, tolerance: float) -> Table:
    """Return one row per metric, ending in `REGRESSION_MARKER` if it grew by more than `tolerance` percent.

    Raises:
        PupilmarkError: The reports have no configuration in common.
    """
    if (saved.heading, saved.frames) != (current.heading, current.frames):
        log.warning(f"the saved run is from {saved.heading}, on {saved.frames}; the times may not be comparable")
    saved_by_label = {configuration.label: configuration for configuration in saved.configurations}
    rows: list[list[Cell]] = []
    for configuration in current.configurations:
        if configuration.label not in saved_by_label:
            continue
        saved_metrics = dict(_list_metrics(saved_by_label.pop(configuration.label), saved.labeled))
        for name, value in _list_metrics(configuration, current.labeled):
            if name in saved_metrics:
                change = 100 * (value / saved_metrics[name] - 1)
                limit = _ERROR_TOLERANCE_PERCENT if name.startswith("error") else tolerance
                rows.append(
                    [
                        f"{configuration.label}: {name}",
                        saved_metrics[name],
                        value,
                        change,
                        REGRESSION_MARKER if change > limit else "ok",
                    ]
                )
    if not rows:
        raise PupilmarkError("the saved run shares no configuration with this one; use the same --model and --threads")
    for label in saved_by_label:
        log.warning(f"not compared, since this run does not have it: {label}")
    return Table("Against the saved run", ["", "saved", "now", "change %", ""], rows, digits=3)


def _list_metrics(configuration: ConfigurationResult, labeled_count: int) -> Iterator[tuple[str, float]]:
    yield from ((f"{timing.stage}, p50 ms", timing.p50_ms) for timing in configuration.timings)
    if configuration.peak_mb:
        yield "peak MB", configuration.peak_mb
    if configuration.error:
        yield f"error on {labeled_count} faces", configuration.error
