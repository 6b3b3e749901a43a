"""The interfaces that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.input_spec import stack_batch, to_channels_first
from pupilmark.model import Graph, GraphVariant

MAX_GPU_BATCH_SIZE = 64
"""The row limit of one launch. Each TensorRT execution context reserves memory for this many rows."""


def get_batch_profile(graph: Graph) -> list[tuple[int, ...]]:
    """Return the minimum, optimal and maximum input shapes of a GPU graph with a dynamic batch."""
    batch_size, *row_shape = graph.input_shape
    return [(row_count, *row_shape) for row_count in (1, batch_size, max(batch_size, MAX_GPU_BATCH_SIZE))]


def create_padded_batches(network_inputs: Iterable[Pixels], batch_size: int) -> Iterator[tuple[Array, int]]:
    """Yield (batch, row_count): graph inputs of `batch_size` rows, and the number of rows that are not padding."""
    network_inputs = iter(network_inputs)
    while batch := list(islice(network_inputs, batch_size)):
        yield (
            np.stack([to_channels_first(pixels) for pixels in batch + batch[-1:] * (batch_size - len(batch))]),
            len(batch),
        )


class Runner(ABC):
    """A loaded graph, which runs on 1 to `max_batch_size` rows. Not thread-safe."""

    def __init__(self, graph: Graph, is_parallel: bool = False) -> None:
        self.is_parallel = is_parallel
        """Whether it is a GPU runner with a dynamic batch, on which extra rows cost less than another launch."""
        self.role, self.input_shape = graph.role, graph.input_shape
        self.schema = graph.schema
        self.input_spec = graph.input_spec
        self.batch_size = graph.input_shape[0]
        """The row count that the graph was exported for."""
        self.max_batch_size = get_batch_profile(graph)[-1][0] if is_parallel else self.batch_size
        self._input_shapes = {(count, *graph.input_shape[1:]) for count in range(1, self.max_batch_size + 1)}

    def run(self, pixels: Array) -> Sequence[Array]:
        """Return the graph's outputs, in order, with one row for each row of `pixels`.

        `pixels` is uint8, (rows, channels, height, width). Any other shape or dtype raises PupilmarkError.
        The next call overwrites the returned arrays, so copy any that must persist.
        """
        if pixels.shape not in self._input_shapes or pixels.dtype != np.uint8:
            rows = "1" if self.max_batch_size == 1 else f"1 to {self.max_batch_size}"
            expected = ", ".join([rows, *map(str, self.input_shape[1:])])
            raise PupilmarkError(f"pixels: got {pixels.dtype} {pixels.shape}; expected uint8 ({expected})")
        return self._execute(pixels) if len(pixels) == self.batch_size else self._execute_partial_batch(pixels)

    def run_batched(self, network_inputs: Iterable[Pixels], batch_size: int | None = None) -> list[Array]:
        """Run one or more `network_inputs` in batches, and return copies of the outputs, stacked over the inputs.

        `batch_size` defaults to `max_batch_size`.
        """
        remaining, results = iter(network_inputs), []
        while batch := list(islice(remaining, batch_size or self.max_batch_size)):
            results.append([output.copy() for output in self.run(stack_batch(batch))])
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    @abstractmethod
    def _execute(self, pixels: Array) -> Sequence[Array]:
        """Run `pixels`, whose row count is a result of `_get_padded_row_count`."""

    def _execute_partial_batch(self, pixels: Array) -> Sequence[Array]:
        """Run any other row count. Rows are independent, so the padding does not affect the result."""
        padded = np.zeros((self._get_padded_row_count(len(pixels)), *self.input_shape[1:]), np.uint8)
        padded[: len(pixels)] = pixels
        return [output[: len(pixels)] for output in self._execute(padded)]

    def _get_padded_row_count(self, row_count: int) -> int:
        """Return the row count to launch. Each distinct shape holds GPU resources, so it is a power of two."""
        if not self.is_parallel or row_count == self.batch_size:
            return self.batch_size
        return min(1 << (row_count - 1).bit_length(), self.max_batch_size)

    def close(self) -> None:  # noqa: B027 (only GPU runners hold anything that Python does not free)
        """Release device memory."""


class Backend(ABC):
    """A library and device that can run graphs of one `variant`."""

    name: str
    variant: GraphVariant

    @abstractmethod
    def get_unavailable_reason(self) -> str | None:
        """Return why this backend cannot run on this machine, and the fix; None if it can."""

    @abstractmethod
    def get_version_string(self) -> str:
        """Return the library's name and version, and the device. Cache keys include this string."""

    def load(self, graph: Graph, threads: int = 1) -> Runner:
        """Load `graph` to run with `threads` CPU threads. The caller closes the returned runner.

        Raises:
            PupilmarkError: `graph` is of another variant, the backend is unavailable, or loading or validation fails.
        """
        if graph.variant != self.variant:
            raise PupilmarkError(
                f"{graph.path}: a {graph.variant} graph; the {self.name} backend runs only {self.variant} graphs"
            )
        if reason := self.get_unavailable_reason():
            raise PupilmarkError(f"backend {self.name}: {reason}")
        return self._load(graph, threads)

    @abstractmethod
    def _load(self, graph: Graph, threads: int) -> Runner: ...
