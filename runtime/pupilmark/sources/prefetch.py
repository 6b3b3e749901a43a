"""Produce items in a thread while the caller works on earlier ones."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def prefetch_items(items: Iterator[Item], batch_size: int) -> Generator[Item, None, None]:
    """Yield `items`, reading `batch_size` at a time in a worker thread to reduce context switches.

    An exception from `items` is raised after the items that preceded it.
    """

    def read_batch() -> tuple[list[Item], Exception | None]:
        batch: list[Item] = []
        try:
            batch.extend(islice(items, batch_size))
        except Exception as error:
            return batch, error
        return batch, None

    with ThreadPoolExecutor(1) as executor:
        batch, error = read_batch()
        while len(batch) == batch_size:
            next_batch = executor.submit(read_batch)
            yield from batch
            batch, error = next_batch.result()
    yield from batch
    if error:
        raise error
