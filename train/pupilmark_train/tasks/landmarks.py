"""Joint training of the LandmarkDetector and the SpatialModel."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from pupilmark.geometry.schema import SIDES, LandmarkSchema
from pupilmark_dataset.five_points import to_five_points
from pupilmark_dataset.schema_conversion import get_role_matrix
from pupilmark_train.data.generators.base import Batch, collate_samples
from pupilmark_train.data.generators.landmarks import LandmarkSampler
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec
from pupilmark_train.models.heatmap_networks import LandmarkNetwork
from pupilmark_train.tasks.base import Task
from pupilmark_train.tasks.head_fitting import fit_head
from pupilmark_train.tasks.prior_fitting import check_landmarks_are_labeled, prepare_spatial_model, refit_priors

_HEAD_FIT_BATCH_COUNT, _HEAD_FIT_BATCH_SIZE = 32, 32
_CONFIDENCE_TOLERANCE = 0.1
"""Confidence is the probability that a landmark is visible and within this fraction of the pupil distance."""
_FALSE_PEAK_FRACTION = 0.04
# The rest of the face does not predict the pupils and the upper eyelids, which give the gaze and the blinks.
_GAZE_AND_BLINK_ROLES = [f"{side}_{part}" for side in SIDES for part in ("pupil", "eye_upper")]
_GAZE_AND_BLINK_WEIGHT = 2.5
_EYE_CENTER_WEIGHT = 0.3
_MIN_CALIBRATION_OUTCOMES = 200
"""Confidence is calibrated only if validation has this many correct points, and as many wrong ones."""


class LandmarkTask(Task):
    metric_description = "mean error, % of the pupil distance"
    network: LandmarkNetwork
    cache_spec = ImageCacheSpec(context_sides=1.7, scenes=True)
    supports_cuda_graph = True

    def __init__(self, network: LandmarkNetwork, dataset_weights: Mapping[str, float]) -> None:
        self.network, self._dataset_weights = network, dataset_weights
        self.pupil_distance = network.spec.input_size / network.schema.crop_side

    def create_sampler(self, split: DataSplit) -> LandmarkSampler:
        return LandmarkSampler(split, self.network.spec.input_size, self._dataset_weights)

    def prepare(self, split: DataSplit, rng: Generator) -> None:
        prepare_spatial_model(
            self.network, split.faces, lambda face: LandmarkSampler.sample_perturbed_crop(face, rng), rng
        )

    def complete_initial_weights(self, split: DataSplit, new_indices: Sequence[int], rng: Generator) -> None:
        check_landmarks_are_labeled(split.faces, new_indices)
        refit_priors(self.network, split.faces, lambda face: LandmarkSampler.sample_perturbed_crop(face, rng), rng)
        if new_indices:
            sampler, device = self.create_sampler(split), self.network.cell_centers.device
            batches = [
                collate_samples((sampler.sample(rng) for _ in range(_HEAD_FIT_BATCH_SIZE)), device)
                for _ in range(_HEAD_FIT_BATCH_COUNT)
            ]
            fit_head(self.network, batches, new_indices, _get_confidence_target)

    def compute_loss(self, batch: Batch) -> Tensor:
        network, stride = self.network, self.network.spec.stride
        maps = network.compute_maps(batch["pixels"])
        with torch.autocast(maps.logits.device.type, enabled=False):
            offsets = network.compute_offsets(batch["points"])
            target = network.create_targets(offsets)
            log_unary = maps.logits.log_softmax(dim=2)
            heatmap_loss = -(target * log_unary).sum(dim=2)
            vote_loss = (target * (maps.votes[:, :2] - offsets).abs().sum(dim=1)).sum(dim=2)

            unary = log_unary.clamp(min=-30).exp()
            unary = _add_false_peaks(unary, network.spec.grid[0]) if network.spatial else unary
            points, confidence = network.decode(unary, maps.votes)
            error = ((points - batch["points"]).square().sum(dim=2) + 0.01).sqrt()
            landmark_weights, eye_center_matrix = _get_loss_constants(network.schema, error.device)
            location_loss = (0.5 * heatmap_loss + vote_loss + 3 * error / stride) * landmark_weights
            eye_center_error = ((eye_center_matrix @ points - batch["eye_centers"]).square().sum(dim=2) + 0.01).sqrt()

            confidence_loss = functional.binary_cross_entropy_with_logits(
                confidence, _get_confidence_target(error, batch), reduction="none"
            )
            face_loss = functional.binary_cross_entropy_with_logits(maps.face_logit, batch["is_face"])
            return (
                _average_per_landmark(location_loss, batch["supervised_mask"])
                + 0.5 * _average_per_landmark(confidence_loss, batch["known"])
                + _EYE_CENTER_WEIGHT * _average_per_landmark(3 * eye_center_error / stride, batch["has_eye_center"])
                + face_loss
            )

    def compute_validation_errors(self, outputs: tuple[Tensor, ...], batch: Batch) -> Tensor:
        return (outputs[0] - batch["points"]).norm(dim=2)[batch["supervised_mask"]] * (100 / self.pupil_distance)

    def calibrate_weights(self, outputs: Sequence[tuple[Tensor, ...]], batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Fit Platt scaling of the confidence, which training leaves too high, and fold it into the head.

        Each face's `face_weight` is shared among its supervised points. Otherwise easy, densely labeled faces would
        dominate the fit.
        """
        logits, outcomes, point_weights = [], [], []
        for (points, confidence, _), batch in zip(outputs, batches, strict=True):
            is_correct = (points - batch["points"]).norm(dim=2) < _CONFIDENCE_TOLERANCE * batch["pupil_distance"][
                :, None
            ]
            mask = batch["supervised_mask"]
            logits.append(confidence.logit(eps=1e-6)[mask].cpu())
            outcomes.append(is_correct[mask].cpu())
            point_weights.append((batch["face_weight"] / mask.sum(dim=1))[:, None].expand_as(mask)[mask].cpu())
        state, is_correct = self.network.state_dict(), torch.cat(outcomes)
        if min(int(is_correct.sum()), int((~is_correct).sum())) < _MIN_CALIBRATION_OUTCOMES:
            return state
        weights = torch.cat(point_weights).numpy()
        fit = LogisticRegression().fit(
            torch.cat(logits)[:, None].numpy(), is_correct.numpy(), sample_weight=weights / weights.mean()
        )
        return state | self.network.scale_confidence_logits(fit.coef_.item(), fit.intercept_.item())


def _get_confidence_target(error: Tensor, batch: Batch) -> Tensor:
    is_wrong = batch["supervised_mask"] & (error > _CONFIDENCE_TOLERANCE * batch["pupil_distance"][:, None])
    return (batch["visible"] & ~is_wrong).float()


@cache
def _get_loss_constants(schema: LandmarkSchema, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (n,) landmark weights, and the (2, n) matrix from landmarks to the eye outlines' centers."""
    weights = np.ones(len(schema.names), np.float32)
    for role in _GAZE_AND_BLINK_ROLES:
        weights[schema.role_indices.get(role, [])] = _GAZE_AND_BLINK_WEIGHT
    eye_center_matrix = np.array([to_five_points(column)[:2] for column in get_role_matrix(schema).T], np.float32).T
    return torch.tensor(weights, device=device), torch.tensor(eye_center_matrix, device=device)


def _average_per_landmark(losses: Tensor, mask: Tensor) -> Tensor:
    """Average so that each landmark has equal weight, regardless of how many faces in the batch label it."""
    return ((losses * mask).sum(dim=0) / mask.sum(dim=0).clamp(min=4)).mean()


def _add_false_peaks(unary: Tensor, size: int) -> Tensor:
    """Add a second peak, as strong as the true one, to a random fraction of the heatmaps.

    The detector soon produces no false peaks on its training set, which would leave the SpatialModel no gradient.
    """
    low, high = (3, size - 2) if size > 5 else (size // 2, size // 2 + 1)
    shift = torch.randint(low, high, (2, 1), device=unary.device)
    rows, columns = (torch.arange(size, device=unary.device) - shift) % size
    shifted = unary.detach().index_select(2, (rows[:, None] * size + columns).flatten())
    is_selected = torch.rand_like(unary[..., :1]) < _FALSE_PEAK_FRACTION
    return torch.where(is_selected, (unary + shifted) / 2, unary)
