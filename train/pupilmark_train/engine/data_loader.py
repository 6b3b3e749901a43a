"""Generates batches that depend only on the step, so neither resuming nor the worker count changes them."""

import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from pupilmark_train.data.generators.base import Batch, Sampler, collate_samples
from pupilmark_train.engine.distributed import DistributedContext
from pupilmark_train.recipe import TrainingSpec

_MAX_WORKERS = 16
_RESERVED_CORE_COUNT = 2
_ECHO_BLOCK_BATCH_COUNT = 16


class _BatchDataset(Dataset):
    def __init__(self, sampler: Sampler, spec: TrainingSpec, distributed_context: DistributedContext) -> None:
        self._sampler, self._spec, self._context = sampler, spec, distributed_context

    def __getitem__(self, step: int) -> tuple[int, Batch]:
        """Return a seed for the step's random operations, and its batch."""
        rng = np.random.default_rng([self._spec.seed, step, self._context.rank])
        seed, sample_count = int(rng.integers(2**31)), self._spec.batch_size // self._context.world_size
        return seed, collate_samples((self._sampler.sample(rng) for _ in range(sample_count)), torch.device("cpu"))


def get_default_worker_count(device: torch.device) -> int:
    """Return 0 for a CPU, whose cores the network needs. A GPU trains faster than one core can augment."""
    if device.type != "cuda":
        return 0
    core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count - _RESERVED_CORE_COUNT, 0), _MAX_WORKERS)


def generate_batches(
    step: int, sampler: Sampler, spec: TrainingSpec, distributed_context: DistributedContext, worker_count: int
) -> Generator[Batch, None, None]:
    """Yield batches indefinitely from `step` on, on the context's device. Seeds torch's generators for each."""
    block_size = _ECHO_BLOCK_BATCH_COUNT if spec.data_echo > 1 else 1
    first_block, skipped_count = divmod(step, block_size * spec.data_echo)
    loader = DataLoader(
        _BatchDataset(sampler, spec, distributed_context),
        batch_size=None,
        sampler=itertools.count(first_block * block_size),
        num_workers=worker_count,
        prefetch_factor=2 + block_size // worker_count if worker_count else None,
        worker_init_fn=lambda _: cv2.setNumThreads(0),
        multiprocessing_context="fork"
        if worker_count
        else None,  # the image store's file is unnamed, so it must be inherited
    )
    batches = (
        (seed, {key: tensor.to(distributed_context.device) for key, tensor in batch.items()}) for seed, batch in loader
    )
    with closing(batches):
        echoed = _echo_batches(batches, block_size, spec.data_echo) if spec.data_echo > 1 else batches
        for seed, batch in itertools.islice(echoed, skipped_count, None):
            # `torch.manual_seed` records a stack trace for each absent device type, which is slow relative to a step.
            torch.default_generator.manual_seed(seed)
            if distributed_context.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield batch


def _echo_batches(batches: Iterator[tuple[int, Batch]], block_size: int, echo: int) -> Iterator[tuple[int, Batch]]:
    """Yield the samples of each `block_size` batches `echo` times, shuffled into different batches each time."""
    while True:
        seeds, block = zip(*itertools.islice(batches, block_size), strict=True)
        samples = {key: torch.cat([batch[key] for batch in block]) for key in block[0]}
        rng, pixels = np.random.default_rng(seeds), samples["pixels"]
        for _ in range(echo):
            for indices in torch.from_numpy(rng.permutation(len(pixels))).to(pixels.device).chunk(block_size):
                yield int(rng.integers(2**31)), {key: tensor[indices] for key, tensor in samples.items()}
