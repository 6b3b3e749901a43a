"""The fully convolutional LandmarkDetector of Gdoura et al., J. Imaging 9(5), 104 (section 3.1), sized by a recipe."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pupilmark_train.recipe import DetectorSpec

# In gray levels. Avoids division by zero on a blank frame, and limits the noise gain on a nearly blank one.
_CONTRAST_FLOOR = 2.0


class ConvBlock(nn.Module):
    """Convolution, batch normalization and ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - stride + 1) // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.norm(self.conv(features)), inplace=True)

    def forward_pyramid(self, scales: list[Tensor]) -> list[Tensor]:
        if not self.training or len(scales) == 1:
            return [self(scale) for scale in scales]
        # Inference uses one set of statistics for every scale, so training must normalize the scales together.
        convolved = [self.conv(scale).permute(0, 2, 3, 1) for scale in scales]
        # Each cell is one sample: with the cells on a spatial axis, the backward pass takes a slow path.
        cells = torch.cat([maps.flatten(0, 2) for maps in convolved])[..., None, None]
        cells = functional.relu(self.norm(cells), inplace=True)
        parts = cells.split([maps.shape[:3].numel() for maps in convolved])
        return [part.reshape(maps.shape).permute(0, 3, 1, 2) for part, maps in zip(parts, convolved, strict=True)]


class PyramidStep(nn.Module):
    """Gaussian blur and 2x downsampling as two matrix products, since a one-channel convolution vectorizes poorly."""

    rows: Tensor
    columns: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        for name, size in (("rows", height), ("columns", width)):
            distance = torch.arange(size) - (2 * torch.arange(size // 2)[:, None] + 0.5)
            weights = torch.exp(-0.5 * distance**2) * (distance.abs() < 3)
            self.register_buffer(name, weights / weights.sum(dim=1, keepdim=True), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return self.rows @ (image @ self.columns.T)


class LandmarkDetector(nn.Module):
    """Maps uint8 (batch, 1, height, width) pixels to float32 (batch, outputs, rows, columns) maps."""

    def __init__(self, spec: DetectorSpec, outputs: int) -> None:
        super().__init__()
        rows, columns = spec.shape
        self.pyramid = nn.ModuleList(
            PyramidStep(rows >> scale_index, columns >> scale_index) for scale_index in range(spec.pyramid_scales - 1)
        )
        channels = 1
        shared = []
        for block in spec.shared_blocks:
            shared.append(ConvBlock(channels, block.channels, block.stride, kernel=8 if block.stride == 4 else 3))
            channels = block.channels
        self.shared = nn.ModuleList(shared)

        self.down, self.up, self.narrow = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for depth, level in enumerate(spec.levels):
            width = level.channels
            first = ConvBlock(channels, width, stride=2 if depth else 1)
            self.down.append(nn.Sequential(first, *(ConvBlock(width, width) for _ in range(level.down_blocks - 1))))
            self.up.append(nn.Sequential(*(ConvBlock(width, width) for _ in range(level.up_blocks))))
            if depth:
                self.narrow.append(ConvBlock(width, channels, kernel=1))
            channels = width
        self.head = nn.Conv2d(spec.levels[0].channels, outputs, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.compute_features(pixels)
        # Offsets need more than the 8 bits of precision that bfloat16 has.
        with torch.autocast(pixels.device.type, enabled=False):
            return self.head(features.float())

    def compute_features(self, pixels: Tensor) -> Tensor:
        """Return the head's input."""
        with torch.autocast(pixels.device.type, enabled=False):
            scales = [_standardize(pixels)]
            for step in self.pyramid:
                scales.append(step(scales[-1]))
        return self._compute_higher_order_features(self._merge_scales(scales))

    def _merge_scales(self, scales: list[Tensor]) -> Tensor:
        for block in self.shared:
            assert isinstance(block, ConvBlock)
            scales = block.forward_pyramid(scales)
        total = scales.pop()
        while scales:
            total = _upsample_and_add(scales.pop(), total)
        # The average's 1/3 is left to the batch normalization that follows, which undoes any constant factor.
        return total

    def _compute_higher_order_features(self, features: Tensor) -> Tensor:
        skips = []
        for blocks in self.down:
            features = blocks(features)
            skips.append(features)
        features = self.up[-1](skips.pop())
        for depth in reversed(range(len(skips))):
            features = self.up[depth](_upsample_and_add(skips[depth], self.narrow[depth](features)))
        return features


def _standardize(pixels: Tensor) -> Tensor:
    image = pixels.float()
    centered = image - image.mean(dim=(2, 3), keepdim=True)
    # The mean absolute deviation cannot overflow in FP16, as a variance can.
    return centered * (centered.abs().mean(dim=(2, 3), keepdim=True) + _CONTRAST_FLOOR).reciprocal()


def _upsample_and_add(fine: Tensor, coarse: Tensor) -> Tensor:
    upsampled = functional.interpolate(coarse, scale_factor=2.0, mode="nearest")
    # An odd side was rounded up when it was halved.
    return fine + (upsampled if upsampled.shape == fine.shape else upsampled[..., : fine.shape[2], : fine.shape[3]])
