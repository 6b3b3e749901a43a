"""The training loop, its loss masks and its run directory."""

import multiprocessing
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

from pupilmark import Landmarker, PupilmarkError
from pupilmark.geometry.schema import PUPIL_INDICES
from pupilmark.imaging.image_io import write_image
from pupilmark_train.data.generators.base import collate_samples
from pupilmark_train.data.image_store import ImageCacheSpec
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.trainer import Trainer
from pupilmark_train.recipe import load_recipe
from pupilmark_train.recipe_selection import select_recipe
from pupilmark_train.tasks.factory import create_task
from pupilmark_train.weights import (
    SHIPPED_LANDMARK_WEIGHTS,
    SHIPPED_SEARCH_WEIGHTS,
    load_tensors,
    load_weights,
    save_tensors,
)
from support.cli import COMMAND, get_error_line, invoke_pupilmark
from support.recipes import TINY_RECIPE


@pytest.fixture(scope="module")
def recipe_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="module")
def tiny_recipe(recipe_path):
    return load_recipe(str(recipe_path))


@pytest.fixture(scope="module")
def training_data(labeled_directory):
    return TrainingData.read([labeled_directory], [])


@pytest.fixture(scope="module")
def data_without_pupils(labeled_directory):
    return TrainingData.read([labeled_directory / "pts"], [])


@pytest.fixture(scope="module")
def run_directory(tiny_recipe, training_data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained")
    Trainer(tiny_recipe, training_data, output_directory).run()
    return output_directory


def test_training_reduces_the_validation_error(run_directory):
    # An untrained network predicts the crop's center for every point, which gives about 65.
    assert load_weights(run_directory).header.progress.validation_error < 15


def test_weights_store_their_format_version_and_recipe(run_directory, tiny_recipe):
    header = load_weights(run_directory, "landmarks").header
    assert header.format_version == 1
    assert header.recipe == tiny_recipe


def test_last_weights_are_from_the_final_step(run_directory, tiny_recipe):
    assert load_weights(run_directory / "last.safetensors").header.progress.step == tiny_recipe.training.steps


def test_best_weights_validate_no_worse_than_the_last(run_directory):
    best, last = (load_weights(path).header.progress for path in (run_directory, run_directory / "last.safetensors"))
    assert best.validation_error <= last.validation_error


@pytest.mark.slow
def test_killed_run_resumes_to_the_same_weights(run_directory, recipe_path, labeled_directory, tmp_path):
    data_options = ["--data", labeled_directory / "london", "--data", labeled_directory / "pts"]
    arguments = ["train", recipe_path, *data_options, "--out", tmp_path]
    with subprocess.Popen([COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 40 of 160,"))
        process.kill()
    assert "resuming from step 40" in invoke_pupilmark(*arguments).stderr
    resumed, uninterrupted = (
        load_tensors(directory / "checkpoint.safetensors")[0] for directory in (tmp_path, run_directory)
    )
    torch.testing.assert_close(resumed, uninterrupted)


def test_data_loader_workers_do_not_change_the_weights(run_directory, tiny_recipe, training_data, tmp_path):
    trainer = Trainer(tiny_recipe, training_data, tmp_path)
    trainer.worker_count = 2
    trainer.run()
    torch.testing.assert_close(
        *(load_tensors(directory / "last.safetensors")[0] for directory in (tmp_path, run_directory))
    )
    assert not multiprocessing.active_children()


def test_export_of_new_weights_without_calibration_data_is_an_error(run_directory, tmp_path):
    result = invoke_pupilmark("export", run_directory / "weights.safetensors", "--out", tmp_path / "model", status=1)
    assert "pass --calib" in get_error_line(result)
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_new_weights_export_to_a_working_model(run_directory, labeled_directory, portrait, tmp_path):
    output_directory, weights = tmp_path / "model", run_directory / "weights.safetensors"
    stdout = invoke_pupilmark(
        "export", weights, "--out", output_directory, "--calib", labeled_directory, "--max-drift", 3
    ).stdout
    assert "on 16 frames" in stdout
    assert "4 frames held out of --calib" in stdout
    (face,) = Landmarker(output_directory, min_score=0).detect(portrait)
    assert np.abs(face.points - Landmarker().detect(portrait)[0].points).mean() < 20


def test_training_from_scratch_names_the_unlabeled_landmarks(tiny_recipe, data_without_pupils, tmp_path):
    with pytest.raises(PupilmarkError, match="no training face labels right_pupil, left_pupil"):
        Trainer(tiny_recipe, data_without_pupils, tmp_path / "new").run()
    assert not (tmp_path / "new").exists()


def test_training_from_initial_weights_accepts_unlabeled_landmarks(data_without_pupils, tmp_path):
    trainer = Trainer(load_recipe("edge").with_training(batch_size=4), data_without_pupils, tmp_path, max_minutes=0.005)
    progress = trainer.run(init=SHIPPED_LANDMARK_WEIGHTS)
    assert progress.validation_error < 10
    assert progress.step < 100


@pytest.fixture(scope="module")
def batch_without_pupils(tiny_recipe, data_without_pupils, tmp_path_factory):
    split, _ = data_without_pupils.split(0.1, tmp_path_factory.mktemp("store"), ImageCacheSpec())
    sampler, rng = create_task(tiny_recipe).create_sampler(split), np.random.default_rng(0)
    return collate_samples([sampler.sample(rng) for _ in range(200)], torch.device("cpu"))


def test_samples_do_not_supervise_unlabeled_pupils(batch_without_pupils):
    assert not batch_without_pupils["supervised_mask"][:, PUPIL_INDICES].any()


def test_samples_do_not_supervise_points_outside_the_crop(batch_without_pupils):
    points = batch_without_pupils["points"]
    is_inside = ((points >= -0.5) & (points <= 63.5)).all(dim=2)
    assert not is_inside.all()
    assert is_inside[batch_without_pupils["supervised_mask"]].all()


def test_loss_depends_only_on_supervised_points(tiny_recipe, batch_without_pupils):
    task, batch = create_task(tiny_recipe), batch_without_pupils

    def compute_loss(shifted_mask):
        torch.manual_seed(0)
        return task.compute_loss(batch | {"points": batch["points"] + 9 * shifted_mask[..., None]})

    supervised = batch["supervised_mask"]
    assert compute_loss(~supervised) == compute_loss(torch.zeros_like(supervised)) != compute_loss(supervised)


def test_spatial_model_receives_a_gradient(tiny_recipe, batch_without_pupils):
    task = create_task(tiny_recipe)
    task.compute_loss(batch_without_pupils).backward()
    assert task.network.spatial.raw_priors.grad.abs().sum() > 0


def test_search_recipe_trains_with_backgrounds(labeled_directory, portrait, tmp_path):
    write_image(tmp_path / "scenes/uniform.png", portrait[330:])
    data = TrainingData.read([labeled_directory], [tmp_path / "scenes"])
    search_recipe = load_recipe("search").with_training(steps=2, batch_size=4)
    Trainer(search_recipe, data, tmp_path).run(init=SHIPPED_SEARCH_WEIGHTS)
    tuned, shipped = (
        load_weights(path, "search").network.detector.head.weight
        for path in (tmp_path / "last.safetensors", SHIPPED_SEARCH_WEIGHTS)
    )
    assert 0 < (tuned - shipped).abs().max() < 0.1


def test_run_on_other_data_does_not_replace_the_weights(run_directory, tiny_recipe, data_without_pupils):
    before = (run_directory / "weights.safetensors").read_bytes()
    with pytest.raises(PupilmarkError, match="another recipe or other data"):
        Trainer(tiny_recipe, data_without_pupils, run_directory).run()
    assert (run_directory / "weights.safetensors").read_bytes() == before


def test_no_person_is_in_both_splits(labeled_directory, tmp_path):
    data = TrainingData.read([labeled_directory, labeled_directory], [])
    training, validation = (
        {face.label.person for face in split.faces} for split in data.split(0.3, tmp_path, ImageCacheSpec())
    )
    assert training
    assert validation
    assert not training & validation


def test_run_with_another_recipe_requires_overwrite(run_directory, recipe_path, labeled_directory):
    result = invoke_pupilmark(
        "train", recipe_path, "--data", labeled_directory, "--out", run_directory, "--seed", 1, status=1
    )
    assert "--overwrite" in get_error_line(result)


def test_overwrite_replaces_another_run(run_directory, recipe_path, labeled_directory, tmp_path):
    shutil.copytree(run_directory, output_directory := tmp_path / "run")
    options = ["--out", output_directory, "--seed", 1, "--max-minutes", 0.005, "--overwrite"]
    invoke_pupilmark("train", recipe_path, "--data", labeled_directory, *options)
    assert load_weights(output_directory).header.recipe.training.seed == 1


def test_overwrite_never_replaces_the_initial_weights(run_directory, recipe_path, labeled_directory):
    result = invoke_pupilmark(
        "train",
        recipe_path,
        "--data",
        labeled_directory,
        "--out",
        run_directory,
        "--init",
        run_directory,
        "--overwrite",
        status=1,
    )
    assert "is an input" in get_error_line(result)


def test_initial_weights_are_kept_if_validation_error_rises(run_directory, tiny_recipe, training_data, tmp_path):
    Trainer(tiny_recipe.with_training(steps=4, learning_rate=3.0), training_data, tmp_path).run(init=run_directory)
    assert load_weights(tmp_path).header.progress.step == 0


def test_run_does_not_resume_after_person_ids_change(run_directory, tiny_recipe, training_data):
    faces = [replace(face, person=f"x{face.person}") for face in training_data.faces]
    with pytest.raises(PupilmarkError, match="other data"):
        Trainer(tiny_recipe, TrainingData(faces, []), run_directory).run()


def test_max_minutes_counts_the_time_before_the_first_step(tiny_recipe, training_data, tmp_path):
    trainer = Trainer(tiny_recipe, training_data, tmp_path, max_minutes=1)
    assert trainer.run(elapsed_seconds=60).step == 1


def test_time_limit_reports_the_steps_that_it_cut(tiny_recipe, training_data, tmp_path, caplog):
    Trainer(tiny_recipe, training_data, tmp_path, max_minutes=1).run(elapsed_seconds=60)
    assert "--max-minutes 1 cut the schedule at step 1 of 160" in caplog.text


def test_init_of_another_architecture_names_the_differences(tiny_recipe, training_data, tmp_path):
    with pytest.raises(
        PupilmarkError, match=r"differs from that of recipe tiny in detector\.levels, detector\.shared_blocks;"
    ):
        Trainer(tiny_recipe, training_data, tmp_path).run(init=SHIPPED_LANDMARK_WEIGHTS)


def test_fine_tune_takes_the_architecture_of_init(run_directory, tiny_recipe):
    assert select_recipe("fine-tune", run_directory, None).detector == tiny_recipe.detector


def test_built_in_name_resumes_the_recipe_that_the_checkpoint_stores(run_directory, tmp_path):
    tensors, header = load_tensors(run_directory / "checkpoint.safetensors")
    header.recipe = structs.replace(header.recipe, name="edge")
    save_tensors(path := tmp_path / "checkpoint.safetensors", tensors, header)
    assert select_recipe("edge", None, path) == header.recipe
