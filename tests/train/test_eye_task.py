import cv2
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pupilmark.geometry.ellipse import Ellipse
from pupilmark_dataset.labels import EyeAnnotation
from pupilmark_dataset.synthesis.shading import create_pixel_grid
from pupilmark_train.data.generators import eye
from pupilmark_train.data.generators.base import collate_samples
from pupilmark_train.data.image_store import DataSplit, ImageStore, StoredEye
from pupilmark_train.models.eye_network import EyeNetwork
from pupilmark_train.recipe import EyeSpec, load_recipe
from pupilmark_train.tasks.factory import create_task

RECIPE = load_recipe("eye")
GRID = create_pixel_grid(64, 64)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Samples of one close-up: a black pupil, and a white marker above it, on gray."""
    pupil, image = Ellipse.from_axes(100 + 100j, 36, 24, 0.5), np.full((200, 200), 128, np.uint8)
    image[np.abs(pupil.to_unit_circle(create_pixel_grid(200, 200))) < 1] = 0
    cv2.circle(image, (100, 70), 6, (255,), -1)
    directory = tmp_path_factory.mktemp("store")
    store = ImageStore(directory)
    label = EyeAnnotation(image=directory, person="a", pupil=pupil, iris=Ellipse(pupil.center, 90))
    split = DataSplit(store, [], [], eyes=[StoredEye(store.add(image), label)])
    sampler, rng = eye.EyeSampler(split, 64, EyeSpec(rendered=0, edits=0)), np.random.default_rng(0)
    sampler.prepare_samples()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eye, "apply_camera_effects", lambda pixels, *_, **__: pixels)
        return [sampler.sample(rng) for _ in range(400)]


def decode_pupil(sample):
    x, y, log_major, *flattening = sample["ellipses"][0].tolist()
    return Ellipse(complex(x, y), np.exp(log_major), complex(*flattening))


def test_pupil_label_follows_rotation_and_mirroring(samples):
    overlaps = []
    for sample in (sample for sample in samples if sample["flags"][1]):
        labeled, actual = np.abs(decode_pupil(sample).to_unit_circle(GRID)) < 1, sample["pixels"][0] < 64
        overlaps.append((labeled & actual).sum() / (labeled | actual).sum())
    assert np.percentile(overlaps, 15) > 0.85  # rims and padding are black too


def test_roll_label_points_along_the_eye(samples):
    errors = []
    for sample in (sample for sample in samples if sample["flags"][1]):
        if (is_marker := sample["pixels"][0] == 255).any():
            upward = GRID[is_marker].mean() - decode_pupil(sample).center
            errors.append(abs(np.angle(1j * upward / complex(*sample["roll"]))))
    assert len(errors) > 200
    assert np.percentile(errors, 90) < 0.1


def test_pupil_cut_by_the_frame_is_occluded(samples):
    black_fractions = {False: [], True: []}
    for sample in (sample for sample in samples if sample["flags"][2]):
        radius = np.abs(decode_pupil(sample).to_unit_circle(GRID))
        black_fractions[bool(sample["flags"][1])].append(
            (sample["pixels"][0][(radius > 1.2) & (radius < 1.5)] < 64).mean()
        )
    assert min(black_fractions[False]) > 0.03  # the border replicates the pupil, or is black
    assert np.median(black_fractions[True]) == 0


def test_sample_without_an_eye_is_neither_open_nor_sized(samples):
    negatives = [sample for sample in samples if not sample["flags"][2]]
    assert len(negatives) > 10
    assert not any(sample["flags"].any() or sample["known"][:3].any() for sample in negatives)


@pytest.mark.parametrize("extended_outputs", [False, True])
def test_loss_trains_every_output(samples, extended_outputs):
    task = create_task(replace(RECIPE, eye=replace(RECIPE.eye, extended_outputs=extended_outputs)))
    task.compute_loss(collate_samples(samples[:4], torch.device("cpu"))).backward()
    assert task.network.detector.head.weight.grad.flatten(1).any(dim=1).all()


@pytest.mark.parametrize("source_is_extended", [False, True])
def test_initial_weights_keep_their_outputs_when_extended_outputs_changes(samples, source_is_extended):
    source, target = (EyeNetwork(RECIPE.detector, flag).eval() for flag in (source_is_extended, not source_is_extended))
    target.load_state_dict(source.state_dict())
    pixels = collate_samples(samples[:2], torch.device("cpu"))["pixels"]
    for expected, actual, column_count in zip(source(pixels), target(pixels), (2, 1, 3), strict=True):
        torch.testing.assert_close(actual[:, :column_count], expected[:, :column_count])
