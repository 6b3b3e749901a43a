"""Creates the task that trains a recipe's network."""

from pupilmark_train.models.eye_network import EyeNetwork
from pupilmark_train.models.factory import create_network
from pupilmark_train.models.heatmap_networks import FrameNetwork, LandmarkNetwork, SearchNetwork
from pupilmark_train.models.lowres_network import LowresNetwork
from pupilmark_train.recipe import Recipe
from pupilmark_train.tasks.base import Task
from pupilmark_train.tasks.eye import EyeTask
from pupilmark_train.tasks.frame import FrameTask
from pupilmark_train.tasks.landmarks import LandmarkTask
from pupilmark_train.tasks.lowres import LowresTask
from pupilmark_train.tasks.search import SearchTask


def create_task(recipe: Recipe) -> Task:
    """Return the task of `recipe`, around a network with random weights."""
    match network := create_network(recipe):
        case LandmarkNetwork():
            return LandmarkTask(network, recipe.dataset_weights)
        case SearchNetwork():
            return SearchTask(network)
        case LowresNetwork():
            return LowresTask(network)
        case EyeNetwork() if recipe.eye:
            return EyeTask(network, recipe.eye)
        case FrameNetwork() if recipe.frame:
            return FrameTask(network, recipe.frame)
    raise AssertionError(f"no task trains a {type(network).__name__}")
