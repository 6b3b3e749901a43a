"""Every built-in recipe trains, exports, calibrates and runs, and the papers' recipes match the papers."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from msgspec.structs import replace as replace_fields

from pupilmark import Landmarker, PupilmarkError, read_image
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA, LANDMARK_INDEX, NAMES
from pupilmark_bench.papers.low_resolution import MODELS
from pupilmark_export.lowering.strategies import LowRankLowering
from pupilmark_export.pipeline import ExportOptions, export_model, load_graphs
from pupilmark_train.data.generators.base import collate_samples
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.trainer import Trainer
from pupilmark_train.recipe import list_built_in_recipes, load_recipe
from pupilmark_train.tasks.factory import create_task
from pupilmark_train.tasks.frame import compute_adaptive_wing_loss
from pupilmark_train.weights import load_tensors, load_weights
from support.cli import get_error_line, invoke_pupilmark, run_pupilmark
from support.recipes import TINY_RECIPE, shorten_recipe

# The others start from the shipped weights: after a few steps from scratch they detect nothing to calibrate on.
TRAINED_FROM_SCRATCH = {"paper", "teacher", "lowres", *MODELS}


@pytest.mark.slow
@pytest.mark.parametrize("name", list_built_in_recipes())
def test_recipe_runs_end_to_end(name, labeled_directory, close_up_directory, float_graphs, portrait, tmp_path):
    recipe = shorten_recipe(name)
    init = None if name in TRAINED_FROM_SCRATCH else Path("edge" if name == "fine-tune" else name)
    recipe = recipe.with_training(learning_rate=1e-6) if init else recipe
    data = TrainingData.read([labeled_directory, *([close_up_directory] if recipe.eye else [])], [])
    assert Trainer(recipe, data, tmp_path).run(init).step == 3

    graphs = load_graphs([tmp_path], with_eye=name == "eye")
    graphs = {role: graph if graph.is_user_supplied else float_graphs[role] for role, graph in graphs.items()}
    # After three steps all landmarks are near the center, so drift relative to the pupils' distance is meaningless.
    options = ExportOptions(
        calib=str(close_up_directory if recipe.eye else labeled_directory),
        max_frames=6,
        max_drift=1e3,
        lowerings=(LowRankLowering(2),),
    )
    report = export_model(graphs, tmp_path / "model", options)
    assert all("int8" in variant.precision.values() and variant.drift.mean_px < 3 for variant in report.graphs.values())
    (face,) = Landmarker(tmp_path / "model", min_score=0, pupils=name == "eye").detect(portrait)
    assert face.names == (FIVE_POINT_SCHEMA.names if recipe.lowres else NAMES)
    assert np.isfinite(face.points).all()


@pytest.mark.parametrize(
    ("name", "parameters"),
    # S1 has 19,392. A dense layer of 128 has 73,856 on S1, and 129 for each output after it.
    [("m1", 94_538), ("m2", 111_050), ("m2-prime", 97_236), ("m3", 283_924), ("m4", 239_386), ("m1-distr", 95_828)],
)
def test_parameter_counts_match_table_1(name, parameters):
    network = create_task(load_recipe(name)).network
    assert sum(value.numel() for key, value in network.named_parameters() if not key.startswith("judge")) == parameters


def test_corner_distribution_loss_is_minimal_at_the_label():
    task = create_task(load_recipe("m1-distr"))
    raw, truth = torch.zeros(1, 5, 4, requires_grad=True), torch.rand(1, 5, 2, generator=torch.manual_seed(0)) * 16 + 2
    task.network.compute_raw_outputs = lambda pixels: (raw, torch.zeros(1, 6))
    optimizer = torch.optim.Adam([raw], 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        task.compute_loss({"pixels": None, "points": truth, "supervised_mask": torch.ones(1, 5, dtype=bool)}).backward()
        optimizer.step()
    torch.testing.assert_close(task.network(None)[0], truth, atol=0.01, rtol=0)


def test_adaptive_wing_loss_matches_equation_5():
    rng = np.random.default_rng(0)
    truth, predicted = rng.random((2, 500))
    residual, power = np.abs(truth - predicted), 2.1 - truth
    slope = 14 / (1 + 0.5**power) * power * 0.5 ** (power - 1)
    expected = np.where(
        residual < 0.5, 14 * np.log1p(residual**power), slope * residual - (0.5 * slope - 14 * np.log1p(0.5**power))
    )
    actual = compute_adaptive_wing_loss(
        torch.tensor(predicted), torch.tensor(truth), *load_recipe("paper").frame.adaptive_wing
    )
    assert actual.numpy() == pytest.approx(expected)
    assert (residual > 0.5).any()


@pytest.fixture(scope="module")
def paper_task_and_batch(labeled_directory, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("paper")
    task, rng = create_task(load_recipe("paper")), np.random.default_rng(0)
    sampler = task.create_sampler(
        TrainingData.read([labeled_directory / "pts"], []).split(0.1, tmp_path, task.cache_spec)[0]
    )
    return task, collate_samples([sampler.sample(rng) for _ in range(12)], torch.device("cpu"))


def test_paper_samples_keep_landmark_order_under_a_flip(paper_task_and_batch, landmarker):
    _, batch = paper_task_and_batch
    for pixels, points in zip(batch["pixels"].numpy(), batch["points"].numpy(), strict=True):
        assert np.abs(xy_to_points(landmarker.detect(pixels[0])[0].points - points)).mean() < 2.5


def test_paper_frame_of_a_large_scene_is_cut_around_the_face(labeled_directory, tmp_path):
    data, task = TrainingData.read([labeled_directory / "pts"], []), create_task(load_recipe("paper"))
    for index, face in enumerate(data.faces):
        scene = cv2.copyMakeBorder(read_image(face.image), 0, 2000, 0, 3000, cv2.BORDER_CONSTANT)
        cv2.imwrite(str(path := tmp_path / f"{index}.jpg"), scene)
        data.faces[index] = replace(face, image=path)
    sampler, rng = task.create_sampler(data.split(0.1, tmp_path, task.cache_spec)[0]), np.random.default_rng(0)
    assert min(sampler.sample(rng)["pupil_distance"] for _ in range(20)) > 4 * task.network.spec.stride


def test_paper_network_has_the_papers_heatmap_size(paper_task_and_batch):
    task, _ = paper_task_and_batch
    assert task.network.spec.grid == (60, 90)
    assert task.network.spatial.priors.shape[1:] == (119, 179)


@pytest.mark.parametrize("weight", [0, 0.1])
def test_paper_trains_its_priors_only_with_a_coordinate_weight(paper_task_and_batch, weight):
    recipe, batch = load_recipe("paper"), {name: tensor[:1] for name, tensor in paper_task_and_batch[1].items()}
    task = create_task(replace_fields(recipe, frame=replace_fields(recipe.frame, coordinate_weight=weight)))
    task.compute_loss(batch).backward()
    assert (task.network.spatial.raw_priors.grad is not None) == bool(weight)
    assert all(parameter.grad is not None for parameter in task.network.parameters() if parameter.requires_grad)


def test_paper_decoding_ignores_a_false_peak_and_a_shifted_marginal(paper_task_and_batch):
    task, batch = paper_task_and_batch
    points = batch["points"][:, [LANDMARK_INDEX["nose_tip"]]]
    unary = (task.create_targets(points) + task.create_targets(points + 40)) / 2
    decoded = task.network.decode(unary, task.create_targets(points + 3))
    torch.testing.assert_close(decoded, points, atol=0.6, rtol=0)


def test_paper_targets_are_3x3_around_the_label(paper_task_and_batch):
    task, batch = paper_task_and_batch
    targets = task.create_targets(batch["points"])[:, LANDMARK_INDEX["nose_tip"]]
    assert ((targets > 0).sum(dim=1) == 9).all()
    torch.testing.assert_close(
        targets @ task.network.cell_centers.T, batch["points"][:, LANDMARK_INDEX["nose_tip"]], atol=0.6, rtol=0
    )


@pytest.fixture(scope="module")
def plateaued_run(labeled_directory, tmp_path_factory):
    recipe = load_recipe("m1").with_training(
        optimizer="adam", learning_rate=1e-9, tenth_at_epochs=(2, 3), patience_epochs=4
    )
    trainer = Trainer(recipe, TrainingData.read([labeled_directory], []), tmp_path_factory.mktemp("plateau"))
    return trainer, trainer.run()


def test_plateau_stops_training_early(plateaued_run):
    _, progress = plateaued_run
    assert 8 < progress.step < 100


def test_learning_rate_decays_at_the_listed_epochs(plateaued_run):
    trainer, _ = plateaued_run
    assert trainer.optimizer._optimizers["adam"].param_groups[0]["lr"] == pytest.approx(1e-11, rel=1e-6, abs=0)


@pytest.mark.slow
def test_fine_tuning_learns_a_custom_landmark_definition(labeled_directory, tmp_path):
    """The labels have three points, with the nose tip 10% of the interpupillary distance lower than in 300W."""
    data = TrainingData.read([labeled_directory / "pts"], [])
    rows = ["image,nose_tip_x,nose_tip_y,right_eye_outer_x,right_eye_outer_y,left_eye_outer_x,left_eye_outer_y"]
    (tmp_path / "own").mkdir()
    for face in data.faces:
        (tmp_path / "own" / face.image.name).write_bytes(face.image.read_bytes())
        points = face.points[[14, 4, 10]] + [0.1j * face.pupil_distance, 0, 0]
        rows.append(",".join([face.image.name, *(f"{point.real},{point.imag}" for point in points)]))
    (tmp_path / "own/labels.csv").write_text("\n".join(rows))
    recipe = load_recipe("fine-tune").with_training(steps=60, batch_size=8, learning_rate=1e-3)
    Trainer(recipe, TrainingData.read([tmp_path / "own"], []), tmp_path).run(Path("edge"))
    pixels = torch.from_numpy(data.faces[0].crop.extract(read_image(data.faces[0].image), 96))[None, None]
    before, after = (load_weights(path).network(pixels)[0][0].detach() for path in (Path("edge"), tmp_path))
    assert 2 < (after - before)[14, 1] < 5.5
    assert (after - before)[:14].norm(dim=1).mean() < 1.5


@pytest.mark.slow
def test_distributed_training_resumes_to_completion(labeled_directory, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    arguments = [
        *launch,
        "-m",
        "pupilmark",
        "train",
        tmp_path / "tiny.toml",
        "--data",
        labeled_directory,
        "--out",
        tmp_path / "run",
    ]
    options = {"command": sys.executable, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    first = run_pupilmark(*arguments, "--max-minutes", 0.005, **options)
    assert "in 2 processes" in first.stderr
    assert first.stdout.count("validation") == 1
    assert "resuming from step" in run_pupilmark(*arguments, **options).stderr
    progress = load_tensors(tmp_path / "run/checkpoint.safetensors")[1].progress
    assert progress.step == 160
    assert progress.validation_error < 20


def test_face_recipe_rejects_close_ups(close_up_directory, tmp_path):
    with pytest.raises(PupilmarkError, match="only the eye recipe"):
        Trainer(load_recipe("edge"), TrainingData.read([close_up_directory], []), tmp_path).run()


@pytest.mark.slow
def test_figures_command_plots_the_shipped_weights(labeled_directory, tmp_path):
    invoke_pupilmark("figures", "--out", tmp_path, "--test", labeled_directory / "london")
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("*.png")) == ["2", "3", "5", "6"]


def test_experiment_rejects_overlapping_data_and_test(labeled_directory, tmp_path):
    options = ["--data", labeled_directory, "--test", labeled_directory / "pts", "--out", tmp_path]
    result = invoke_pupilmark("experiment", "lowres", *options, status=1)
    assert "in both --data and --test" in get_error_line(result)
