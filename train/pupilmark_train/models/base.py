"""The base class of every network."""

from torch import nn

from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema


class Network(nn.Module):
    input_spec: InputSpec
    schema: LandmarkSchema = DEFAULT_SCHEMA
    """The landmarks that the network predicts, or that define the crops it takes or proposes."""
