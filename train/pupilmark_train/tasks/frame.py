"""Training as in Gdoura et al. (2023): whole frames, and the loss of equation 7."""

import math

import torch
from numpy.random import Generator
from torch import Tensor

from pupilmark_train.data.generators.base import Batch
from pupilmark_train.data.generators.frame import FrameSampler
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec
from pupilmark_train.models.detector import ConvBlock
from pupilmark_train.models.heatmap_networks import FrameNetwork
from pupilmark_train.recipe import FrameSpec
from pupilmark_train.tasks.base import Task
from pupilmark_train.tasks.prior_fitting import prepare_spatial_model

_TARGET_SIGMA_CELLS = 0.7
# The network predicts one face. This half width keeps a portrait whole, and cuts a small face out of a crowd.
_CONTEXT_SIDES = 2.5
# Batch normalization cancels a kernel's scale, so smaller kernels learn faster at the paper's low learning rate.
_INITIAL_KERNEL_SCALE = 0.15
# In percent. Otherwise the few frames in which the network selects another face would select the checkpoint.
_MAX_VALIDATION_ERROR = 20


class FrameTask(Task):
    metric_description = f"mean error, % of the pupil distance, capped at {_MAX_VALIDATION_ERROR}"
    network: FrameNetwork
    supports_cuda_graph = True

    def __init__(self, network: FrameNetwork, spec: FrameSpec) -> None:
        self.network, self.spec = network, spec
        if network.spatial and not spec.coordinate_weight:  # DistributedDataParallel rejects unused parameters
            network.spatial.requires_grad_(False)
        max_side = network.input_spec.size * max(1, *spec.zoom)
        self.cache_spec = ImageCacheSpec(context_sides=_CONTEXT_SIDES, max_face_side=math.inf, max_image_side=max_side)

    def create_sampler(self, split: DataSplit) -> FrameSampler:
        return FrameSampler(split, self.network.input_spec, self.spec)

    def prepare(self, split: DataSplit, rng: Generator) -> None:
        for block in self.network.modules():
            if isinstance(block, ConvBlock):
                block.conv.weight.data *= _INITIAL_KERNEL_SCALE
        sampler = self.create_sampler(split)
        prepare_spatial_model(self.network, split.faces, lambda face: sampler.sample_augmented_crop(face, rng), rng)

    def compute_loss(self, batch: Batch) -> Tensor:
        network, weight = self.network, self.spec.coordinate_weight
        logits = network.detector(batch["pixels"]).flatten(2)
        with torch.autocast(logits.device.type, enabled=False):
            # The clamp keeps denormal numbers, which are slow, out of the heatmaps.
            unary = logits.log_softmax(dim=2).clamp(min=-25).exp()
            losses = (1 - weight) * compute_adaptive_wing_loss(
                unary, self.create_targets(batch["points"]), *self.spec.adaptive_wing
            ).mean(2)
            if network.spatial and weight:
                # In frame widths: the paper gives no unit, and in pixels this term would dominate the heatmap term.
                error = (
                    network.compute_marginals(unary) @ network.cell_centers.T - batch["points"]
                ) / network.input_spec.size
                losses = losses + weight * error.square().sum(dim=2)
            # Adam is invariant to a constant factor, but unscaled gradients would be small relative to its epsilon.
            return (losses * batch["supervised_mask"]).sum() * (logits.shape[2] / (len(logits) * logits.shape[1]))

    def create_targets(self, points: Tensor) -> Tensor:
        """Return (batch, points, cells) targets: a Gaussian on the 3x3 cells nearest to each point, summing to 1."""
        spec, profiles = self.network.spec, []
        for axis, cells in zip((1, 0), spec.grid, strict=True):
            offsets = torch.arange(cells, device=points.device) - ((points[..., axis, None] + 0.5) / spec.stride - 0.5)
            profile = torch.exp(offsets.clamp(-2, 2) ** 2 / (-2 * _TARGET_SIGMA_CELLS**2)) * (
                (offsets > -1.5) & (offsets <= 1.5)
            )
            profiles.append(profile / profile.sum(dim=2, keepdim=True).clamp(min=1e-6))
        return (profiles[0][..., None] * profiles[1][..., None, :]).flatten(2)

    def compute_validation_errors(self, outputs: tuple[Tensor, ...], batch: Batch) -> Tensor:
        errors = 100 * (outputs[0] - batch["points"]).norm(dim=2) / batch["pupil_distance"][:, None]
        return errors[batch["supervised_mask"]].clamp(max=_MAX_VALIDATION_ERROR)


def compute_adaptive_wing_loss(
    heatmap: Tensor, target: Tensor, alpha: float, omega: float, epsilon: float, theta: float
) -> Tensor:
    """Return equation 5 for each cell: logarithmic up to an error of `theta`, and linear above it."""
    error, power, knee = (target - heatmap).abs(), alpha - target, theta / epsilon
    curve = torch.log1p(torch.exp(power * (error.clamp(1e-12, theta) / epsilon).log()))
    at_knee = torch.exp(power * math.log(knee))
    slope = power * at_knee / (theta * (1 + at_knee))
    return omega * (curve + slope * (error - theta).relu())
