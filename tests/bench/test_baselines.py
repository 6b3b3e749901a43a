"""The benchmark's peers, and the mapping of their vertices to pupilmark's landmarks."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pupilmark import Landmarker
from pupilmark.geometry.schema import FACE_TEMPLATE, PUPIL_INDICES
from pupilmark_bench.baselines.peer_accuracy import fit_mapping
from pupilmark_bench.baselines.subjects import PeerAdapter, PupilmarkAdapter
from pupilmark_dataset.labels import FaceAnnotation
from support.paths import PORTRAIT


@pytest.mark.parametrize("keep_pupils", [False, True])
def test_fitted_mapping_removes_differences_in_landmark_definitions(keep_pupils):
    rng = np.random.default_rng(0)
    layout = np.concatenate([FACE_TEMPLATE + offset for offset in (0.05, -0.03 + 0.04j, -0.04j)])
    shapes = layout + rng.normal(0, 0.01, (80, len(layout), 2)) @ [1, 1j]
    vertices = shapes * rng.uniform(30, 90, (80, 1)) * np.exp(1j * rng.normal(0, 0.3, (80, 1))) + 200 + 100j
    points = vertices.reshape(80, 3, 17).transpose(0, 2, 1) @ [0.2, 0.5, 0.3]
    labels = [
        FaceAnnotation(image=PORTRAIT, points=face_points, supervised_mask=np.ones(17, bool), person="")
        for face_points in points
    ]
    mapping = fit_mapping(labels[:60], vertices[:60], range(17), keep_pupils=keep_pupils)
    expected = np.where(np.isin(range(17), PUPIL_INDICES) & keep_pupils, vertices[60:, :17], points[60:])
    assert np.abs(vertices[60:] @ mapping.T - expected).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["eager", "stock"])
def test_uncompiled_baseline_matches_the_shipped_model(tool, clip_frames):
    with closing(PeerAdapter(Path(sys.executable), tool)) as peer:
        peer_points = peer.run_frames(clip_frames[:5]).points
    assert np.abs(peer_points - PupilmarkAdapter(Landmarker()).run_frames(clip_frames[:5]).points).mean() < 1
