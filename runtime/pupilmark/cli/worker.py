"""A worker process of `pupilmark run --jobs`, and the messages that it exchanges with its parent."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pupilmark.backends.ort.lazy_import import get_import_failure_reason
from pupilmark.cli.run_loop import RunSummary, write_events
from pupilmark.errors import PupilmarkError
from pupilmark.landmarker import Landmarker
from pupilmark.log import log
from pupilmark.outputs.base import Output
from pupilmark.outputs.record_output import RecordEncoder, RecordOutput
from pupilmark.sources.base import Source
from pupilmark.streaming import process_sources

_REPORT_INTERVAL_S = 0.1


class RunPlan(NamedTuple):
    """The run's state, which workers inherit through `fork`."""

    sources: Sequence[Source]
    landmarker_options: dict[str, Any]
    max_frames: int | None
    encode_record: RecordEncoder
    image_outputs: Sequence[Output]
    stop_event: threading.Event
    """Each process has its own copy, which its inherited signal handlers set."""


class Task(NamedTuple):
    """From the parent. None, in place of a task, interrupts the current one."""

    source_range: slice
    backend: str | None
    """The backend that the first task selected; None for the first task."""


class LogLine(NamedTuple):
    level: int
    message: str


@dataclass
class Report:
    """To the parent: what a task has produced since its previous report."""

    items: list[bytes | LogLine] = field(default_factory=list)
    """Encoded records and log lines, in order."""
    backend: str | None = None
    summary: RunSummary | None = None
    """Set only in a task's last report."""
    was_interrupted: bool = False
    error: Exception | None = None
    """An error that ends the run."""


def run_worker(plan: RunPlan, connection: Connection, inherited_connections: Sequence[Connection]) -> None:
    """Run tasks until the parent closes `connection` or exits."""
    for inherited_connection in inherited_connections:  # an open copy would hide the parent's exit
        inherited_connection.close()
    with suppress(EOFError, ConnectionError), ExitStack() as stack:
        worker = _Worker(plan, connection, stack)
        log.handlers[:] = [worker]
        if plan.landmarker_options["backend"] in ("auto", "cpu"):
            get_import_failure_reason()  # imports ONNX Runtime while the first task loads the model
        while True:
            if task := connection.recv():
                worker.run_task(task)


class _Worker(logging.Handler):
    """It is also the log handler, so that the parent can log in the order of the sources."""

    def __init__(self, plan: RunPlan, connection: Connection, stack: ExitStack) -> None:
        super().__init__()
        self._plan, self._connection, self._stack = plan, connection, stack
        self._outputs = [
            RecordOutput(plan.encode_record, self._add_record),
            *(stack.enter_context(closing(output)) for output in plan.image_outputs),
        ]
        self._landmarker: Landmarker | None = None
        self._items: list[bytes | LogLine] = []
        self._next_report_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._items.append(LogLine(record.levelno, record.getMessage()))

    def run_task(self, task: Task) -> None:
        plan, summary = self._plan, RunSummary()
        try:
            self._landmarker = self._landmarker or self._load_landmarker(task.backend)
            events = process_sources(
                plan.sources[task.source_range], self._landmarker, plan.stop_event, plan.max_frames
            )
            write_events(events, self._outputs, summary)
        except (PupilmarkError, OSError) as error:
            self._send_report(Report(summary=summary, error=error))
        else:
            self._send_report(Report(summary=summary, was_interrupted=plan.stop_event.is_set()))

    def _load_landmarker(self, backend: str | None) -> Landmarker:
        options: dict[str, Any] = self._plan.landmarker_options | ({"backend": backend} if backend else {})
        landmarker = self._stack.enter_context(Landmarker(**options))
        if backend:
            self._items.clear()  # the first task has logged the same lines
        else:
            self._send_report(Report(backend=landmarker.backend))
        return landmarker

    def _add_record(self, lines: bytes) -> None:
        self._items.append(lines)
        if time.monotonic() >= self._next_report_time:
            self._next_report_time = time.monotonic() + _REPORT_INTERVAL_S
            self._send_report(Report())
            if self._connection.poll():
                self._plan.stop_event.set()

    def _send_report(self, report: Report) -> None:
        report.items, self._items = self._items, []
        self._connection.send(report)
