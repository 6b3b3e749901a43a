"""Training of the low-resolution models: the two losses of Wang et al. (2016), section 4.1."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA
from pupilmark_dataset.five_points import get_five_point_labels
from pupilmark_train.data.generators.base import Batch
from pupilmark_train.data.generators.lowres import LowresSampler
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec
from pupilmark_train.models.lowres_network import LOWRES_INPUT_SIZE, LowresNetwork
from pupilmark_train.tasks.base import Task

_FAILURE_THRESHOLD = 0.1
_PUPIL_DISTANCE = 0.35  # of a typical face, in box widths


class LowresTask(Task):
    metric_description = "mean error, % of the box width"
    network: LowresNetwork
    cache_spec = ImageCacheSpec(color=True, context_sides=1.1, max_face_side=100)
    mixed_precision = False  # coordinates come straight from a dense layer, and need more than 8 bits

    def __init__(self, network: LowresNetwork) -> None:
        self.network = network

    def create_sampler(self, split: DataSplit) -> LowresSampler:
        return LowresSampler(split, self.network)

    def prepare(self, split: DataSplit, rng: Generator) -> None:
        labeled = np.any([get_five_point_labels(face.label)[1] for face in split.faces], axis=0)
        for name in np.array(FIVE_POINT_SCHEMA.names)[~labeled]:
            raise PupilmarkError(
                f"no training face labels {name}; add a dataset that does, or start from --init WEIGHTS"
            )

    def compute_loss(self, batch: Batch) -> Tensor:
        raw, confidence_logits = self.network.compute_raw_outputs(batch["pixels"])
        target, supervised = (batch["points"] + 0.5) / LOWRES_INPUT_SIZE, batch["supervised_mask"]
        if self.network.spec.distribution:
            # Bilinear weights are the distribution on the corners whose mean is the point.
            weights = (1 - (target[:, :, None] - self.network.corners).abs()).prod(dim=3)
            losses = -(weights * raw.log_softmax(dim=2)).sum(dim=2)
        else:
            losses = (raw - target).square().mean(dim=2)
        with torch.no_grad():
            errors = (self.network.decode(raw) - target).norm(dim=2) * supervised
            is_correct = torch.cat(
                [errors < 0.1 * _PUPIL_DISTANCE, errors.amax(dim=1, keepdim=True) < 2 * _FAILURE_THRESHOLD], 1
            )
            known = functional.pad(supervised, (0, 1), value=True)
        confidence_loss = functional.binary_cross_entropy_with_logits(
            confidence_logits, is_correct.float(), known.float()
        )
        return (losses * supervised).sum() / supervised.sum().clamp(min=1) + 0.01 * confidence_loss

    def compute_validation_errors(self, outputs: tuple[Tensor, ...], batch: Batch) -> Tensor:
        return (outputs[0] - batch["points"]).norm(dim=2)[batch["supervised_mask"]] * (100 / LOWRES_INPUT_SIZE)
