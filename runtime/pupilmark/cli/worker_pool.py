"""`pupilmark run --jobs`: spreads files over worker processes, and writes their records in the order of the files.

`concurrent.futures` returns a task's result only as a whole, which for a long video is late and unbounded.
"""

import multiprocessing
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from pupilmark.cli.run_loop import RunSummary
from pupilmark.cli.worker import LogLine, Report, RunPlan, Task, run_worker
from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.log import log
from pupilmark.sources.base import Source

_MAX_IMAGES_PER_TASK = 16
_MAX_PENDING_TASKS = 512
"""Limits the buffers' memory and file descriptors while a long video delays the records of later files."""
_MAX_BUFFER_MEMORY_BYTES = 64 * 1024
_POLL_INTERVAL_S = 0.1
_EXIT_TIMEOUT_S = 10.0


def split_sources(sources: Sequence[Source], job_count: int) -> Iterator[slice]:
    """Yield the tasks' ranges: one video, or consecutive images. They shrink, so that the workers end together."""
    start = 0
    while start < len(sources):
        stop = start + 1
        limit = start + min((len(sources) - start) // (2 * job_count), _MAX_IMAGES_PER_TASK)
        while stop < limit and sources[start].is_still and sources[stop].is_still:
            stop += 1
        yield slice(start, stop)
        start = stop


class _PendingTask:
    """A task that has started, and buffers its reports until every earlier task's are written."""

    def __init__(self, source_range: slice) -> None:
        self.source_range = source_range
        self._buffer = tempfile.SpooledTemporaryFile(_MAX_BUFFER_MEMORY_BYTES)  # noqa: SIM115
        self._report_count = 0

    def buffer_report(self, report: Report) -> None:
        with wrap_errors("the temporary directory", "cannot buffer records", advice="set TMPDIR, or omit --jobs"):
            pickle.dump(report, self._buffer)
            self._buffer.flush()
        self._report_count += 1

    def read_reports(self) -> Iterator[Report]:
        self._buffer.seek(0)
        for _ in range(self._report_count):
            yield pickle.load(self._buffer)

    def close(self) -> None:
        with suppress(OSError):  # `buffer_report` has reported a full disk
            self._buffer.close()


class WorkerPool:
    """Forks `job_count` workers. The calling process must not have loaded a backend: CUDA does not survive a fork."""

    def __init__(self, plan: RunPlan, job_count: int, write_lines: Callable[[bytes], None], summary: RunSummary):
        self._plan, self._write_lines, self._summary = plan, write_lines, summary
        self._source_ranges = deque(split_sources(plan.sources, job_count))
        self._pending_tasks: deque[_PendingTask] = deque()
        self._running_tasks: dict[Connection, _PendingTask] = {}
        self._processes: dict[Connection, BaseProcess] = {}
        self._backend: str | None = None
        self._is_output_complete = False
        self._finished_source_count = self._received_frame_count = 0
        context = multiprocessing.get_context("fork")  # no second start-up, and no entry point for the binary
        for _ in range(job_count):
            connection, worker_connection = context.Pipe()
            process = context.Process(
                target=run_worker, args=(plan, worker_connection, [*self._processes, connection]), daemon=True
            )
            process.start()
            worker_connection.close()
            self._processes[connection] = process

    def run(self, show_totals: Callable[[int, int], None] | None = None) -> None:
        """Process the sources until the plan's `stop_event` is set. The records are always a prefix of a full run's.

        `show_totals` receives the number of finished sources and frames.
        """
        has_interrupted_workers = False
        self._start_tasks()
        while self._running_tasks and not self._is_output_complete:
            if self._plan.stop_event.is_set() and not has_interrupted_workers:
                has_interrupted_workers = True
                for connection in self._running_tasks:
                    _send_task(connection, None)
            for ready_connection in wait(self._running_tasks, _POLL_INTERVAL_S):
                self._receive_report(cast(Connection, ready_connection))
            if show_totals:
                show_totals(self._finished_source_count, self._received_frame_count)

    def close(self) -> None:
        """End the workers, each of which closes its outputs at its next report."""
        for connection in self._processes:
            connection.close()
        for task in self._pending_tasks:
            task.close()
        for process in self._processes.values():
            process.join(_EXIT_TIMEOUT_S)
            process.kill()

    def _start_tasks(self) -> None:
        for connection in self._processes:
            # The first task runs alone until it has loaded the model, so that one process selects the backend and
            # builds its engines.
            max_task_count = _MAX_PENDING_TASKS if self._backend else 1
            if not self._source_ranges or len(self._pending_tasks) >= max_task_count or self._plan.stop_event.is_set():
                return
            if connection not in self._running_tasks:
                task = self._running_tasks[connection] = _PendingTask(self._source_ranges.popleft())
                self._pending_tasks.append(task)
                _send_task(connection, Task(task.source_range, self._backend))

    def _receive_report(self, connection: Connection) -> None:
        task = self._running_tasks[connection]
        try:
            report: Report = connection.recv()
        except (EOFError, OSError):
            report = Report(summary=RunSummary(), error=self._create_exit_error(connection))
        self._backend = self._backend or report.backend
        self._received_frame_count += sum(isinstance(item, bytes) for item in report.items)
        if report.error or report.was_interrupted:
            self._source_ranges.clear()
        if report.summary:
            del self._running_tasks[connection]
            self._finished_source_count += task.source_range.stop - task.source_range.start
        self._start_tasks()  # before writing, which may block
        if task is self._pending_tasks[0]:
            self._write_report(report)
            if report.summary:
                self._write_buffered_reports()
                self._start_tasks()
        else:
            task.buffer_report(report)

    def _write_buffered_reports(self) -> None:
        """Remove the first pending task, which has ended, and write what the tasks after it have buffered."""
        has_ended = True
        while has_ended:
            self._pending_tasks.popleft().close()
            has_ended = False
            for report in self._pending_tasks[0].read_reports() if self._pending_tasks else ():
                self._write_report(report)
                has_ended = report.summary is not None

    def _write_report(self, report: Report) -> None:
        if self._is_output_complete:
            return
        for item in report.items:
            if isinstance(item, LogLine):
                log.log(*item)
            else:
                self._write_lines(item)
        if report.error:
            raise report.error
        if report.summary:
            self._summary.add_summary(report.summary)
        if report.was_interrupted:
            self._is_output_complete = True
            self._plan.stop_event.set()

    def _create_exit_error(self, connection: Connection) -> PupilmarkError:
        process, sources = self._processes[connection], self._plan.sources[self._running_tasks[connection].source_range]
        process.join()
        status = process.exitcode or 0
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        subject = sources[0].name + (f" to {sources[-1].name}" if len(sources) > 1 else "")
        return PupilmarkError(
            f"{subject}: the worker process {cause}; the earlier files' records are complete; "
            "if memory ran out, lower --jobs"
        )


def _send_task(connection: Connection, task: Task | None) -> None:
    with suppress(ConnectionError):  # the next `recv` reports that the worker has exited
        connection.send(task)
