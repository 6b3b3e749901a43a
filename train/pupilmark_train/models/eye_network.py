"""The eye network: pupil and iris ellipses, eyelid opening, and the uncertainty of the diameters."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pupilmark_train.models.heatmap_networks import HeatmapNetwork
from pupilmark_train.recipe import DetectorSpec

_DIAMETER_TOLERANCE = 0.1
"""A confidence is the probability that a diameter's relative error is below this."""
_BLACK_LEVEL, _LOG_GAIN = 8.0, 40.0
LOG_SPREAD_RANGE = (-6, 2)
# Each cell predicts scale * output + offset for: two ellipses, the openness, two logits and the pupil's log spread.
_OUTPUT_SCALES = [8, 8, 0.25, 0.1, 0.1] * 2 + [0.3, 1, 1, 0.5]
_OUTPUT_OFFSETS = [0, 0, 2.6, 0, 0, 0, 0, 3.6, 0, 0, 0.7, 1, 1, -2]
# The extended outputs follow: the logit that an eye is visible, the iris's log spread, and the roll's cosine and sine.
_EXTENDED_SCALES, _EXTENDED_OFFSETS = [1, 0.5, 0.5, 0.5], [2, -2.5, 0, 0]


class ExtendedEstimate(NamedTuple):
    visible_logit: Tensor
    """(batch, 1): whether an eye, open or closed, is in the crop."""
    iris_log_spread: Tensor
    """(batch, 1): like `EyeEstimate.log_spread`, for the iris."""
    roll: Tensor
    """(batch, 2): the expected cosine and sine of the eye's roll, from x toward y."""


class EyeEstimate(NamedTuple):
    log_heatmap: Tensor
    ellipses: Tensor
    """(batch, 2, 5), for pupil and iris: x, y and log major axis in input pixels, and the flattening."""
    openness: Tensor
    logits: Tensor
    """(batch, 2): whether the eye is open, and whether the pupil is unoccluded."""
    log_spread: Tensor
    """(batch, 1): the log scale of the Laplace distribution of the pupil's log major axis."""
    extended: ExtendedEstimate | None


class EyeNetwork(HeatmapNetwork):
    """Maps a crop around an iris to ellipses (batch, 2, 5), openness (batch, 1) and probabilities (batch, 3).

    The probabilities are that the eye is open, that the pupil is unoccluded, and that its diameter is within 10%.
    `extended_outputs` appends the roll's cosine and sine to the openness, and two probabilities: that an eye is
    visible, and that the iris diameter is within 10%.
    """

    units: Tensor
    starts: Tensor
    """The output scales and offsets. The names are stored in ONNX graphs."""

    def __init__(self, spec: DetectorSpec, extended_outputs: bool = False) -> None:
        scales = _OUTPUT_SCALES + _EXTENDED_SCALES * extended_outputs
        super().__init__("eye", spec, outputs=1 + len(scales))
        self._extended_sizes = [1, 1, 2] * extended_outputs
        offsets = torch.tensor(_OUTPUT_OFFSETS + _EXTENDED_OFFSETS * extended_outputs)
        offsets = offsets[:, None].repeat(1, self.cell_centers.shape[1])
        offsets[[0, 1, 5, 6]] += self.cell_centers.repeat(2, 1)
        self.register_buffer("units", torch.tensor(scales)[:, None], persistent=False)
        self.register_buffer("starts", offsets, persistent=False)
        self.detector.head.register_load_state_dict_pre_hook(_resize_head_state)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        estimate = self.estimate(pixels)
        openness, probabilities = estimate.openness, [estimate.logits.sigmoid(), _to_confidence(estimate.log_spread)]
        if extended := estimate.extended:
            openness = torch.cat([openness, extended.roll], dim=1)
            probabilities += [extended.visible_logit.sigmoid(), _to_confidence(extended.iris_log_spread)]
        return estimate.ellipses, openness, torch.cat(probabilities, dim=1)

    def estimate(self, pixels: Tensor) -> EyeEstimate:
        # The logarithm allocates more INT8 levels to dark intensities, where the pupil's edge is, and fewer to glints.
        maps = self.detector((pixels.float() + _BLACK_LEVEL).log() * _LOG_GAIN).flatten(2)
        logits, votes = maps.split([1, len(self.units)], dim=1)
        mean = ((votes * self.units + self.starts) * logits.softmax(dim=2)).sum(dim=2)
        ellipses, openness, flag_logits, log_spread, *extended = mean.split([10, 1, 2, 1, *self._extended_sizes], dim=1)
        return EyeEstimate(
            logits.flatten(1).log_softmax(dim=1),
            ellipses.unflatten(1, (2, 5)),
            openness,
            flag_logits,
            log_spread,
            ExtendedEstimate(*extended) if extended else None,
        )


def _to_confidence(log_spread: Tensor) -> Tensor:
    return 1 - torch.exp(torch.exp(log_spread.clamp(*LOG_SPREAD_RANGE) * -1.0) * -_DIAMETER_TOLERANCE)


def _resize_head_state(head: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Zero-pad or truncate the head's rows in `state`, so that `--init` can change `extended_outputs`."""
    for name, parameter in head.named_parameters():
        rows = state[prefix + name][: len(parameter)]
        state[prefix + name] = torch.cat([rows, rows.new_zeros(len(parameter) - len(rows), *rows.shape[1:])])
