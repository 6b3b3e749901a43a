import numpy as np
import pytest
import torch
from click.testing import CliRunner

from pupilmark.inference.eye_visibility import PATCH_SIZE, WEIGHTS_PATH, compute_visibility_logits
from pupilmark_train.eye_visibility.__main__ import main
from pupilmark_train.eye_visibility.classifier import (
    EyeSamples,
    VisibilityClassifier,
    fit_classifier,
)


def create_samples(count):
    """Noise patches, of which those with a dark center are visible."""
    rng = np.random.default_rng(0)
    patches = rng.integers(100, 200, (count, 2, PATCH_SIZE, PATCH_SIZE), np.uint8)
    is_visible = rng.random((count, 2)) < 0.5
    patches[is_visible, 9:15, 9:15] //= 4
    return EyeSamples(patches, rng.random((count, 2, 4), np.float32), is_visible.astype(np.float32))


def test_runtime_reproduces_the_trained_classifier(tmp_path):
    torch.manual_seed(0)
    samples, classifier = create_samples(128), VisibilityClassifier()
    fit_classifier(classifier, samples, epoch_count=15)
    np.save(tmp_path / "weights.npy", classifier.export_weights())
    logits = np.array(
        [compute_visibility_logits(*pair, tmp_path / "weights.npy") for pair in zip(*samples[:2], strict=True)]
    )
    expected = classifier.eval()(*(torch.from_numpy(array).flatten(0, 1) for array in samples[:2]))
    assert logits.ravel() == pytest.approx(expected.detach().numpy(), abs=0.02)
    assert ((logits > 0) == samples.visibility).mean() > 0.95


@pytest.mark.slow
def test_command_writes_weights_of_the_shipped_shape(labeled_directory, tmp_path):
    arguments = [labeled_directory, labeled_directory, "--out", tmp_path / "weights.npy"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    weights = np.load(tmp_path / "weights.npy")
    assert weights.shape == np.load(WEIGHTS_PATH).shape
    assert np.isfinite(weights).all()
