"""Fits the head channels of new landmarks on a trained network's frozen features, before fine-tuning.

The head is linear, so this takes seconds, where gradient descent through the whole network would take minutes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pupilmark_train.data.generators.base import Batch
from pupilmark_train.models.heatmap_networks import LandmarkNetwork

_HEATMAP_STEP_COUNT, _HEATMAP_RATE = 160, 0.1
_RIDGE = 1e-3  # relative to the features' variance
_NEWTON_STEP_COUNT, _CONFIDENCE_RIDGE = 6, 10.0


@torch.no_grad()
def fit_head(
    network: LandmarkNetwork,
    batches: Sequence[Batch],
    indices: Sequence[int],
    get_confidence_target: Callable[[Tensor, Batch], Tensor],
) -> None:
    """Fit the heatmaps, offsets and confidences of the landmarks at `indices` to `batches`.

    `get_confidence_target` maps the (batch, points) errors in pixels to the confidences that they should have.
    """
    head, indices = network.eval().detector.head, list(indices)
    assert head.bias is not None
    # (batch, channels + 1, cells): the bias is the weight of a constant feature.
    features = [
        functional.pad(network.detector.compute_features(batch["pixels"]).flatten(2), (0, 0, 0, 1), value=1.0)
        for batch in batches
    ]
    whitening = _compute_whitening(features)
    features = [whitening @ maps for maps in features]
    offsets = [network.compute_offsets(batch["points"][:, indices]) for batch in batches]
    targets = [
        network.create_targets(batch_offsets) * batch["supervised_mask"][:, indices, None]
        for batch_offsets, batch in zip(offsets, batches, strict=True)
    ]

    heatmap_weights = _fit_heatmaps(features, targets)
    heatmaps = [(heatmap_weights @ maps).softmax(dim=2) for maps in features]
    offset_weights = _fit_offsets(features, offsets, targets, heatmaps)

    pooled_features, confidence_targets = [], []
    for maps, batch_offsets, heatmap, batch in zip(features, offsets, heatmaps, batches, strict=True):
        residuals = ((offset_weights @ maps[:, None] - batch_offsets) * heatmap[:, None]).sum(dim=3)
        errors = torch.zeros_like(batch["points"][..., 0])
        errors[:, indices] = residuals.norm(dim=1) * network.spec.stride
        confidence_targets.append(get_confidence_target(errors, batch)[:, indices])
        pooled_features.append(heatmap @ maps.transpose(1, 2) * batch["known"][:, indices, None])
    confidence_weights = _fit_logistic(torch.cat(pooled_features).transpose(0, 1), torch.cat(confidence_targets).T)

    for part, weights in enumerate((heatmap_weights, *offset_weights, confidence_weights)):
        channels, weights = [part * len(network.schema.names) + index for index in indices], weights @ whitening
        head.weight[channels], head.bias[channels] = weights[:, :-1, None, None], weights[:, -1]


def _compute_whitening(features: list[Tensor]) -> Tensor:
    """Return the matrix that gives (batch, channels, cells) `features` an identity second moment."""
    moment = torch.stack([(maps @ maps.transpose(1, 2)).mean(dim=0) / maps.shape[2] for maps in features]).mean(dim=0)
    values, vectors = torch.linalg.eigh(moment)
    return vectors.T * (values + _RIDGE * values.mean()).rsqrt()[:, None]


def _fit_heatmaps(features: list[Tensor], targets: list[Tensor]) -> Tensor:
    """Return the (points, channels) weights whose softmax over the cells has the least cross-entropy with `targets`."""
    weights = features[0].new_zeros(targets[0].shape[1], features[0].shape[1])
    optimizer = torch.optim.Adam([weights], betas=(0.8, 0.95))
    for step in range(_HEATMAP_STEP_COUNT):
        maps, target = features[step % len(features)], targets[step % len(features)]
        residuals = (weights @ maps).softmax(dim=2) * target.sum(dim=2, keepdim=True) - target
        weights.grad = (residuals @ maps.transpose(1, 2)).mean(dim=0)
        optimizer.param_groups[0]["lr"] = _HEATMAP_RATE * (1 - step / _HEATMAP_STEP_COUNT)
        optimizer.step()
    return weights


def _fit_offsets(
    features: list[Tensor], offsets: list[Tensor], targets: list[Tensor], heatmaps: list[Tensor]
) -> Tensor:
    """Return the (2, points, channels) weights of the ridge regression from each cell's features to its `offsets`."""
    point_count, channel_count = targets[0].shape[1], features[0].shape[1]
    moments = features[0].new_zeros(point_count, channel_count, channel_count)
    correlations = features[0].new_zeros(point_count, 2, channel_count)
    for maps, batch_offsets, target, heatmap in zip(features, offsets, targets, heatmaps, strict=True):
        # A cell counts as much as it does in decoding, now and once the heatmap has converged to its target.
        cell_weights = (target + heatmap * target.sum(dim=2, keepdim=True)).transpose(0, 1).flatten(1)
        rows = maps.transpose(0, 1).flatten(1)
        moments += (cell_weights @ (rows[:, None] * rows).flatten(0, 1).T).view_as(moments)
        correlations += (batch_offsets.permute(2, 1, 0, 3).flatten(2) * cell_weights[:, None]) @ rows.T
    diagonals = moments.diagonal(dim1=1, dim2=2)
    diagonals += _RIDGE * (diagonals.mean(dim=1, keepdim=True) + 1)
    return torch.linalg.solve(moments, correlations.transpose(1, 2)).permute(2, 0, 1)


def _fit_logistic(features: Tensor, targets: Tensor) -> Tensor:
    """Return the (points, channels) weights of a logistic regression on (points, samples, channels) `features`.

    A sample whose features are all 0 has no effect.
    """
    weights = features.new_zeros(len(features), features.shape[2], 1)
    ridge = _CONFIDENCE_RIDGE * torch.eye(features.shape[2], device=features.device)
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = (features @ weights).sigmoid()
        gradient = features.transpose(1, 2) @ (probabilities - targets[..., None]) + ridge @ weights
        hessian = features.transpose(1, 2) @ (features * probabilities * (1 - probabilities)) + ridge
        weights -= torch.linalg.solve(hessian, gradient)
    return weights[..., 0]
