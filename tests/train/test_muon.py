"""The Muon optimizer."""

import pytest
import torch

from pupilmark_train.engine.muon import Muon


@pytest.mark.parametrize("shape", [(16, 64), (48, 32)])
def test_muon_matches_the_pytorch_implementation(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    actual, expected = start.clone(), start.clone()
    optimizers = Muon([actual], 0.01, 0.1), torch.optim.Muon([expected], 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * (expected - start).norm()
