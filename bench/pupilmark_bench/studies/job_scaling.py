"""How the throughput of `pupilmark run` grows with `--jobs`. Run it on idle cores."""

import hashlib
import resource
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

import click
import numpy as np

from pupilmark.backends import hardware
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.performance.latency import pin_to_cores
from pupilmark_bench.performance.startup import PUPILMARK_COMMAND


class _RunCost(NamedTuple):
    wall_s: float
    cpu_s: float
    record_count: int
    records_digest: bytes


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.option("--jobs", type=click.IntRange(2), default=2, show_default=True, help="Worker processes, and cores.")
@click.option("--copies", type=click.IntRange(1), default=1, show_default=True, help="Times to list each source.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="Runs behind each median.")
@click.option("--command", help="The pupilmark executable to measure, such as dist/pupilmark.")
def main(sources: tuple[str, ...], jobs: int, copies: int, repeats: int, command: str | None) -> None:
    """Time the whole command on SOURCES, start-up included, with one job and with --jobs.

    One job is also timed on one core, since it decodes video in threads that use the other cores.
    """
    arguments = [*([command] if command else PUPILMARK_COMMAND), "run", *sources * copies, "--backend", "cpu"]
    setups = [(1, 1), (1, jobs), (jobs, jobs)]
    rounds = [[_measure_run(arguments, *setup) for setup in setups] for _ in range(repeats)]
    if len({cost.records_digest for costs in rounds for cost in costs}) > 1:
        raise click.ClickException("the runs wrote different records; expected identical ones")
    seconds = np.array([[(cost.wall_s, cost.cpu_s) for cost in costs] for costs in rounds])
    wall_s, cpu_s = np.median(seconds, axis=0).T.tolist()
    speedups = np.median(seconds[:, :, 0] / seconds[:, -1:, 0], axis=0).tolist()
    record_count = rounds[0][0].record_count
    rows: list[list[Cell]] = [
        [*setup, wall_s[index], cpu_s[index], round(record_count / wall_s[index]), speedups[index]]
        for index, setup in enumerate(setups)
    ]
    columns = ["jobs", "cores", "wall s", "CPU s", "records per s", f"speedup of --jobs {jobs}"]
    title = f"{record_count} identical records on {hardware.get_hardware_name()}"
    click.echo("\n".join(Table(title, columns, rows).format_lines()))


def _measure_run(arguments: Sequence[str], job_count: int, core_count: int) -> _RunCost:
    start_cpu_s, start_s = _get_children_cpu_seconds(), time.perf_counter()
    with pin_to_cores(core_count), tempfile.TemporaryFile() as records:
        result = subprocess.run([*arguments, "--jobs", str(job_count)], stdout=records, stderr=subprocess.PIPE)
        wall_s, cpu_s = time.perf_counter() - start_s, _get_children_cpu_seconds() - start_cpu_s
        if result.returncode:
            raise click.ClickException(f"`pupilmark run` failed: {result.stderr.decode(errors='replace').strip()}")
        records.seek(0)
        content = records.read()
    return _RunCost(wall_s, cpu_s, content.count(b"\n"), hashlib.sha256(content).digest())


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
