"""Data-parallel training under `torchrun`. Without `torchrun`, the world size is 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def create_single_process(cls) -> "DistributedContext":
        return cls(torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def is_primary(self) -> bool:
        """Only the primary process accesses the output directory, so the machines need no shared disk."""
        return self.rank == 0

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Wrap `module` so that it starts from the primary's weights and averages its gradients over all processes."""
        return DistributedDataParallel(module) if self.world_size > 1 else module

    def all_reduce_mean(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total)
        return (total / self.world_size).tolist()

    def broadcast_object(self, value: Value) -> Value:
        """Return the primary process's `value` in every process."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    if not distributed.is_torchelastic_launched():
        yield DistributedContext.create_single_process()
        return
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
