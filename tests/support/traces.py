"""Writes records of known pupil traces, and reads what `pupilmark trace` makes of them."""

import csv
import json
import math

import numpy as np

from pupilmark_analysis.matching import match_stimuli
from pupilmark_analysis.records import read_recordings
from pupilmark_analysis.stimuli import read_stimuli
from pupilmark_analysis.study import analyze_study
from pupilmark_bench.synthetic.rendered_reflex import FPS, SyntheticReflex
from support.cli import invoke_pupilmark

TIMES = np.arange(12 * FPS) / FPS
REFLEX = SyntheticReflex()
DIAMETERS = REFLEX.compute_diameter_mm(TIMES)


def create_eye(diameter_mm):
    """A NaN diameter is a closed eye."""
    if math.isnan(diameter_mm):
        return {"open": False, "reason": "closed"}
    return {"open": True, "reason": None, "pupil_diameter_mm": diameter_mm, "pupil_diameter_px": 10 * diameter_mm}


def create_face(face_id, right_mm, left_mm=None, x=100):
    eyes = {"right": create_eye(right_mm), "left": create_eye(left_mm or right_mm)}
    return {"id": face_id, "box": [x, 100, 200, 250], "eyes": eyes}


def write_frames(path, contents, times=TIMES, source="a.mp4", unix_start_s=None):
    """Write a record with the keys of each of `contents`. `unix_start_s` makes the source live."""
    lines = []
    for frame, (time_s, content) in enumerate(zip(times.tolist(), contents, strict=True)):
        live = {} if unix_start_s is None else {"captured_at": unix_start_s + time_s}
        lines.append(json.dumps({"version": 1, "source": source, "frame": frame, "time_s": time_s, **live, **content}))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, ""]))
    return path


def write_close_up(path, diameters=DIAMETERS, times=TIMES, **options):
    return write_frames(path, [{"eye": create_eye(diameter)} for diameter in diameters.tolist()], times, **options)


def close_eye(diameters, start_s, end_s, times=TIMES):
    return np.where((start_s <= times) & (times < end_s), np.nan, diameters)


def analyze(*paths, stimuli=()):
    """Return the `Study` of the records at `paths`, without the command's outputs."""
    recordings = [recording for path in paths for recording in read_recordings(path)]
    return analyze_study(*match_stimuli(recordings, read_stimuli(map(str, stimuli))))


def run_trace(directory, *arguments):
    """Run the command in `directory`, and return its JSON report."""
    invoke_pupilmark("trace", *arguments, "--json", "report.json", cwd=directory)
    return json.loads((directory / "report.json").read_text())


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))
