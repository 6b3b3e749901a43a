"""The `preprocessing` entry of `model.json` describes what the runtime does."""

import re

import numpy as np
import pytest

from pupilmark.geometry.crop import Crop
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark_export.graph_description import describe_preprocessing


@pytest.mark.parametrize("foreshortening", [0, 0.3, 0.8j])
def test_described_face_crop_matches_runtime_crop(foreshortening):
    entry = describe_preprocessing("landmarks", DEFAULT_SCHEMA, has_eye_network=False)
    pattern = r"plus (\S+) \|b\|\^2; the mouth corners have weight (\S+) .* clip\(\|b / a\| - (\S+), 0, (\S+)\)\)"
    ridge, mouth_weight, frontal_ratio, max_ratio = map(float, re.search(pattern, entry["crop"]).groups())
    template = np.array(entry["crop_template"]) @ (1, 1j) - (0.5 + 0.5j)
    noise = np.random.default_rng(0).normal(0, 2, (len(template), 2)) @ (1, 1j)
    points = 300 + 200j + (90 + 30j) * (template + foreshortening * template.conj()) + noise

    weights = np.array([mouth_weight if name in ("mouth_left", "mouth_right") else 1 for name in DEFAULT_SCHEMA.names])
    basis = np.stack([np.ones(len(template)), template, template.conj()], axis=1)
    weighted = basis.conj().T * weights / weights.sum()
    c, a, b = np.linalg.solve(weighted @ basis + np.diag([0, 0, ridge]), weighted @ points)
    side = a * (1 + np.clip(abs(b / a) - frontal_ratio, 0, max_ratio))

    expected = Crop.from_landmarks(points)
    np.testing.assert_allclose([c, side], [expected.center, expected.side], atol=0.1)
