"""The layers that `export --keep-float` pins to FP32."""

from collections.abc import Iterable

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark_export.calibration import FloatGraphs
from pupilmark_graph.layers import list_hidden_layers


def resolve_pinned_layers(names: Iterable[str], graphs: FloatGraphs) -> dict[NetworkRole, frozenset[str]]:
    """Return the pinned layers of each network. A name is NETWORK:LAYER, or LAYER for the landmark network.

    Raises:
        PupilmarkError: A name has a network that is not in `graphs`, or a layer whose precision is not selectable.
    """
    pinned_layers: dict[NetworkRole, frozenset[str]] = dict.fromkeys(graphs, frozenset())
    for name in names:
        network_name, _, layer = name.rpartition(":")
        role = next((role for role in graphs if role == (network_name or "landmarks")), None)
        if role is None:
            raise PupilmarkError(
                f"--keep-float {name}: this model has no network {network_name!r}; expected {' or '.join(graphs)}"
            )
        layers = list_hidden_layers(graphs[role].literal_model.graph)
        if layer not in layers:
            raise PupilmarkError(
                f"--keep-float {name}: not a hidden convolution of the {role} network; "
                f"expected one of {', '.join(layers)}"
            )
        pinned_layers[role] |= {layer}
    return pinned_layers
