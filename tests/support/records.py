"""Parses and compares the records of `pupilmark run`."""

import json

import numpy as np

from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import NAMES, PUPIL_INDICES


def parse_records(text):
    return [json.loads(line) for line in text.splitlines()]


def get_record_points(record):
    return np.array([record["faces"][0]["landmarks"][name][:2] for name in NAMES])


def compute_error_percent(points, expected):
    """Return the mean distance between two (17, 2) arrays, in % of the interpupillary distance."""
    return 100 * np.abs(xy_to_points(points - expected)).mean() / np.linalg.norm(np.subtract(*expected[PUPIL_INDICES]))
