"""The papers' experiments, with minimal training."""

import json
import shutil

import pytest

from support.cli import run_pupilmark

pytestmark = pytest.mark.experiments


@pytest.mark.parametrize(
    ("name", "options", "run_count", "image_count"),
    [
        ("lowres", ["--epochs", 1, "--seeds", 2], 11, 1),
        ("ablations", ["--minutes", 0.01], 3, 0),
        ("paper", ["--epochs", 1], 1, 4),
    ],
)
def test_experiment_writes_tables_and_figures(name, options, run_count, image_count, labeled_directory, tmp_path):
    test_directory = shutil.copytree(labeled_directory / "pts", tmp_path / "test")
    run_pupilmark(
        "experiment", name, "--data", labeled_directory, "--test", test_directory, "--out", tmp_path / "out", *options
    )
    tables = json.loads((tmp_path / f"out/{name}.json").read_text())["tables"]
    assert len(tables[-1]["rows"]) == run_count
    assert all(table["rows"] for table in tables)
    assert (tmp_path / f"out/{name}.html").read_text().count("data:image") == image_count
