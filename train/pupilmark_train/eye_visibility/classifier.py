"""The trainable form of `pupilmark.inference.eye_visibility`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pupilmark.arrays import Array
from pupilmark.inference.eye_visibility import CONVOLUTIONS, MAX_CONFIDENCE, PATCH_SIZE

_BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 128, 6e-3, 0.1


class EyeSamples(NamedTuple):
    patches: Array
    """(samples, 2, PATCH_SIZE, PATCH_SIZE) uint8."""
    confidences: Array
    """(samples, 2, 4) of the eye outline's landmarks."""
    visibility: Array
    """(samples, 2): 1 for a visible eye, 0 for a hidden one, and NaN if that is unknown."""


class VisibilityClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        size, input_count = PATCH_SIZE, 1
        for kernel_size, output_count in CONVOLUTIONS:
            convolution = nn.Conv2d(input_count, output_count, kernel_size, stride=2, bias=False)
            self.blocks.extend([convolution, nn.BatchNorm2d(output_count), nn.ReLU(inplace=True)])
            size, input_count = (size - kernel_size) // 2 + 1, output_count
        self.blocks.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.output = nn.Linear(size * size * input_count + 4, 1)

    def forward(self, patches: Tensor, confidences: Tensor) -> Tensor:
        """Return the (eyes,) logits of (eyes, PATCH_SIZE, PATCH_SIZE) `patches` and (eyes, 4) `confidences`."""
        pixels = patches[:, None].float()
        pixels = pixels - pixels.mean((2, 3), keepdim=True)
        features = self.blocks(pixels / (pixels.square().mean((2, 3), keepdim=True).sqrt() + 1))
        logits = torch.logit(confidences, 1 - MAX_CONFIDENCE)
        return self.output(torch.cat([features.permute(0, 2, 3, 1).flatten(1), logits], dim=1))[:, 0]

    @torch.no_grad()
    def export_weights(self) -> Array:
        """Return the float16 vector that the runtime loads, with the batch normalization folded."""
        self.eval()
        parts = []
        for convolution, normalization in zip(list(self.blocks)[::3], list(self.blocks)[1::3], strict=True):
            assert isinstance(convolution, nn.Conv2d) and isinstance(normalization, nn.BatchNorm2d)
            fused = nn.utils.fuse_conv_bn_eval(convolution, normalization)
            assert fused.bias is not None
            parts += [fused.weight.permute(2, 3, 1, 0).flatten(), fused.bias]
        return torch.cat([*parts, self.output.weight[0], self.output.bias]).half().numpy()


def fit_classifier(classifier: VisibilityClassifier, samples: EyeSamples, epoch_count: int) -> None:
    """Train on the eyes of known visibility."""
    is_known = ~np.isnan(samples.visibility)
    patches, confidences, targets = (torch.from_numpy(array[is_known]) for array in samples)
    batch_count = max(1, len(targets) // _BATCH_SIZE)
    optimizer = torch.optim.AdamW(classifier.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, epoch_count * batch_count, pct_start=0.1)
    classifier.train()
    for _ in range(epoch_count):
        for batch in torch.randperm(len(targets)).tensor_split(batch_count):
            logits = classifier(patches[batch], confidences[batch])
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, targets[batch]).backward()
            optimizer.step()
            schedule.step()
