"""Changes to the training labels that need a network's predictions: alignment of definitions, and distillation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.geometry.crop import fit_template
from pupilmark.geometry.schema import MIRROR_INDICES, NAMES, PUPIL_INDICES
from pupilmark.log import log
from pupilmark_dataset.five_points import to_five_points
from pupilmark_dataset.labels import CUSTOM_DATASET, FaceAnnotation
from pupilmark_dataset.model_labeling import Labeler, complete_labels
from pupilmark_train.data.image_store import DataSplit, ImageStore, StoredFace
from pupilmark_train.models.base import Network

_IS_PUPIL = np.isin(np.arange(len(NAMES)), PUPIL_INDICES)
# The points that each dataset defines. Only their left-right asymmetric offset is removed.
_DEFINING_POINTS = {"300w": ~_IS_PUPIL, "muct": _IS_PUPIL, "london": _IS_PUPIL}
# In these datasets, the point at a pupil's index is the eye center.
_DATASETS_WITHOUT_PUPILS = {"300w", "wider", "mtfl"}
_MAX_FRONTAL_FORESHORTENING = 0.12
_MIN_ALIGNMENT_FACES, _MAX_ALIGNMENT_FACES = 20, 400
# The label's and the teacher's errors are about as large, and partly independent.
_LABEL_WEIGHT = 0.5


def create_labeler(network: Network, device: torch.device) -> Labeler:
    network.to(device)

    @torch.no_grad()
    def run_network(pixels: Pixels) -> Array:
        return network(torch.from_numpy(pixels)[:, None].to(device))[0].cpu().numpy()

    return Labeler(run_network, network.input_spec.size, network.schema)


def align_labels(split: DataSplit, reference: Labeler) -> DataSplit:
    """Subtract each public dataset's constant offset from `reference`'s definitions, and supervise its points."""
    frontal: dict[str, list[StoredFace]] = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(split.faces)):
        faces = frontal[(face := split.faces[index]).label.dataset]
        if len(faces) < _MAX_ALIGNMENT_FACES and face.label.foreshortening_ratio < _MAX_FRONTAL_FORESHORTENING:
            faces.append(face)
    offsets = {
        dataset: _measure_offsets(split.store, faces, reference)
        for dataset, faces in frontal.items()
        if dataset != CUSTOM_DATASET and len(faces) >= _MIN_ALIGNMENT_FACES
    }
    log.info(f"aligned the point definitions of {', '.join(offsets) or 'no dataset'}")
    aligned = [
        _replace_label(face, _subtract_offsets(face.label, offsets[face.label.dataset]))
        if face.label.dataset in offsets
        else face
        for face in split.faces
    ]
    return replace(split, faces=aligned)


def distill_labels(split: DataSplit, teacher: Labeler) -> DataSplit:
    """Complete all points of each face on which `teacher` agrees with the labels. Other faces are unchanged."""
    progress = tqdm(split.faces, "labeling with the teacher", leave=False, disable=None)
    predictions = teacher.predict_points((split.store[face.image_index], face.crop) for face in progress)
    labels = [
        complete_labels(face.label, points, _LABEL_WEIGHT)
        for face, points in zip(split.faces, predictions, strict=True)
    ]
    log.info(f"the teacher completed {sum(map(bool, labels))} of {len(labels)} faces")
    faces = [_replace_label(face, label) if label else face for face, label in zip(split.faces, labels, strict=True)]
    return replace(split, faces=faces)


def _measure_offsets(store: ImageStore, faces: Sequence[StoredFace], reference: Labeler) -> Points:
    """Return the (17,) median of label minus prediction, in crop sides in the crop's frame; 0 if unlabeled."""
    dataset, differences = faces[0].label.dataset, []
    predictions = reference.predict_points((store[face.image_index], face.crop) for face in faces)
    for face, points in zip(faces, predictions, strict=True):
        if dataset in _DATASETS_WITHOUT_PUPILS:
            points[PUPIL_INDICES] = to_five_points(points)[:2]
        differences.append((face.label.points - points) / face.crop.side)
    columns = (column[np.isfinite(column)] for column in np.array(differences).T)
    offsets = np.array(
        [np.median(column.real) + 1j * np.median(column.imag) if len(column) else 0 for column in columns]
    )
    antisymmetric = (offsets + offsets[MIRROR_INDICES].conjugate()) / 2
    return np.where(_DEFINING_POINTS.get(dataset, False), antisymmetric, offsets)


def _subtract_offsets(label: FaceAnnotation, offsets: Points) -> FaceAnnotation:
    _, similarity, foreshortening = fit_template(label.points)
    points = label.points - similarity * offsets - foreshortening * offsets.conjugate()
    is_eye_center = _IS_PUPIL & (label.dataset in _DATASETS_WITHOUT_PUPILS)
    # Pupils that were added to such a dataset from pupils.csv are already supervised, and have no offset.
    points = np.where(is_eye_center & label.supervised_mask, label.points, points)
    return replace(label, points=points, supervised_mask=label.supervised_mask | (np.isfinite(points) & ~is_eye_center))


def _replace_label(face: StoredFace, label: FaceAnnotation) -> StoredFace:
    return StoredFace(face.image_index, label.crop, label)
