"""The heatmap networks. Each `forward` is exactly what its ONNX graph computes, decoding included."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.network_kinds import NetworkKind
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark_train.models.base import Network
from pupilmark_train.models.detector import LandmarkDetector
from pupilmark_train.models.spatial import SpatialModel, list_neighborhood_edges
from pupilmark_train.recipe import DetectorSpec, SpatialSpec

SEARCH_CANDIDATES = 16
SEARCH_UNIT_SIDE = 48.0
"""The crop side, in input pixels, for which the search network's log size is 0."""
# The inner product of a heatmap and its marginal that gives a confidence of 1: a third of that of two 3x3 targets.
_FULL_CONFIDENCE_OVERLAP = 0.05
_PEAK_WINDOW_CELLS = 5
_TARGET_SIGMA_CELLS = 0.55


class HeatmapNetwork(Network):
    cell_centers: Tensor
    """(2, cells): x and y in input pixels."""

    def __init__(self, kind: NetworkKind, spec: DetectorSpec, outputs: int) -> None:
        super().__init__()
        self.spec, self.input_spec = spec, InputSpec(kind, *spec.shape)
        self.detector = LandmarkDetector(spec, outputs)
        y, x = (torch.arange(cells) * spec.stride + (spec.stride - 1) / 2 for cells in spec.grid)
        self.register_buffer(
            "cell_centers", torch.stack(torch.meshgrid(x, y, indexing="xy")).flatten(1), persistent=False
        )


class MarginalNetwork(HeatmapNetwork):
    """A detector whose first maps are the heatmaps of `schema`, and the SpatialModel if the recipe has one."""

    def __init__(
        self, kind: NetworkKind, spec: DetectorSpec, outputs: int, spatial: SpatialSpec | None, schema: LandmarkSchema
    ) -> None:
        super().__init__(kind, spec, outputs)
        self.spatial_spec, self.schema = spatial, schema
        self.spatial = (
            SpatialModel(list_neighborhood_edges(spatial, schema), *spec.grid, len(schema.names)) if spatial else None
        )

    def compute_heatmaps(self, pixels: Tensor) -> Tensor:
        """Return (batch, points, cells) heatmaps, each summing to 1."""
        return self.detector(pixels).flatten(2)[:, : len(self.schema.names)].softmax(dim=2)

    def compute_marginals(self, unary: Tensor) -> Tensor:
        if self.spatial is None:
            return unary
        return self.spatial(unary.unflatten(2, self.spec.grid)).flatten(2).softmax(dim=2)


class FrameNetwork(MarginalNetwork):
    """The paper's network, which maps a whole frame to the same outputs as `LandmarkNetwork`.

    Its confidence is not learned: it is the overlap of each heatmap with its marginal.
    """

    def __init__(
        self, spec: DetectorSpec, spatial: SpatialSpec | None, schema: LandmarkSchema = DEFAULT_SCHEMA
    ) -> None:
        super().__init__("frame", spec, len(schema.names), spatial, schema)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        unary = self.compute_heatmaps(pixels)
        marginals = self.compute_marginals(unary)
        confidence = ((unary * marginals).sum(dim=2) * (1 / _FULL_CONFIDENCE_OVERLAP)).clamp(0, 1)
        return self.decode(unary, marginals), confidence, confidence.mean(dim=1)

    def decode(self, unary: Tensor, marginals: Tensor) -> Tensor:
        """Return (batch, points, 2) pixels: each heatmap's centroid near its marginal's peak.

        The marginals' own centroid is biased, since the priors pull it toward a face of average size.
        """
        maps = marginals.unflatten(2, self.spec.grid)
        weights = unary * functional.max_pool2d(maps, _PEAK_WINDOW_CELLS, 1, _PEAK_WINDOW_CELLS // 2).flatten(2)
        return (weights * weights.sum(dim=2, keepdim=True).reciprocal()) @ self.cell_centers.T


class LandmarkMaps(NamedTuple):
    logits: Tensor
    """(batch, points, cells): the heatmaps before their softmax."""
    votes: Tensor
    """(batch, 3, points, cells): each cell's prediction: x and y offsets in cells and a confidence logit."""
    face_logit: Tensor
    """(batch,)"""


class LandmarkNetwork(MarginalNetwork):
    """Maps a face crop to landmarks (batch, points, 2) in crop pixels, their confidences and a face score."""

    def __init__(
        self, spec: DetectorSpec, spatial: SpatialSpec | None, schema: LandmarkSchema = DEFAULT_SCHEMA
    ) -> None:
        super().__init__("landmarks", spec, 4 * len(schema.names) + 1, spatial, schema)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps = self.compute_maps(pixels)
        points, confidence_logits = self.decode(maps.logits.softmax(dim=2), maps.votes)
        return points, confidence_logits.sigmoid(), maps.face_logit.sigmoid()

    def compute_maps(self, pixels: Tensor) -> LandmarkMaps:
        count = len(self.schema.names)
        logits, votes, face = self.detector(pixels).flatten(2).split([count, 3 * count, 1], dim=1)
        return LandmarkMaps(logits, votes.unflatten(1, (3, count)), face.mean(dim=(1, 2)))

    def compute_offsets(self, points: Tensor) -> Tensor:
        """Return the (batch, 2, n, cells) offsets in cells, from each cell to (batch, n, 2) `points` in crop pixels."""
        return (points.transpose(1, 2)[..., None] - self.cell_centers[:, None]) / self.spec.stride

    @staticmethod
    def create_targets(offsets: Tensor) -> Tensor:
        """Return the (batch, n, cells) Gaussian heatmaps, each summing to 1, for the result of `compute_offsets`."""
        return (offsets.square().sum(dim=1) / (-2 * _TARGET_SIGMA_CELLS**2)).clamp(min=-40).softmax(dim=2)

    def scale_confidence_logits(self, slope: float, intercept: float) -> dict[str, Tensor]:
        """Return the head's state-dict entries with which each confidence logit becomes `slope * logit + intercept`."""
        count = len(self.schema.names)
        head, channels = self.detector.head, slice(3 * count, 4 * count)
        assert head.bias is not None
        weight, bias = head.weight.detach().clone(), head.bias.detach().clone()
        weight[channels] *= slope
        bias[channels] = bias[channels] * slope + intercept
        return {"detector.head.weight": weight, "detector.head.bias": bias}

    def decode(self, unary: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
        """Average the cells' votes under the SpatialModel's marginals. Unlike an argmax, this has a gradient."""
        marginals = self.compute_marginals(unary)
        offsets, confidence = (votes * marginals[:, None]).sum(dim=3).split([2, 1], dim=1)
        return marginals @ self.cell_centers.T + offsets.transpose(1, 2) * self.spec.stride, confidence.flatten(1)


class SearchNetwork(HeatmapNetwork):
    """Maps an image tile to crops (batch, 16, 4), as center x, y and side vector x, y, and scores (batch, 16)."""

    def __init__(self, spec: DetectorSpec) -> None:
        # A face logit, the center's offset in cells, the log size, and the roll's cosine and sine.
        super().__init__("search", spec, outputs=6)
        assert self.detector.head.bias is not None
        self.detector.head.bias.data[:] = torch.tensor([-4.0, 0, 0, 0, 1, 0])

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits, geometry = self.detector(pixels).split([1, 5], dim=1)
        scores = logits.sigmoid()
        peaks = scores * (scores >= functional.max_pool2d(scores, 3, stride=1, padding=1))
        best, cells = peaks.flatten(1).topk(SEARCH_CANDIDATES)
        offset, log_size, roll = geometry.flatten(2).split([2, 1, 2], dim=1)
        # The clamp keeps the exponential finite in FP16 on cells that contain no face.
        side = roll * (log_size.clamp(-3, 3).exp() * SEARCH_UNIT_SIDE)
        crops = torch.cat([self.cell_centers + offset * self.spec.stride, side], dim=1)
        return crops.gather(2, cells[:, None].expand(-1, 4, -1)).transpose(1, 2), best
