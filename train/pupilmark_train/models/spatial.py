"""The MRF-like SpatialModel of Gdoura et al., J. Imaging 9(5), 104 (section 3.2)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pupilmark.geometry.schema import DEFAULT_SCHEMA, NAMES, LandmarkSchema
from pupilmark_train.recipe import SpatialSpec

EPSILON = 1e-6
_BIAS_FLOOR = 1e-4
_INITIAL_BIAS = 1e-3
_MAX_CELLS_FOR_DENSE = 256

Edge = tuple[int, int]
"""(target, source): the source landmark sends a message about the target's position."""


def list_neighborhood_edges(spec: SpatialSpec, schema: LandmarkSchema = DEFAULT_SCHEMA) -> list[Edge]:
    """Return the edges of equation 2's neighborhoods and of the global landmarks, ordered by source."""
    distances = np.abs(schema.template[:, None] - schema.template)
    global_indices = [schema.names.index(name) for name in spec.global_landmarks]
    linked = distances <= spec.radius
    linked[global_indices] = True
    np.fill_diagonal(linked, False)
    if spec.max_neighbors:
        # Rounded, so that equal distances sort in the same order on every machine.
        priorities = np.where(linked, distances.round(6), np.inf)
        nearest_globals = np.array(global_indices)[priorities[global_indices].argmin(axis=0)]
        priorities[nearest_globals, np.arange(len(linked))] = -1
        linked &= priorities.argsort(axis=0, kind="stable").argsort(axis=0) < spec.max_neighbors
    return [(int(target), int(source)) for source, target in np.argwhere(linked)]


class SpatialModel(nn.Module):
    """Equation 4 before its exponential: maps (batch, points, height, width) probabilities to log marginals."""

    sources: Tensor
    incidence: Tensor

    def __init__(self, edges: list[Edge], height: int, width: int, point_count: int = len(NAMES)) -> None:
        super().__init__()
        self.edges = edges
        self.use_grouped_convolution = False
        """Pass messages by the paper's grouped convolution. It is the reference, but too slow to train with."""
        targets, sources = torch.tensor(edges).T
        self.register_buffer("sources", sources.clone(), persistent=False)
        self.register_buffer("incidence", functional.one_hot(targets, point_count).T.float(), persistent=False)
        # Odd sizes give the zero offset its own cell; an even size would shift every peak by half a cell.
        self.raw_priors = nn.Parameter(torch.zeros(len(edges), 2 * height - 1, 2 * width - 1))
        self.raw_bias = nn.Parameter(_inverse_softplus(torch.full((len(edges), 1, 1), _INITIAL_BIAS)))

    @property
    def priors(self) -> Tensor:
        """(edges, 2 * height - 1, 2 * width - 1): the distribution of each target when its source is at the center."""
        return functional.softplus(self.raw_priors)

    def set_priors(self, priors: Tensor) -> None:
        # Invert the softplus: it is nearly constant around 0, so it would flatten a prior that is stored directly.
        self.raw_priors.data.copy_(_inverse_softplus(priors.clamp(min=1e-9)))

    def forward(self, unary: Tensor) -> Tensor:
        if self.use_grouped_convolution:
            messages = self._convolve_grouped(unary)
        elif unary.shape[2] * unary.shape[3] <= _MAX_CELLS_FOR_DENSE:
            messages = self._convolve_dense(unary)
        else:
            messages = self._convolve_fft(unary)
        energies = torch.log(messages + (functional.softplus(self.raw_bias) + _BIAS_FLOOR))
        return torch.log(unary + EPSILON) + (self.incidence @ energies.flatten(2)).view_as(unary)

    def _convolve_grouped(self, unary: Tensor) -> Tensor:
        kernels = self.priors.flip(1, 2)[:, None]  # conv2d correlates
        padding = (unary.shape[2] - 1, unary.shape[3] - 1)
        return functional.conv2d(unary.index_select(1, self.sources), kernels, padding=padding, groups=len(self.edges))

    def _convolve_dense(self, unary: Tensor) -> Tensor:
        height, width = unary.shape[2:]
        rows, columns = torch.arange(height, device=unary.device), torch.arange(width, device=unary.device)
        cells = (rows[:, None] * (2 * width - 1) + columns).flatten()
        taps = (cells - cells[:, None] + cells[-1]).flatten()  # for each pair of cells, its index in a prior
        toeplitz = self.priors.flatten(1).gather(1, taps.expand(len(self.edges), -1)).unflatten(1, (len(cells), -1))
        messages = unary.flatten(2).transpose(0, 1).index_select(0, self.sources) @ toeplitz
        return messages.transpose(0, 1).unflatten(2, (height, width))

    def _convolve_fft(self, unary: Tensor) -> Tensor:
        height, width = unary.shape[2:]

        def transform(maps: Tensor) -> Tensor:
            return torch.fft.fft(torch.fft.rfft(maps, 2 * width).mT.contiguous(), 2 * height)

        # One edge at a time fits in the CPU's cache. One axis at a time skips the padding and the cropped rows.
        unary_spectra, messages = [transform(maps) for maps in unary.unbind(dim=1)], []
        for (_, source), prior_spectrum in zip(self.edges, transform(self.priors), strict=True):
            rows = torch.fft.ifft(unary_spectra[source] * prior_spectrum)[..., height - 1 : -1].mT
            messages.append(torch.fft.irfft(rows, 2 * width)[..., width - 1 : -1])
        return torch.stack(messages, dim=1)


def _inverse_softplus(values: Tensor) -> Tensor:
    return torch.log(torch.expm1(values))
