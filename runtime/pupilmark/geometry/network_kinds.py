"""The input format and the requirements of each kind of network."""

from dataclasses import dataclass
from typing import Literal

from pupilmark.geometry.schema import DEFAULT_SCHEMA, FIVE_POINT_SCHEMA, LandmarkSchema

NetworkKind = Literal["landmarks", "frame", "lowres", "search", "eye"]
"""The architecture and its input, as a recipe's `task` names it."""
NetworkRole = Literal["landmarks", "search", "eye"]
"""A network's function in a model, which has at most one network per role. It determines the graph's file name."""


@dataclass(frozen=True, slots=True)
class KindTraits:
    role: NetworkRole
    schema: LandmarkSchema = DEFAULT_SCHEMA
    """The landmarks that the network predicts, or that define the crops it takes or proposes."""
    uses_search: bool = False
    """Its input is an aligned face crop, which a search network proposes and its own landmarks then refine."""
    takes_full_image: bool = False
    needs_box: bool = False
    """It cannot detect a face, so its input is the caller's box, or else the whole image."""
    supports_eye_network: bool = False
    channel_count: int = 1
    source_channel: int | None = None
    """The one RGB channel that it takes in place of the luma."""
    blurs_input: bool = False
    """Its input is blurred with a sigma of one input pixel."""


KIND_TRAITS: dict[NetworkKind, KindTraits] = {
    "landmarks": KindTraits("landmarks", uses_search=True, supports_eye_network=True),
    "frame": KindTraits("landmarks", takes_full_image=True, supports_eye_network=True),
    "lowres": KindTraits("landmarks", FIVE_POINT_SCHEMA, needs_box=True, channel_count=3, blurs_input=True),
    "search": KindTraits("search"),
    # Red shows a pupil in a brown iris best, and is the nearest of the three channels to infrared.
    "eye": KindTraits("eye", source_channel=0),
}
