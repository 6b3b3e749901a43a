"""A peer's landmark error, after a fitted mapping removes differences in how the landmarks are defined."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.imaging.image_io import read_image
from pupilmark_bench.baselines.subjects import PeerAdapter
from pupilmark_bench.evaluation.accuracy import LandmarkScores, get_default_max_faces
from pupilmark_dataset import metrics
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.schema_conversion import to_default_points

_VERTICES_PER_LANDMARK = 12
_MAX_TRAINING_FACES = 1000
_MIN_TRAINING_FACES = 3 * _VERTICES_PER_LANDMARK
# In % of the interpupillary distance. Larger errors are detection failures, which would bias the mapping.
_MAX_TRAINING_ERROR = 12
_RIDGE = 1e-6


class PeerAccuracy(msgspec.Struct):
    """Errors are in % of the interpupillary distance. A percentile that falls on a missed face is None."""

    subject: str = msgspec.field(name="contender")
    training_faces: int
    median_error: float | None
    p90_error: float | None
    missed_percent: float
    failed_percent: float
    note: str


class _Match(NamedTuple):
    label: FaceAnnotation
    vertices: Points | None
    """All of the peer's vertices on the labeled face, or None if the face was missed."""


def measure_peer_accuracy(
    peer: PeerAdapter, training: Sequence[FaceAnnotation], test: Sequence[FaceAnnotation]
) -> PeerAccuracy:
    """Summarize the result of `compute_peer_errors`."""
    errors, training_face_count = compute_peer_errors(peer, training, test)
    scores = LandmarkScores.from_errors(errors, test[0].schema)
    median, p90 = (error if np.isfinite(error) else None for error in (scores.median_error, scores.p90_error))
    return PeerAccuracy(
        peer.name, training_face_count, median, p90, scores.missed_percent, scores.failed_percent, peer.note
    )


def compute_peer_errors(
    peer: PeerAdapter,
    training: Sequence[FaceAnnotation],
    test: Sequence[FaceAnnotation],
    max_training_faces: int = _MAX_TRAINING_FACES,
) -> tuple[Array, int]:
    """Score `peer` on the full images of `test`, through a mapping to the labels' schema, fitted on `training`.

    Returns:
        The (faces, n) errors, and the number of faces that the mapping was fitted to.

    Raises:
        PupilmarkError: The peer detects too few faces of `training` to fit the mapping.
    """
    sample = training[:: max(1, len(training) // max_training_faces)]
    usable_matches = [
        (label, vertices)
        for label, vertices in _match_faces(peer, sample)
        if vertices is not None
        and np.nanmean(metrics.compute_landmark_errors(_to_default_label(label), vertices[peer.landmark_vertices]))
        < _MAX_TRAINING_ERROR
    ]
    if len(usable_matches) < _MIN_TRAINING_FACES:
        raise PupilmarkError(
            f"{peer.name} found {len(usable_matches)} of {len(sample)} training faces; expected at least "
            f"{_MIN_TRAINING_FACES} to map its points to ours: pass --data that has both training and test faces"
        )
    labels, vertices = zip(*usable_matches, strict=True)
    mapping = fit_mapping(labels, np.array(vertices), peer.landmark_vertices, keep_pupils=peer.has_pupils)
    errors = [
        metrics.compute_landmark_errors(label, None if points is None else mapping @ points)
        for label, points in _match_faces(peer, test)
    ]
    return np.array(errors), len(usable_matches)


def _to_default_label(label: FaceAnnotation) -> FaceAnnotation:
    """Return the label with the default landmarks, for which the peers' nearest vertices are known."""
    if label.schema is DEFAULT_SCHEMA:
        return label
    points = to_default_points(label.points, label.schema)
    return replace(label, points=points, supervised_mask=np.isfinite(points), schema=DEFAULT_SCHEMA)


def fit_mapping(
    labels: Sequence[FaceAnnotation], vertices: Points, landmark_vertices: Sequence[int], *, keep_pupils: bool
) -> Array:
    """Return the (n, vertices) matrix whose rows are affine combinations of the vertices nearest to each landmark.

    `vertices` is (faces, vertices), in image pixels. `landmark_vertices` has a vertex for each default landmark. A
    landmark keeps the nearest one's if too few faces label it, or if it is a pupil and `keep_pupils` is set.
    """
    schema = labels[0].schema
    nearest_landmarks = np.abs(schema.template[:, None] - DEFAULT_SCHEMA.template).argmin(axis=1)
    mapping = np.eye(vertices.shape[1])[np.array(landmark_vertices)[nearest_landmarks]]
    points, is_labeled = (
        np.array([label.points for label in labels]),
        np.array([label.supervised_mask for label in labels]),
    )
    scales = np.array([[label.pupil_distance] for label in labels])
    for index in range(len(mapping)):
        faces = is_labeled[:, index]
        if faces.sum() < _MIN_TRAINING_FACES or (keep_pupils and index in schema.pupil_indices):
            continue
        offsets = ((vertices - points[:, index, None]) / scales)[faces]
        nearest = np.abs(offsets).mean(axis=0).argsort()[:_VERTICES_PER_LANDMARK]
        # Least squares under the constraint that the weights sum to 1.
        covariance = (offsets[:, nearest].conjugate().T @ offsets[:, nearest]).real / faces.sum()
        weights = np.linalg.solve(covariance + _RIDGE * np.eye(len(nearest)), np.ones(len(nearest)))
        mapping[index] = 0
        mapping[index, nearest] = weights / weights.sum()
    return mapping


def _match_faces(peer: PeerAdapter, faces: Sequence[FaceAnnotation]) -> Iterator[_Match]:
    max_faces = get_default_max_faces(faces)
    for image, labels in groupby(faces, key=lambda face: face.image):
        detections = peer.detect_vertices(read_image(image), max_faces)
        landmarks = [vertices[peer.landmark_vertices] for vertices in detections]
        for label in labels:
            nearest = metrics.find_nearest_face(_to_default_label(label), landmarks)
            yield _Match(
                label,
                next(
                    (vertices for vertices, points in zip(detections, landmarks, strict=True) if points is nearest),
                    None,
                ),
            )
