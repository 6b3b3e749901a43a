"""Training of the search network: a heatmap of face centers, with each face's crop regressed around its peak."""

import torch
from torch import Tensor
from torch.nn import functional

from pupilmark_train.data.generators.base import Batch
from pupilmark_train.data.generators.search import SearchSampler
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec
from pupilmark_train.models.heatmap_networks import SEARCH_UNIT_SIDE, SearchNetwork
from pupilmark_train.tasks.base import Task

_MATCH_TOLERANCE_SIDES = 0.2
_MIN_FACE_SCORE = 0.3


class SearchTask(Task):
    metric_description = "% of faces not found"
    network: SearchNetwork
    cache_spec = ImageCacheSpec(scenes=True)
    supports_cuda_graph = True

    def __init__(self, network: SearchNetwork) -> None:
        self.network = network

    def create_sampler(self, split: DataSplit) -> SearchSampler:
        return SearchSampler(split, self.network.spec.input_size, self.network.spec.stride)

    def compute_loss(self, batch: Batch) -> Tensor:
        stride = self.network.spec.stride
        logits, geometry = self.network.detector(batch["pixels"]).flatten(2).split([1, 5], dim=1)
        logits = logits[:, 0]
        present = batch["crops"][..., 0].isfinite()  # (batch, faces)
        center, side = batch["crops"].nan_to_num(1.0).split(2, dim=2)
        size = side.norm(dim=2, keepdim=True)
        offsets = center[..., None] - self.network.cell_centers  # (batch, faces, 2, cells)
        distance = offsets.square().sum(dim=2).sqrt()

        sigma = (size * 0.09).clamp(min=stride * 0.6)
        spread = (distance.square() - distance.amin(dim=2, keepdim=True).square()) / (2 * sigma**2)
        peaks = torch.exp(-spread.clamp(max=30)) * present[..., None]
        target, scores = peaks.amax(dim=1), logits.sigmoid()

        # A photograph labels one face. A detection elsewhere in it is treated as unlabeled, not as background.
        near_label = ((distance < size * 0.6) & present[..., None]).any(dim=1)
        in_photo = batch["from_photo"].flatten(1)
        best_nearby = functional.max_pool2d(scores.detach().unflatten(1, self.network.spec.grid), 3, 1, 1)
        unlabeled = in_photo & ~near_label & (best_nearby.flatten(1) > _MIN_FACE_SCORE)
        is_near_label = ((distance < (size * 0.45).clamp(min=1.5 * stride)) & present[..., None]).any(dim=1)
        unlabeled |= batch["ignored"].flatten(1) & ~is_near_label
        # Quality focal loss: cross-entropy against the soft target, weighted by the squared error.
        focal = functional.binary_cross_entropy_with_logits(logits, target, reduction="none") * (scores - target) ** 2

        shape = torch.cat([(size / SEARCH_UNIT_SIDE).log(), side / size], dim=2)[..., None]
        center_error = (geometry[:, None, :2] * stride - offsets).abs().sum(dim=2) / size
        geometry_error = 2 * center_error + (geometry[:, None, 2:] - shape).abs().sum(dim=2)
        weights = peaks / peaks.sum(dim=2, keepdim=True).clamp(min=1)
        return (2 * (focal * ~unlabeled).sum() + 2 * (geometry_error * weights).sum()) / present.sum().clamp(min=1)

    def compute_validation_errors(self, outputs: tuple[Tensor, ...], batch: Batch) -> Tensor:
        crops, scores = outputs
        target = batch["crops"][:, :, None]  # (batch, faces, 1, 4)
        center_error, side_error = ((crops[:, None] - target).unflatten(3, (2, 2)).norm(dim=4)).unbind(dim=3)
        is_match = center_error + side_error / 2 < _MATCH_TOLERANCE_SIDES * target[..., 2:].norm(dim=3)
        is_detected = (is_match & (scores[:, None] > _MIN_FACE_SCORE)).any(dim=2)
        return 100.0 * ~is_detected[target[:, :, 0, 0].isfinite()]
