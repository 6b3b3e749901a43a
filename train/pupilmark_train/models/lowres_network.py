"""Table 1 of Wang, Zhang and Zhao, "Low Resolution Facial Landmark Detection with Improved CNN" (2016)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA
from pupilmark_train.models.base import Network
from pupilmark_train.recipe import LowresSpec

LOWRES_INPUT_SIZE = 20
_POINT_COUNT = len(FIVE_POINT_SCHEMA.names)
_FEATURE_COUNT, _HIDDEN_SIZE = 64 * 3 * 3, 128


class LowresFeatures(nn.Module):
    """Block S1 of table 1. Pooling comes before the tanh, which gives the same values for a quarter of the work."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.first, self.second, self.dropout = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 64, 3), nn.Dropout(dropout)

    def forward(self, image: Tensor) -> Tensor:
        for convolution in (self.first, self.second):
            image = functional.max_pool2d(convolution(image), 2).tanh()
        return self.dropout(image.flatten(1))


def _create_hidden_layer(inputs: int, dropout: float) -> list[nn.Module]:
    return [nn.Linear(inputs, _HIDDEN_SIZE), nn.Tanh(), nn.Dropout(dropout)]


def _create_dense_layers(inputs: int, outputs: int, dropout: float) -> list[nn.Module]:
    """Return block S2, S2' or S3 of table 1, depending on `outputs`."""
    return [*_create_hidden_layer(inputs, dropout), nn.Linear(_HIDDEN_SIZE, outputs)]


class LowresBranch(nn.Module):
    """One path from the image to its outputs: masks if there are any, then S1 and the dense layers."""

    def __init__(self, spec: LowresSpec, outputs: int) -> None:
        super().__init__()
        convolution_dropout, dropout = spec.dropout
        self.mask_features = LowresFeatures(convolution_dropout) if spec.masks else None
        self.maskers = nn.ModuleList(
            nn.Sequential(*_create_dense_layers(_FEATURE_COUNT, LOWRES_INPUT_SIZE**2, dropout))
            for _ in range(spec.masks)
        )
        self.features = LowresFeatures(convolution_dropout)
        inputs = self.width = _FEATURE_COUNT * max(spec.masks, 1)
        if spec.head == "extra-layer":
            layers = _create_hidden_layer(inputs, dropout) + _create_dense_layers(_HIDDEN_SIZE, outputs, dropout)
        elif spec.head == "twice":
            layers = _create_dense_layers(inputs, 2 * _POINT_COUNT, dropout) + _create_dense_layers(
                2 * _POINT_COUNT, outputs, dropout
            )
        else:
            layers = _create_dense_layers(inputs, outputs, dropout)
        self.head = nn.Sequential(*layers)

    def compute_masks(self, image: Tensor) -> list[Tensor]:
        """Return (batch, 1, 20, 20) masks with values from 0 to 1."""
        features = self.mask_features(image) if self.mask_features else None
        return [masker(features).sigmoid().view(-1, 1, LOWRES_INPUT_SIZE, LOWRES_INPUT_SIZE) for masker in self.maskers]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = _concatenate(
            [self.features(masked) for masked in [image * mask for mask in self.compute_masks(image)] or [image]]
        )
        return self.head(features), features


class LowresNetwork(Network):
    """Maps uint8 (batch, 3, 20, 20) to points (batch, 5, 2) in pixels, confidence (batch, 5) and score (batch,)."""

    corners: Tensor
    """(4, 2): x and y of the box's corners, in box widths."""

    schema = FIVE_POINT_SCHEMA

    def __init__(self, spec: LowresSpec) -> None:
        super().__init__()
        self.spec, self.input_spec = spec, InputSpec("lowres", LOWRES_INPUT_SIZE, LOWRES_INPUT_SIZE)
        outputs = _POINT_COUNT * (4 if spec.distribution else 2)
        branches = [LowresBranch(spec, outputs) for _ in range(spec.branches)]
        self.branches = nn.ModuleList(branches)
        self.join = nn.Linear(spec.branches * outputs, outputs) if spec.branches > 1 else nn.Identity()
        # Wang et al. have no confidence head. This one reads detached features, so it does not affect their training.
        self.judge = nn.Linear(branches[0].width, _POINT_COUNT + 1)
        self.register_buffer("corners", torch.tensor([[0.0, 0], [1, 0], [0, 1], [1, 1]]), persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        raw, confidence_logits = self.compute_raw_outputs(pixels)
        confidence, score = confidence_logits.sigmoid().split([_POINT_COUNT, 1], dim=1)
        return self.decode(raw) * LOWRES_INPUT_SIZE - 0.5, confidence, score.flatten()

    def compute_raw_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return (batch, 5, 2) coordinates or (batch, 5, 4) corner logits, and (batch, 6) confidence logits."""
        image = pixels.float() * (1 / 255)
        outputs, features = zip(*(branch(image) for branch in self.branches), strict=True)
        return self.join(_concatenate(list(outputs))).unflatten(1, (_POINT_COUNT, -1)), self.judge(features[0].detach())

    def decode(self, raw: Tensor) -> Tensor:
        """Return (batch, 5, 2) points in box widths from the box's top-left corner."""
        return raw.softmax(dim=2) @ self.corners if self.spec.distribution else raw


def _concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
