"""Platt scaling of the landmark confidence."""

import msgspec
import pytest
import torch

from pupilmark.geometry.schema import NAMES
from pupilmark_train.recipe import Recipe
from pupilmark_train.tasks.factory import create_task
from support.recipes import TINY_RECIPE


@torch.no_grad()
def calibrate_confidence(is_wrong, supervised_mask, face_weight):
    """Return the outputs of an untrained network before and after calibration on labels with these errors."""
    generator, task = torch.manual_seed(0), create_task(msgspec.toml.decode(TINY_RECIPE, type=Recipe))
    network = task.network.eval()
    pixels = torch.randint(256, (len(is_wrong), 1, *network.spec.shape), generator=generator, dtype=torch.uint8)
    outputs = network(pixels)
    batch = {
        "points": outputs[0] + 10 * is_wrong[..., None],
        "supervised_mask": supervised_mask,
        "pupil_distance": torch.full((len(pixels),), 37.0),
        "face_weight": face_weight,
    }
    network.load_state_dict(task.calibrate_weights([outputs], [batch]))
    return outputs, network(pixels)


@pytest.fixture(scope="module")
def uniform_calibration():
    is_wrong = torch.rand(100, len(NAMES), generator=torch.manual_seed(0)) < 0.3
    return is_wrong, *calibrate_confidence(is_wrong, torch.ones_like(is_wrong), torch.ones(100))


def test_calibrated_confidence_matches_the_rate_of_correct_points(uniform_calibration):
    is_wrong, _, (_, confidence, _) = uniform_calibration
    assert confidence.mean().item() == pytest.approx(1 - is_wrong.float().mean().item(), abs=0.01)


def test_calibration_does_not_change_the_points(uniform_calibration):
    _, before, after = uniform_calibration
    assert torch.equal(after[0], before[0])


def test_calibration_weights_faces_by_sampling_weight_regardless_of_point_count():
    # 100 correct faces have 17 labels each. 100 wrong faces have 3 labels each, and 3 times the weight.
    is_wrong_face = torch.arange(200) >= 100
    is_wrong = is_wrong_face[:, None].expand(-1, len(NAMES))
    supervised_mask = ~is_wrong | (torch.arange(len(NAMES)) < 3)
    _, (_, confidence, _) = calibrate_confidence(is_wrong, supervised_mask, torch.where(is_wrong_face, 3e-3, 1e-3))
    assert confidence[:, :3].mean().item() < 0.3  # 0.25 by weight; an unweighted fit gives about 0.85
