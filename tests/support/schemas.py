"""Landmark schemas other than the default, and untrained networks for them."""

import numpy as np
import torch

from pupilmark.geometry.crop import Crop, get_crop_template
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark_dataset.schema_files import load_schema
from pupilmark_train.data.augment import jitter_crop
from pupilmark_train.models.factory import create_network
from pupilmark_train.recipe import load_recipe
from pupilmark_train.tasks.prior_fitting import set_gaussian_priors
from pupilmark_train.weights import FORMAT_VERSION, TrainingProgress, WeightsHeader, load_weights, save_tensors


def select_ibug_points(*names):
    """Return the schema of a subset of ibug68."""
    ibug = load_schema("ibug68")
    return LandmarkSchema.from_template({name: ibug.template[ibug.names.index(name)] for name in names})


def write_untrained_weights(path, schema, recipe_name="edge"):
    """Write a network with random convolutions, and priors fitted to jittered, foreshortened copies of the template."""
    recipe, rng = load_recipe(recipe_name).with_schema(schema), np.random.default_rng(0)
    torch.manual_seed(0)
    network, template = create_network(recipe), get_crop_template(schema)
    shapes = [
        template + rng.normal(0, 0.06) * template.conjugate() + rng.normal(0, 0.01, (len(template), 2)) @ (1, 1j)
        for _ in range(200)
    ]
    pixels = [jitter_crop(Crop(0j, 1), rng, 1.6).from_image(shape, network.input_spec.size) for shape in shapes]
    set_gaussian_priors(network, np.array(pixels))
    save_tensors(path, network.state_dict(), WeightsHeader(FORMAT_VERSION, recipe, TrainingProgress()))
    return load_weights(path)
