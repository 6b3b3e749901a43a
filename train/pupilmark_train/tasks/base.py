"""The interface between the training loop and a network kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from numpy.random import Generator
from torch import Tensor

from pupilmark_train.data.generators.base import Batch, Sampler
from pupilmark_train.data.image_store import DataSplit, ImageCacheSpec
from pupilmark_train.models.base import Network


class Task(ABC):
    metric_description: str
    """What `validation_error` measures, for the progress line."""
    network: Network
    cache_spec = ImageCacheSpec()
    mixed_precision = True
    supports_cuda_graph = False
    """Whether `compute_loss` has fixed shapes, and makes no transfer between host and device."""

    @abstractmethod
    def create_sampler(self, split: DataSplit) -> Sampler: ...

    def prepare(self, split: DataSplit, rng: Generator) -> None:  # noqa: B027 (optional hook)
        """Initialize a network that is trained from scratch, before its first step."""

    def complete_initial_weights(self, split: DataSplit, new_indices: Sequence[int], rng: Generator) -> None:
        """Initialize what the initial weights did not provide: the priors, and the landmarks at `new_indices`."""
        self.prepare(split, rng)

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def compute_validation_errors(self, outputs: tuple[Tensor, ...], batch: Batch) -> Tensor:
        """Return one error for each label in `batch`, given the network's inference `outputs`."""

    def calibrate_weights(self, outputs: Sequence[tuple[Tensor, ...]], batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Return the state dict to deploy, given the network's `outputs` on the validation `batches`."""
        return self.network.state_dict()
