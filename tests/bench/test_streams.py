"""The measurements of `pupilmark bench --streams` and of the --jobs study."""

import numpy as np
import pytest
from click.testing import CliRunner

from pupilmark import PupilmarkError
from pupilmark.model import Model
from pupilmark_bench.performance.configurations import BenchmarkSetup
from pupilmark_bench.performance.streams import build_streams_table, measure_streams
from pupilmark_bench.studies import job_scaling
from support.paths import PORTRAIT


@pytest.fixture(scope="module")
def setup():
    return BenchmarkSetup("default", Model.open(None), "cpu", 1)


def test_streams_table_reports_total_and_per_stream_rates(setup, clip_frames):
    result = measure_streams(setup, "label", clip_frames, 36, 3)
    table = build_streams_table([result])
    row = dict(zip(table.columns, table.rows[0], strict=True))
    assert (row["streams"], result.latency.runs) == (3, 12)
    assert row["total fps"] == pytest.approx(3 * row["fps each"], abs=2)


def test_lost_face_is_an_error(setup):
    with pytest.raises(PupilmarkError, match="lost the face"):
        measure_streams(setup, "label", np.zeros((2, 64, 64, 3), np.uint8), 10, 2)


@pytest.mark.slow
def test_job_scaling_study_compares_identical_records():
    result = CliRunner().invoke(job_scaling.main, [str(PORTRAIT), "--copies", "3", "--repeats", "1"])
    assert "3 identical records" in result.output
