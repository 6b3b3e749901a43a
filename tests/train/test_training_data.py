"""Dataset weights, label alignment, distillation, hard negatives and data echo."""

from dataclasses import replace
from itertools import islice
from math import inf
from pathlib import Path

import numpy as np
import pytest
import torch

from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.geometry.schema import LANDMARK_INDEX, MOUTH_INDICES, NAMES, PUPIL_INDICES
from pupilmark_dataset.labels import MISSING_POINT, FaceAnnotation
from pupilmark_train.data.generators.base import collate_samples
from pupilmark_train.data.generators.landmarks import LandmarkSampler, compute_face_weights
from pupilmark_train.data.hard_negatives import mine_hard_negatives, overlaps_face
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec, ImageStore, store_faces
from pupilmark_train.data.label_refinement import align_labels, create_labeler, distill_labels
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.data_loader import generate_batches
from pupilmark_train.engine.distributed import DistributedContext
from pupilmark_train.recipe import load_recipe
from pupilmark_train.tasks.factory import create_task
from pupilmark_train.weights import load_weights
from support.label_files import FACE_POINTS
from support.paths import PORTRAIT
from support.records import compute_error_percent

CPU = torch.device("cpu")
NOSE_INDEX = LANDMARK_INDEX["nose_tip"]


class ExactLabeler:
    """Predicts `FACE_POINTS` for any crop, so that no network's sensitivity to the crop enters a test."""

    def predict_points(self, faces):
        return (FACE_POINTS.copy() for _ in faces)


@pytest.fixture(scope="module")
def label():
    return FaceAnnotation(image=PORTRAIT, person="a", points=FACE_POINTS, supervised_mask=np.ones(len(NAMES), bool))


def create_split(labels, directory):
    """Store whole images at full size, so that the labels keep their coordinates."""
    store = ImageStore(directory)
    faces, scenes = store_faces(store, labels, ImageCacheSpec(context_sides=inf, max_face_side=inf, scenes=True))
    return DataSplit(store, faces, [], scenes=scenes)


def keep_five_points(label, **changes):
    points = np.where(
        np.isin(np.arange(len(NAMES)), [*PUPIL_INDICES, NOSE_INDEX, *MOUTH_INDICES]), label.points, MISSING_POINT
    )
    return replace(
        label, points=points, supervised_mask=np.isin(np.arange(len(NAMES)), MOUTH_INDICES), dataset="wider", **changes
    )


def measure_alignment_shift(label, dataset, bias, directory):
    split = create_split([replace(label, points=label.points + bias, dataset=dataset)] * 20, directory)
    return align_labels(split, ExactLabeler()).faces[0].label.points - split.faces[0].label.points


def test_datasets_are_drawn_by_weight_regardless_of_size(label):
    labels = [replace(label, dataset="wflw")] * 2 + [replace(label, dataset="mtfl")] * 50
    assert compute_face_weights(labels, {"wflw": 3, "mtfl": 1})[:2].sum() == pytest.approx(0.75)


def test_profiles_are_drawn_more_often(label):
    profile = replace(label, points=label.points.real * 0.3 + 1j * label.points.imag)
    frontal_weight, profile_weight = compute_face_weights([label, profile], {"custom": 1})
    assert profile_weight / frontal_weight == pytest.approx(3, abs=0.3)


def test_alignment_removes_a_datasets_offset(label, tmp_path):
    bias = 6j * (np.arange(len(NAMES)) == NOSE_INDEX)
    assert np.abs(measure_alignment_shift(label, "wflw", bias, tmp_path) + bias).max() < 0.5


def test_alignment_keeps_the_definitions_of_300w(label, tmp_path):
    bias = (4 + 6j) * (np.arange(len(NAMES)) == NOSE_INDEX)
    assert abs(measure_alignment_shift(label, "300w", bias, tmp_path)[NOSE_INDEX] + 4) < 0.5


def test_alignment_leaves_custom_labels_unchanged(label, tmp_path):
    assert not measure_alignment_shift(label, "custom", 5j, tmp_path).any()


@pytest.fixture
def five_point_split(label, tmp_path):
    return align_labels(create_split([keep_five_points(label)] * 20, tmp_path), ExactLabeler())


def test_alignment_supervises_five_point_labels_except_the_eye_centers(five_point_split):
    assert np.flatnonzero(five_point_split.faces[0].label.supervised_mask).tolist() == [NOSE_INDEX, *MOUTH_INDICES]


def test_eye_centers_of_five_point_labels_supervise_the_outline(five_point_split):
    task, rng = create_task(load_recipe("edge")), np.random.default_rng(0)
    sampler = task.create_sampler(five_point_split)
    batch = collate_samples([sampler.sample(rng) for _ in range(8)], CPU)

    def compute_loss(shift):
        torch.manual_seed(0)
        return task.compute_loss(batch | {"eye_centers": batch["eye_centers"] + shift})

    assert compute_loss(200) > compute_loss(0) + 1


def test_network_labeler_matches_the_shipped_model(face, portrait):
    labeler = create_labeler(load_weights(Path("edge")).network, CPU)
    (points,) = labeler.predict_points([(portrait, Crop.from_landmarks(xy_to_points(face.points)))])
    assert compute_error_percent(points_to_xy(points), face.points) < 4


def test_teacher_completes_only_the_faces_that_it_agrees_with(label, tmp_path):
    labels = [keep_five_points(label), keep_five_points(replace(label, points=label.points + 25j))]
    correct, misplaced = distill_labels(create_split(labels, tmp_path), ExactLabeler()).faces
    assert correct.label.supervised_mask.all()
    assert misplaced.label.supervised_mask.sum() == len(MOUTH_INDICES)


@pytest.fixture
def scene_split(label, face, tmp_path):
    label = replace(label, points=xy_to_points(face.points))
    corner, side = label.crop.center - abs(label.crop.side) * (0.5 + 0.5j), abs(label.crop.side)
    boxes = np.array([[corner.real, corner.imag, side, side]])
    return create_split([keep_five_points(label, scene_boxes=boxes)], tmp_path)


def test_hard_negative_mining_selects_only_faces_without_a_box(scene_split):
    (scene,) = scene_split.scenes

    def count_faces(scene):
        negatives = mine_hard_negatives(replace(scene_split, scenes=[scene] * 4), CPU)
        return sum(overlaps_face(negative.crop, scene_split.scenes[0].boxes) for negative in negatives)

    assert count_faces(replace(scene, boxes=np.empty((0, 4)))) > 0
    assert count_faces(scene) == 0


def test_search_samples_have_their_crops_on_the_face_at_any_roll(scene_split):
    sampler, rng = create_task(load_recipe("search")).create_sampler(scene_split), np.random.default_rng(0)
    network, samples = load_weights(Path("edge")).network, [sampler.sample(rng) for _ in range(80)]
    crops = [(sample, Crop(*sample["crops"][0].view(np.complex64).tolist())) for sample in samples]
    crops = [(sample, crop) for sample, crop in crops if abs(crop.side) > 30]
    pixels = np.stack([crop.extract(sample["pixels"][0], network.input_spec.size) for sample, crop in crops])
    assert (network(torch.from_numpy(pixels)[:, None])[2] > 0.5).float().mean() > 0.8
    assert any(crop.side.real < 0 for _, crop in crops)


@pytest.fixture(scope="module")
def read_pixels(labeled_directory, tmp_path_factory):
    """Return a function that reads `count` batches of 2 samples from step `start`, with `data_echo` 3."""
    recipe = load_recipe("edge").with_training(batch_size=2, data_echo=3)
    task = create_task(recipe)
    split, _ = TrainingData.read([labeled_directory], []).split(0.1, tmp_path_factory.mktemp("store"), task.cache_spec)
    sampler = task.create_sampler(split)

    def read_pixels(start, count):
        batches = generate_batches(start, sampler, recipe.training, DistributedContext(CPU), worker_count=0)
        return torch.cat([batch["pixels"] for batch in islice(batches, count)])

    return read_pixels


def test_data_echo_repeats_each_sample(read_pixels):
    assert read_pixels(0, 48).unique(dim=0, return_counts=True)[1].tolist() == [3] * 32


def test_data_echo_resumes_at_any_step(read_pixels):
    assert torch.equal(read_pixels(41, 19), read_pixels(0, 60)[82:])


def test_validation_samples_have_their_sampling_weights(label, tmp_path):
    split = create_split([replace(label, dataset=name) for name in ("wflw", "mtfl", "mtfl")], tmp_path)
    samples = LandmarkSampler(split, 32, {"wflw": 3, "mtfl": 1}).create_validation_samples(np.random.default_rng(0))
    assert [sample["face_weight"] for sample in samples] == pytest.approx([0.75, 0.125, 0.125])
