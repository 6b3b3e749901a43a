"""Creates the network that a recipe describes."""

from pupilmark_train.models.base import Network
from pupilmark_train.models.eye_network import EyeNetwork
from pupilmark_train.models.heatmap_networks import FrameNetwork, LandmarkNetwork, SearchNetwork
from pupilmark_train.models.lowres_network import LowresNetwork
from pupilmark_train.recipe import Recipe


def create_network(recipe: Recipe) -> Network:
    """Return the network of `recipe.task`, with random weights."""
    if recipe.lowres:
        return LowresNetwork(recipe.lowres)
    assert recipe.detector
    if recipe.eye:
        return EyeNetwork(recipe.detector, recipe.eye.extended_outputs)
    if recipe.frame:
        return FrameNetwork(recipe.detector, recipe.spatial, recipe.schema)
    if recipe.task == "search":
        return SearchNetwork(recipe.detector)
    return LandmarkNetwork(recipe.detector, recipe.spatial, recipe.schema)
