"""`pupilmark bench`. It does not need torch."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from pupilmark.backends.selection import BACKENDS
from pupilmark.cli.options import (
    PATH_TYPE,
    POSITIVE_FLOAT,
    html_option,
    json_option,
    overwrite_option,
    print_report,
    require_suffix,
)
from pupilmark.errors import PupilmarkError
from pupilmark.landmarker import MAX_THREADS
from pupilmark.model import SHIPPED_MODELS_DIRECTORY, Model, list_shipped_models
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_bench.baselines.subjects import EXTERNAL_PEERS, PEERS
from pupilmark_bench.evaluation.evaluator import read_evaluation_labels
from pupilmark_bench.performance import regression
from pupilmark_bench.performance.benchmark import run_benchmark
from pupilmark_bench.performance.configurations import list_setups
from pupilmark_bench.performance.startup import PUPILMARK_COMMAND
from pupilmark_bench.performance.streams import MAX_STREAMS

_MAX_USEFUL_THREADS = 4


@click.command()
@click.option(
    "--model",
    "names",
    multiple=True,
    metavar="DIR|NAME",
    help="Model to time. May be repeated.  [default: all shipped models]",
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    type=click.Choice(["auto", *BACKENDS], case_sensitive=False),
    help="Backend to time. May be repeated.  [default: all usable backends]",
)
@click.option(
    "--threads",
    multiple=True,
    type=click.IntRange(1, MAX_THREADS),
    help="CPU thread count. May be repeated.  [default: 1, and the core count up to 4]",
)
@click.option(
    "--batch", multiple=True, type=click.IntRange(2, 256), help="Also export the default model at this batch size."
)
@click.option(
    "--streams",
    "stream_counts",
    multiple=True,
    type=click.IntRange(1, MAX_STREAMS),
    help="Also time this many video streams that share the networks. May be repeated.",
)
@click.option(
    "--frames", type=click.IntRange(10, 1_000_000), default=500, show_default=True, help="Timed runs of each stage."
)
@click.option(
    "--source",
    "sources",
    multiple=True,
    metavar="FILE",
    help="Time on this video or image, instead of the built-in 640x480 clip. May be repeated.",
)
@click.option("--resize", is_flag=True, help="Scale and crop each --source to 640x480.")
@click.option("--data", multiple=True, type=PATH_TYPE, help="Labeled directory on which to measure accuracy.")
@click.option("--peer-python", type=PATH_TYPE, help="Python interpreter of the environment with MediaPipe and dlib.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(PEERS, case_sensitive=False),
    help="Baseline to time on the same frames. May be repeated.  [default: MediaPipe, with --peer-python]",
)
@click.option("--layers", is_flag=True, help="Also report each layer's time, MACs, precision and INT8 sensitivity.")
@click.option("--steadiness", is_flag=True, help="Also measure jitter and lag.")
@click.option("--compare", type=PATH_TYPE, help="A saved --json report. Exit 1 if this run is worse.")
@click.option(
    "--tolerance",
    type=POSITIVE_FLOAT,
    default=regression.DEFAULT_TOLERANCE_PERCENT,
    show_default=True,
    metavar="PERCENT",
    help="Increase in latency or memory that --compare accepts.",
)
@click.option(
    "--plot",
    type=PATH_TYPE,
    callback=require_suffix(".png", ".svg", ".pdf"),
    help="Write the latency and accuracy plot to this file.",
)
@json_option
@html_option
@overwrite_option
def bench(
    names: tuple[str, ...], batch: tuple[int, ...], compare: Path | None, plot: Path | None, **options: Any
) -> None:
    """Measure latency per frame and per graph, for each model and backend. The FP32 CPU baseline is always included."""
    peer_names = options["peers"] or (PEERS[:1] if options["peer_python"] else ())
    if not options["peer_python"] and (external := [name for name in peer_names if name in EXTERNAL_PEERS]):
        raise click.UsageError(f"--peer {external[0]} needs --peer-python; `make bench` sets up both")
    if options["html_path"] or plot:
        from pupilmark_analysis.plotting import save_figure
        from pupilmark_bench.html_report import write_page
        from pupilmark_bench.performance.benchmark_page import build_benchmark_blocks, plot_benchmark

    saved = regression.load_benchmark(compare) if compare else None
    # By path, since a local directory of the same name would take precedence over a shipped model's name.
    models = {
        name: Model.open(name if names else SHIPPED_MODELS_DIRECTORY / name) for name in names or list_shipped_models()
    }
    models.setdefault("fp32", Model.open(SHIPPED_MODELS_DIRECTORY / "fp32"))
    threads = list(dict.fromkeys(options["threads"] or (1, min(os.cpu_count() or 1, _MAX_USEFUL_THREADS))))
    peers = [(options["peer_python"] or Path(sys.executable), name) for name in peer_names]
    sources = [*(model.directory for model in models.values()), *options["data"]]
    other_inputs = [compare, *options["sources"]]
    with OutputPolicy("bench", sources, other_inputs=other_inputs, overwrite=options["overwrite"]) as policy:
        policy.claim_files(options["json_path"], options["html_path"], plot)
        labels = read_evaluation_labels(options["data"])
        with tempfile.TemporaryDirectory() as temporary_directory:
            models |= {
                f"default x{batch_size}": _export_batched_model(batch_size, Path(temporary_directory) / str(batch_size))
                for batch_size in batch
            }
            setups = list(list_setups(models, options["backends"], threads))
            report = run_benchmark(
                setups,
                options["frames"],
                options["sources"],
                labels,
                peers,
                options["steadiness"],
                resize=options["resize"],
                data_directories=options["data"],
                stream_counts=options["stream_counts"],
                layers=options["layers"],
            )
        print_report(report, options["json_path"])
        if plot:
            save_figure(plot, plot_benchmark(report))
        if options["html_path"]:
            write_page(options["html_path"], f"pupilmark on {report.heading}", build_benchmark_blocks(report))
    if saved:
        table = regression.compare_benchmarks(saved, report, options["tolerance"])
        click.echo("\n".join(["", *table.format_lines()]))
        if regressions := [row[0] for row in table.rows if row[-1] == regression.REGRESSION_MARKER]:
            raise PupilmarkError(
                f"{len(regressions)} metrics are worse than in {compare}; the first is {regressions[0]}"
            )


def _export_batched_model(batch_size: int, out: Path) -> Model:
    """Export the default model at `batch_size`, in a subprocess so that torch is not loaded during the timings."""
    command = [
        *PUPILMARK_COMMAND,
        "export",
        "--target",
        "jetson",
        "--no-eye",
        "--batch",
        str(batch_size),
        "--out",
        str(out),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise PupilmarkError(f"--batch: {result.stderr.splitlines()[-1].removeprefix('Error: ')}")
    return Model.open(out)
