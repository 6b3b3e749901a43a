"""The scheduling of inference tasks."""

import numpy as np
import pytest

from pupilmark.backends.base import Runner
from pupilmark.inference.tasks import gather_tasks, run_task
from pupilmark.model import Graph


class IncrementRunner(Runner):
    """Adds 1 to each one-pixel input. It reuses its output buffer, as the real runners do."""

    def __init__(self, role, batch_size=64):
        super().__init__(Graph(role, "cpu", "fp32", (batch_size, 1, 1, 1), b""))
        self.row_counts, self._output = [], np.zeros(batch_size, np.uint8)

    def _execute(self, pixels):
        self.row_counts.append(len(pixels))
        self._output[: len(pixels)] = pixels.ravel() + 1
        return [self._output[: len(pixels)]]

    _execute_partial_batch = _execute


def increment_values(values, runners):
    for runner in runners:
        (outputs,) = yield runner, [np.full((1, 1), value, np.uint8) for value in values]
        values = outputs.tolist()
    return values


def test_no_tasks_give_no_results():
    assert run_task(gather_tasks([])) == []


def test_later_stage_waits_for_tasks_in_an_earlier_one():
    search, landmarks = IncrementRunner("search"), IncrementRunner("landmarks")
    run_task(gather_tasks([increment_values([0], [landmarks]), increment_values([0, 0], [search, landmarks])]))
    assert (search.row_counts, landmarks.row_counts) == ([2], [3])


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_nested_tasks_receive_their_own_rows(batch_size):
    rng, runners = np.random.default_rng(0), [IncrementRunner(role, batch_size) for role in ("search", "eye")]

    def create_random_task(depth):
        """Return a task and its expected result."""
        if depth and rng.random() < 0.8:
            children = [create_random_task(depth - 1) for _ in range(rng.integers(4))]
            return gather_tasks([task for task, _ in children]), [expected for _, expected in children]
        values, steps = rng.integers(200, size=rng.integers(1, 5)), rng.integers(2, size=rng.integers(4))
        return increment_values(values.tolist(), [runners[step] for step in steps]), (values + len(steps)).tolist()

    for _ in range(30):
        task, expected = create_random_task(3)
        assert run_task(task) == expected
