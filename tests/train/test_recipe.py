"""Validation of recipe files."""

import numpy as np
import pytest
import torch

from pupilmark import PupilmarkError
from pupilmark_train.models.detector import LandmarkDetector
from pupilmark_train.recipe import BlockSpec, DetectorSpec, LevelSpec, load_recipe
from support.recipes import TINY_RECIPE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "step", "unknown field `step`"),
        ("input_size = 64", "input_size = 70", "multiple of 16"),
        ("input_size = 64", "input_size = 72", "multiple of 16"),
        ("nose_tip", "chin", "'chin' is not a landmark"),
        ("[spatial]", "[spatial", "line 9"),
    ],
)
def test_invalid_recipe_error_names_the_cause(tmp_path, old, new, message):
    (tmp_path / "bad.toml").write_text(TINY_RECIPE.replace(old, new))
    with pytest.raises(PupilmarkError, match=f"bad.toml: .*{message}"):
        load_recipe(str(tmp_path / "bad.toml"))


def test_every_accepted_detector_gives_maps_of_its_grid():
    rng, accepted_count = np.random.default_rng(0), 0
    for _ in range(100):
        blocks = tuple(BlockSpec(2, int(stride)) for stride in rng.choice([1, 2, 4], 2))
        size, scale_count = 4 * int(rng.integers(8, 33)), int(rng.integers(1, 5))
        try:
            spec = DetectorSpec(size, scale_count, blocks, (LevelSpec(2, 1, 0),) * 2)
        except ValueError:
            continue
        accepted_count += 1
        assert LandmarkDetector(spec, 1).eval()(torch.zeros(1, 1, size, size)).shape[2:] == spec.grid
    assert accepted_count > 30
