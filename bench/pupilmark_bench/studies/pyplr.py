"""Compare `trace` with PyPlr, and with a NeurOptics PLR-3000, on the traces that PyPlr published."""

import csv
import runpy
from pathlib import Path

import click
import numpy as np

from pupilmark.arrays import Array
from pupilmark.cli.options import PATH_TYPE
from pupilmark.utils.tables import Cell, Table, format_tables
from pupilmark_analysis.stimuli import Stimulus
from pupilmark_analysis.trials import Trial
from pupilmark_bench.studies.light_reflex import analyze_traces

_PUPIL_CORE_FPS = 120
# Pairs of our measure and the other's name for it.
_PYPLR_MEASURES = [
    *(("baseline_mm", "Baseline"), ("latency_s", "Latency_a"), ("latency_s", "Latency_b"), ("minimum_mm", "PeakCon")),
    *(("time_to_minimum_s", "T2MaxCon"), ("amplitude_mm", "ConAmplitude"), ("peak_speed_mm_s", "VelConMax")),
    *(("mean_speed_mm_s", "VelConAve"), ("dilation_speed_mm_s", "VelRedAve"), ("recovery_75_s", "T2Rec75pc")),
]
_NEUROPTICS_MEASURES = [
    *(("baseline_mm", "Diameter Init"), ("latency_s", "Latency"), ("minimum_mm", "Diameter End")),
    *(("peak_speed_mm_s", "Max Constriction Velocity"), ("mean_speed_mm_s", "Constriction Velocity")),
    *(("dilation_speed_mm_s", "Dilation Velocity"), ("recovery_75_s", "T75")),
]


@click.command()
@click.argument("directory", type=PATH_TYPE)
def main(directory: Path) -> None:
    """DIRECTORY has three files of PyPlr/cvd_pupillometry: plr.py, example_plrs.csv and R_20210318_173620.csv.

    plr.py is executed, and needs pandas.
    """
    tables = _compare_with_pyplr(directory), _compare_with_neuroptics(directory / "R_20210318_173620.csv")
    click.echo("\n".join(format_tables(tables)))


def _compare_with_pyplr(directory: Path) -> Table:
    """The traces are PyPlr's smoothed Pupil Core diameters, with a 1 s light at 1 s."""
    create_response = runpy.run_path(str(directory / "plr.py"))["PLR"]
    times, *all_sizes = np.loadtxt(directory / "example_plrs.csv", delimiter=",")
    others = [
        create_response(sizes, _PUPIL_CORE_FPS, _PUPIL_CORE_FPS, 1).parameters()["value"].to_dict()
        for sizes in all_sizes
    ]
    trials = analyze_traces([(times, sizes) for sizes in all_sizes], Stimulus(1, 1)).reflexes
    return _compare_measures("PyPlr on Pupil Core traces", _PYPLR_MEASURES, trials, others)


def _compare_with_neuroptics(path: Path) -> Table:
    """Each row of the device's export has its results, then its times, diameters and validity flags."""
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    first_sample, trials, others = header.index("Data Length") + 1, [], []
    for row in rows:
        cells = {name.removeprefix("PLR "): cell for name, cell in zip(header, row, strict=False)}
        if not cells["Onset"]:  # a static measurement
            continue
        count = int(cells["Data Length"])
        times, sizes, is_valid = np.array(row[first_sample : first_sample + 3 * count], float).reshape(3, count)
        stimulus = Stimulus(float(cells["Onset"]), float(cells["Pulse Duration"]))
        trials += analyze_traces([(times, np.where(is_valid, sizes, np.nan))], stimulus).reflexes
        others.append({name: abs(float(cells[name].replace("NA", "0"))) for _, name in _NEUROPTICS_MEASURES})
    return _compare_measures("NeurOptics PLR-3000", _NEUROPTICS_MEASURES, trials, others)


def _compare_measures(
    title: str, measures: list[tuple[str, str]], trials: list[Trial], others: list[dict[str, float]]
) -> Table:
    """Medians are over the trials that both measure. The others report a missing measure as 0."""
    rows: list[list[Cell]] = []
    for measure, name in measures:
        ours: Array = np.array([getattr(trial, measure) for trial in trials], float)
        theirs = np.array([other[name] or np.nan for other in others])
        has_both = ~np.isnan(ours - theirs)
        counts = [int(np.isfinite(values).sum()) for values in (ours, theirs)]
        medians = [np.median(values[has_both]) for values in (ours, theirs, np.abs(ours - theirs))]
        rows.append([measure, name, *counts, *medians, np.std(ours[has_both]), np.std(theirs[has_both])])
    columns = ["ours", "theirs", "n: ours", "theirs", "median: ours", "theirs", "difference", "SD: ours", "theirs"]
    return Table(f"{title}: {len(trials)} trials", columns, rows, 3)


if __name__ == "__main__":
    main()
