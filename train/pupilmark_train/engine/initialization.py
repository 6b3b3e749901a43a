"""Loads `--init` into a network whose landmark schema, input size or SpatialModel may differ."""

from pathlib import Path

import numpy as np
from torch import Tensor

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark.log import log
from pupilmark_dataset.schema_conversion import get_point_index
from pupilmark_train.models.base import Network
from pupilmark_train.models.heatmap_networks import LandmarkNetwork, MarginalNetwork
from pupilmark_train.recipe import Recipe
from pupilmark_train.weights import load_weights

_MAX_LOGGED_NAMES = 8


def load_initial_weights(path: Path, recipe: Recipe, network: Network) -> list[int] | None:
    """Copy all that fits from the weights at `path` into `network`, and log the rest.

    Returns:
        None if the network is complete. Otherwise its priors need fitting, and so do the landmarks at these indices.

    Raises:
        PupilmarkError: The task or the convolutions of those weights differ from those of `recipe`.
    """
    weights = load_weights(path)
    if differences := weights.header.recipe.list_network_differences(recipe):
        raise PupilmarkError(
            f"{path}: its network differs from that of recipe {recipe.name} in {', '.join(differences)}; "
            "make the recipe match it, or omit --init and train on data that labels every landmark"
        )
    source, state = weights.network, weights.network.state_dict()
    if not (isinstance(source, MarginalNetwork) and isinstance(network, MarginalNetwork)):
        network.load_state_dict(state)
        return None

    differences_by_name = {
        "landmark schema": source.schema is not network.schema,
        "input size": source.spec.shape != network.spec.shape,
        "[spatial] section": (source.spatial and source.spatial.edges) != (network.spatial and network.spatial.edges),
    }
    difference = next((name for name, differs in differences_by_name.items() if differs), None)
    if not difference:
        network.load_state_dict(state)
        return None

    shared_indices = find_source_indices(source.schema, network.schema)
    state = {name: tensor for name, tensor in state.items() if not name.startswith("spatial.")}
    network.load_state_dict(network.state_dict() | state | _select_head_channels(source, network, shared_indices))
    new_indices = [index for index in range(len(network.schema.names)) if index not in shared_indices]
    log.info(f"--init {path}: carried over the convolutions and {len(shared_indices)} landmarks")
    if source.spatial:
        log.info(f"left out its SpatialModel's priors, since the {difference} differs")
    if unused := [name for index, name in enumerate(source.schema.names) if index not in shared_indices.values()]:
        log.info(f"left out {len(unused)} landmarks that {network.schema.name} lacks ({_format_names(unused)})")
    if new_names := [network.schema.names[index] for index in new_indices]:
        log.info(f"{len(new_names)} landmarks are new ({_format_names(new_names)})")
    return new_indices


def find_source_indices(source: LandmarkSchema, schema: LandmarkSchema) -> dict[int, int]:
    """Map the index of each point of `schema` that `source` also has, by name or by role, to its index there."""
    source_index = get_point_index(source)
    return {index: source_index[name] for name, index in get_point_index(schema).items() if name in source_index}


def _select_head_channels(
    source: MarginalNetwork, network: MarginalNetwork, shared_indices: dict[int, int]
) -> dict[str, Tensor]:
    """Give each point the head channels of its source point, or else those of the source's nearest point."""
    indices = np.abs(network.schema.template[:, None] - source.schema.template).argmin(axis=1)
    indices[list(shared_indices)] = list(shared_indices.values())
    if isinstance(network, LandmarkNetwork):
        # The channels are each point's heatmap, x offset, y offset and confidence, and then the face logit.
        source_count = len(source.schema.names)
        indices = np.r_[(np.arange(4)[:, None] * source_count + indices).ravel(), 4 * source_count]
    return {f"detector.head.{name}": tensor[indices] for name, tensor in source.detector.head.state_dict().items()}


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LOGGED_NAMES]) + (", ..." if len(names) > _MAX_LOGGED_NAMES else "")
