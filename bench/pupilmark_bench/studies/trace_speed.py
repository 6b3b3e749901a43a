"""The time and memory that `trace` takes for two hours of CSV records."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import cv2

from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.synthetic.rendered_reflex import FPS, SyntheticReflex, render_reflex_frames

_DURATION_S, _CLIP_S, _STIMULUS_INTERVAL_S = 7200, 6, 30
_COMMAND = [sys.executable, "-m", "pupilmark"]


@click.command()
def main() -> None:
    """Repeat the `--pupils` records of a rendered reflex for two hours, and trace them."""
    with tempfile.TemporaryDirectory() as name:
        records_path, events_path = _write_records(Path(name)), Path(name) / "events.txt"
        times = [start_s + SyntheticReflex.stimulus_s for start_s in range(0, _DURATION_S, _STIMULUS_INTERVAL_S)]
        events_path.write_text("\n".join(map(str, times)))
        runs = {"no stimuli": [], f"{len(times)} stimuli": ["--stimulus", str(events_path)]}
        rows = [[label, *_measure_command(["trace", str(records_path), *options])] for label, options in runs.items()]
        title = f"Two hours of CSV, {records_path.stat().st_size / 1e6:.0f} MB"
    click.echo("\n".join(Table(title, ["", "wall, s", "CPU, s", "peak memory, MB"], rows, 1).format_lines()))


def _write_records(directory: Path) -> Path:
    (directory / "frames").mkdir()
    for index, frame in enumerate(render_reflex_frames(SyntheticReflex(), _CLIP_S, iris_px=36)):
        cv2.imwrite(str(directory / f"frames/{index}.bmp"), frame)
    arguments = ["run", "frames", "--fps", str(FPS), "--pupils", "--out", "clip.csv"]
    subprocess.run([*_COMMAND, *arguments], cwd=directory, check=True, capture_output=True)
    header, *rows = (directory / "clip.csv").read_text().splitlines(keepends=True)
    with (path := directory / "long.csv").open("w") as file:
        file.write(header)
        for index in range(_DURATION_S * FPS):
            version, source, _, _, rest = rows[index % len(rows)].split(",", 4)
            file.write(f"{version},{source},{index},{index / FPS:.6f},{rest}")
    return path


def _measure_command(arguments: list[str]) -> list[Cell]:
    start_s = time.perf_counter()
    with subprocess.Popen([*_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"pupilmark {' '.join(arguments)} failed")
    return [time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6]


if __name__ == "__main__":
    main()
