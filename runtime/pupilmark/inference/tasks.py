"""Inference tasks: generators that suspend at each network run, so that concurrent tasks can share one batch.

A task yields `(runner, network_inputs)` and receives the graph's outputs, with one row for each input. Those arrays are
valid only until the task yields again. A task calls another with `yield from`, and several at once with `gather_tasks`.
"""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.input_spec import stack_batch

if TYPE_CHECKING:
    from pupilmark.backends.base import Runner

_Result = TypeVar("_Result")
Request: TypeAlias = tuple["Runner", Sequence[Pixels]]
"""A runner, and one or more inputs for it."""
Task: TypeAlias = Generator[Request, Sequence[Array], _Result]

# The order in which a frame uses the networks. A request waits for those of earlier stages, whose tasks may join it.
_STAGES = {"search": 0, "landmarks": 1, "eye": 2}


def run_task(task: Task[_Result]) -> _Result:
    """Run `task` to completion and return its result. A request larger than the runner's batch size is split."""
    try:
        runner, network_inputs = next(task)
        while True:
            runner, network_inputs = task.send(
                runner.run(stack_batch(network_inputs))
                if len(network_inputs) <= runner.max_batch_size
                else runner.run_batched(network_inputs)
            )
    except StopIteration as stop:
        return stop.value


def gather_tasks(tasks: Sequence[Task[_Result]]) -> Task[list[_Result]]:
    """Run `tasks` concurrently, merging their requests to the same runner. Return their results in order."""
    if len(tasks) == 1:
        return [(yield from tasks[0])]
    results: list[Any] = [None] * len(tasks)
    pending: dict[int, Request] = {}

    def resume_task(index: int, outputs: Any) -> None:
        try:
            pending[index] = tasks[index].send(outputs)
        except StopIteration as stop:
            results[index] = stop.value

    for index in range(len(tasks)):
        resume_task(index, None)
    while pending:
        runner = min((request[0] for request in pending.values()), key=lambda runner: _STAGES[runner.role])
        batch = {index: pending.pop(index)[1] for index in sorted(pending) if pending[index][0] is runner}
        outputs = yield runner, [pixels for network_inputs in batch.values() for pixels in network_inputs]
        start = 0
        for index, network_inputs in batch.items():
            stop = start + len(network_inputs)
            resume_task(index, [output[start:stop] for output in outputs])
            start = stop
    return results
