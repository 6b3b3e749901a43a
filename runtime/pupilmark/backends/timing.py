"""Latency measurement of one graph."""

import time
from collections.abc import Iterator

import numpy as np

from pupilmark.backends.base import Runner

_WARMUP_RUN_COUNT = 20


def measure_run_seconds(runner: Runner, run_count: int) -> Iterator[float]:
    """Yield the latency in seconds of each of `run_count` runs after a warmup, including host-device transfers."""
    pixels = np.full(runner.input_shape, 128, np.uint8)
    for index in range(-_WARMUP_RUN_COUNT, run_count):
        start_s = time.perf_counter()
        runner.run(pixels)
        if index >= 0:
            yield time.perf_counter() - start_s
