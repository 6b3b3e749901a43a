"""Recipes with another landmark schema, and `--init` across schemas and input sizes."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pupilmark import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LANDMARK_INDEX, LandmarkSchema
from pupilmark_dataset.schema_files import load_schema
from pupilmark_train.data.eye_augmentation import EyeAugmentation
from pupilmark_train.engine.initialization import load_initial_weights
from pupilmark_train.models.factory import create_network
from pupilmark_train.recipe import load_recipe
from pupilmark_train.recipe_selection import select_recipe
from pupilmark_train.weights import load_weights
from support.recipes import TINY_RECIPE
from support.schemas import select_ibug_points, write_untrained_weights

JAW_SCHEMA = select_ibug_points("right_jaw_1", "right_jaw_5", "chin", "left_jaw_5", "left_jaw_1")


def initialize_from_edge(recipe):
    network = create_network(recipe).eval()
    return network, load_initial_weights(Path("edge"), recipe, network)


def test_recipe_key_names_a_schema_beside_the_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text("points = ['right_ear', 'left_ear']")
    (tmp_path / "recipe.toml").write_text("landmarks = 'mine.toml'" + TINY_RECIPE)
    assert load_recipe(str(tmp_path / "recipe.toml")).schema.names == ("right_ear", "left_ear")


def test_task_without_a_schema_refuses_landmarks():
    with pytest.raises(PupilmarkError, match="a search recipe takes no landmarks"):
        load_recipe("search", "ibug68")


def test_missing_global_landmarks_become_the_nearest_points():
    spatial = load_recipe("edge").with_schema(JAW_SCHEMA).spatial
    assert {"right_jaw_1", "left_jaw_1"} < set(spatial.global_landmarks) < set(JAW_SCHEMA.names)


@pytest.mark.parametrize(("name", "source_count"), [("ibug68", 3), ("wflw98", 2)])
def test_dense_schema_limits_the_sources_of_each_landmark(name, source_count):
    network = create_network(load_recipe("edge", name))
    assert set(np.bincount([target for target, _ in network.spatial.edges])) == {source_count}


@pytest.mark.parametrize(("landmarks", "expected"), [(None, JAW_SCHEMA), ("default", DEFAULT_SCHEMA)])
def test_schema_of_init_is_the_default_for_landmarks(tmp_path, landmarks, expected):
    weights = write_untrained_weights(tmp_path / "weights.safetensors", JAW_SCHEMA, "fast")
    assert create_network(select_recipe("fine-tune", weights.path, None, landmarks)).schema is expected


def test_init_keeps_the_outputs_of_shared_landmarks_and_lists_the_rest(caplog):
    caplog.set_level(logging.INFO, "pupilmark")
    network, new_indices = initialize_from_edge(load_recipe("edge", "ibug68"))
    pixels = torch.randint(256, (1, 1, 96, 96), dtype=torch.uint8)
    actual, expected = network.compute_maps(pixels), load_weights(Path("edge")).network.compute_maps(pixels)
    torch.testing.assert_close(actual.logits[:, 30], expected.logits[:, LANDMARK_INDEX["nose_tip"]], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        actual.votes[:, :, 30], expected.votes[:, :, LANDMARK_INDEX["nose_tip"]], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(actual.face_logit, expected.face_logit, atol=1e-4, rtol=0)
    assert len(new_indices) == 57
    assert "57 landmarks are new (right_jaw_1, " in caplog.text


def test_init_of_another_input_size_leaves_out_only_the_priors(caplog):
    caplog.set_level(logging.INFO, "pupilmark")
    recipe = load_recipe("edge")
    network, new_indices = initialize_from_edge(replace(recipe, detector=replace(recipe.detector, input_size=112)))
    torch.testing.assert_close(network.detector.state_dict(), load_weights(Path("edge")).network.detector.state_dict())
    assert new_indices == []
    assert "priors, since the input size differs" in caplog.text


def find_augmented_points(schema):
    rng, moved = np.random.default_rng(0), set()
    for _ in range(20):
        points = (original := 36 * schema.template + 48 + 34j).copy()
        EyeAugmentation(schema).apply(np.zeros((96, 96), np.uint8), points, np.ones(len(points), bool), rng)
        moved |= {name for name, shift in zip(schema.names, points - original, strict=True) if shift}
    return moved


@pytest.mark.parametrize("name", ["default", "ibug68", "wflw98"])
def test_eye_warps_move_every_upper_lid_point_and_the_pupils(name):
    schema = load_schema(name)
    assert find_augmented_points(schema) == {name for name in schema.names if "eye_upper" in name or "pupil" in name}


def test_eye_warps_are_skipped_for_a_schema_with_iris_points():
    template = dict(zip(DEFAULT_SCHEMA.names, DEFAULT_SCHEMA.template, strict=True))
    assert not find_augmented_points(LandmarkSchema.from_template(template | {"right_iris": -0.58, "left_iris": 0.58}))
