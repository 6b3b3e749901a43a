"""The eye network's loss, which covers the ellipses, their uncertainty and the eye's state."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pupilmark_train.data.generators.base import Batch
from pupilmark_train.data.generators.eye import EyeSampler
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec
from pupilmark_train.models.eye_network import LOG_SPREAD_RANGE, EyeNetwork
from pupilmark_train.recipe import EyeSpec
from pupilmark_train.tasks.base import Task

# In log diameter. An iris without a label is estimated from the image's or the face's size to within this.
_ESTIMATED_IRIS_TOLERANCE = 0.2
_MAX_LOG_PUPIL_RATIO = math.log(0.7)
# A crop without an eye is rare in a batch, but not in a search.
_NEGATIVE_WEIGHT = 2.0
# Uncapped, the validation error is dominated by guesses at invisible pupils, which the runtime rejects.
_MAX_VALIDATION_ERROR_PERCENT = 20


class EyeTask(Task):
    metric_description = f"mean error of the pupil's diameter, %, each capped at {_MAX_VALIDATION_ERROR_PERCENT}"
    network: EyeNetwork
    cache_spec = ImageCacheSpec(color=True, context_sides=0.7, max_face_side=500, close_ups=True)

    def __init__(self, network: EyeNetwork, spec: EyeSpec) -> None:
        self.network, self.spec = network, spec

    def create_sampler(self, split: DataSplit) -> EyeSampler:
        return EyeSampler(split, self.network.input_spec.size, self.spec)

    def compute_loss(self, batch: Batch) -> Tensor:
        estimate, stride = self.network.estimate(batch["pixels"]), self.network.spec.stride
        with torch.autocast(estimate.ellipses.device.type, enabled=False):
            has_center, has_size, has_iris, has_openness, has_open = batch["known"].unbind(dim=1)
            distance = (batch["ellipses"][:, 0, :2, None] - self.network.cell_centers).square().sum(dim=1)
            target = (distance / (-2 * (0.8 * stride) ** 2)).clamp(min=-40).softmax(dim=1)
            heatmap_loss = -(target * estimate.log_heatmap).sum(dim=1)
            error = (estimate.ellipses - batch["ellipses"]).abs()
            center, size, shape = error[..., :2].sum(dim=2), error[..., 2], error[..., 3:].sum(dim=2)
            pupil_weight, pupil_spread_loss = _compute_spread_terms(size[:, 0], estimate.log_spread)
            flags = batch["flags"]
            flag_loss = functional.binary_cross_entropy_with_logits(estimate.logits, flags[:, :2], reduction="none")
            loss = (
                has_center * (0.3 * heatmap_loss + 0.35 * center[:, 0])
                + has_size * (pupil_weight * (14 * size[:, 0] + 2 * shape[:, 0]) + 0.4 * pupil_spread_loss)
                + has_openness * 1.5 * (estimate.openness[:, 0] - batch["openness"]).abs()
                + has_open * flag_loss[:, 0]
                + flag_loss[:, 1]
            )
            # Without these bounds, a dark iris in a face could be taken for a pupil in an invisible iris at no loss.
            iris_excess = (size[:, 1] - _ESTIMATED_IRIS_TOLERANCE).relu()
            pupil_excess = (estimate.ellipses[:, 0, 2] - batch["ellipses"][:, 1, 2] - _MAX_LOG_PUPIL_RATIO).relu()
            loss += 6 * has_center * ((1 - has_iris) * iris_excess + (1 - has_size) * pupil_excess)
            # The iris of a closed eye only has to keep the next crop near the eye.
            iris_loss = (0.15 + 0.85 * flags[:, 0]) * (0.2 * center[:, 1] + 10 * size[:, 1] + 1.5 * shape[:, 1])
            if extended := estimate.extended:
                iris_weight, iris_spread_loss = _compute_spread_terms(size[:, 1], extended.iris_log_spread)
                iris_loss = iris_weight * iris_loss + 0.4 * iris_spread_loss
                loss += 0.4 * (extended.roll - batch["roll"]).square().sum(dim=1)
                visible_loss = functional.binary_cross_entropy_with_logits(
                    extended.visible_logit[:, 0], flags[:, 2], reduction="none"
                )
                loss += torch.where(flags[:, 2] > 0, 1.5, 1.5 * _NEGATIVE_WEIGHT) * visible_loss
            return (loss + has_iris * iris_loss).mean()

    def compute_validation_errors(self, outputs: tuple[Tensor, ...], batch: Batch) -> Tensor:
        errors = 100 * torch.expm1(outputs[0][:, 0, 2] - batch["ellipses"][:, 0, 2]).abs()
        return errors[batch["known"][:, 1] > 0].clamp(max=_MAX_VALIDATION_ERROR_PERCENT)


def _compute_spread_terms(size_error: Tensor, log_spread: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight of a diameter's loss, and the Laplace loss of its (batch, 1) predicted `log_spread`.

    The weight is low where the predicted uncertainty is high, so that an invisible edge takes no network capacity.
    """
    log_spread = log_spread[:, 0].clamp(*LOG_SPREAD_RANGE)
    weight = (0.04 / log_spread.detach().exp()).sqrt().clamp(0.4, 1.3)
    return weight, size_error.detach() * torch.exp(-log_spread) + log_spread
