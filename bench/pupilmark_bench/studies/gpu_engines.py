"""Measure each TensorRT engine of one or more models: kernel count, latency, throughput and drift.

python -m pupilmark_bench.studies.gpu_engines [--backend tensorrt-rtx] default DIRECTORY...
"""

import time
from contextlib import closing

import click
import numpy as np

from pupilmark.backends.base import Backend
from pupilmark.backends.ort.cpu import OnnxRunner
from pupilmark.backends.selection import BACKENDS
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.backends.trt.runner import TensorRtRunner
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.model import OUTPUT_NAMES, Graph, Model
from pupilmark.utils.tables import Cell, Table
from pupilmark.verification.drift import measure_drift
from pupilmark.verification.sample_inputs import generate_sample_inputs

_COLUMNS = ("network", "precision", "batch", "load s", "kernels", "p50 ms", "p99 ms", "rows/s", "drift %")
_DRIFT_INPUT_COUNT = 16


def measure_engine(backend: Backend, graph: Graph, run_count: int) -> list[Cell]:
    """Return one table row. Latency is of a full batch, from host memory to host memory."""
    start_s = time.perf_counter()
    with closing(backend.load(graph)) as runner:
        load_s = time.perf_counter() - start_s
        assert isinstance(runner, TensorRtRunner)
        seconds = np.array(list(measure_run_seconds(runner, run_count)))
        inputs = list(generate_sample_inputs(graph.input_spec, _DRIFT_INPUT_COUNT))
        drift = measure_drift(
            graph.role, OnnxRunner(graph).run_batched(inputs), runner.run_batched(inputs), graph.schema
        )
        percentiles_ms = (1000 * np.percentile(seconds, [50, 99])).tolist()
        rows_per_s = round(runner.batch_size / seconds.mean())
        identity: list[Cell] = [graph.role, graph.precision, runner.batch_size]
        return [*identity, load_s, runner.count_kernels(), *percentiles_ms, rows_per_s, drift.mean_percent]


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--backend", "backend_name", type=click.Choice(["tensorrt", "tensorrt-rtx"]), default="tensorrt")
@click.option(
    "--network", "roles", type=click.Choice(list(OUTPUT_NAMES)), multiple=True, help="Default: every network."
)
@click.option("--runs", "run_count", type=click.IntRange(1), default=1000, show_default=True)
def main(models: tuple[str, ...], backend_name: str, roles: tuple[NetworkRole, ...], run_count: int) -> None:
    """Measure the engines of MODELS: shipped names, or directories exported with --target jetson or rtx."""
    backend = BACKENDS[backend_name]
    try:
        rows = [
            measure_engine(backend, model.load_graph(role, backend.variant), run_count)
            for model in map(Model.open, models)
            for role in roles or model.manifest.networks
        ]
    except PupilmarkError as error:
        raise click.ClickException(str(error)) from error
    click.echo("\n".join(Table(backend.get_version_string(), _COLUMNS, rows, digits=3).format_lines()))


if __name__ == "__main__":
    main()
