"""Writes the results of `pupilmark run` to its outputs, and counts them."""

import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from pupilmark.log import log
from pupilmark.outputs.base import Output
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.sources.base import Source
from pupilmark.streaming import SourceEnd, SourceEvents

_LIVE_SUMMARY_INTERVAL_S = 60


@dataclass
class RunSummary:
    frame_count: int = 0
    face_frame_count: int = 0
    dropped_frame_count: int = 0
    eye_counts: Counter[str] = field(default_factory=Counter)
    """Eyes by pupil status: "measured", or the `reason` of a missing measurement."""
    unscaled_eye_count: int = 0
    """Measured eyes that have no size in millimeters."""
    failed_source_count: int = 0
    start_time: float = field(default_factory=time.perf_counter)

    def add_result(self, result: FrameResult) -> None:
        self.frame_count += 1
        self.face_frame_count += bool(result.faces)
        for eye in result.list_close_up_eyes() or (eye for face in result.faces for eye in face.eyes.values()):
            if "reason" in eye:
                self.eye_counts[eye["reason"] or "measured"] += 1
                self.unscaled_eye_count += eye.get("mm_reason") == "no_iris_edge"

    def add_summary(self, other: "RunSummary") -> None:
        self.frame_count += other.frame_count
        self.face_frame_count += other.face_frame_count
        self.dropped_frame_count += other.dropped_frame_count
        self.eye_counts.update(other.eye_counts)
        self.unscaled_eye_count += other.unscaled_eye_count
        self.failed_source_count += other.failed_source_count

    def __str__(self) -> str:
        elapsed_s = time.perf_counter() - self.start_time
        fps = self.frame_count / elapsed_s
        text = f"{self.frame_count} frame{'s' * (self.frame_count != 1)} in {elapsed_s:.2f} s ({fps:.0f} fps)"
        text += f", {self.face_frame_count} with a face" if self.face_frame_count or not self.eye_counts else ""
        text += f", {self.dropped_frame_count} dropped" if self.dropped_frame_count else ""
        if self.eye_counts:
            text += "; pupils: " + ", ".join(f"{count} {state}" for state, count in self.eye_counts.most_common())
        if self.unscaled_eye_count:
            text += f"; {self.unscaled_eye_count} without millimeters (no iris edge; see --mm-per-pixel)"
        return text + (f"; {self.failed_source_count} of the sources failed" if self.failed_source_count else "")


def write_events(events: SourceEvents, outputs: Sequence[Output], summary: RunSummary) -> None:
    """Write `events` to `outputs`. A source's error is logged and counted; an output's error ends the run."""
    with closing(events):
        for source, event in events:
            if isinstance(event, SourceEnd):
                if event.error:
                    log.error(f"Error: {event.error}")
                    summary.failed_source_count += 1
                summary.dropped_frame_count += source.dropped_frame_count
                for output in outputs:
                    output.end_source(source)
            else:
                for output in outputs:
                    output.write(source, event)
                summary.add_result(event)


class CameraSummaryOutput(Output):
    """Logs each camera's summary periodically, unless a terminal shows progress, and at the end of one of several."""

    def __init__(self, cameras: Sequence[Source]) -> None:
        self._summaries = {camera: RunSummary() for camera in cameras}
        self._has_several_cameras = len(cameras) > 1
        self._next_log_time = time.monotonic() + _LIVE_SUMMARY_INTERVAL_S

    def write(self, source: Source, result: FrameResult) -> None:
        self._summaries[source].add_result(result)
        if time.monotonic() > self._next_log_time:
            self._next_log_time = time.monotonic() + _LIVE_SUMMARY_INTERVAL_S
            for camera in [] if sys.stderr.isatty() else self._summaries:
                self._log_summary(camera)

    def end_source(self, source: Source) -> None:
        if self._has_several_cameras and self._summaries[source].frame_count:
            self._log_summary(source)
        del self._summaries[source]

    def _log_summary(self, camera: Source) -> None:
        self._summaries[camera].dropped_frame_count = camera.dropped_frame_count
        log.info(f"{camera.name}: {self._summaries[camera]}")


@contextmanager
def stop_on_signals(stop_event: threading.Event) -> Iterator[None]:
    """Set `stop_event` on SIGINT or SIGTERM, so that the run ends between frames. A repeated signal kills it."""

    def handle_signal(signal_number: int, frame: object) -> None:
        stop_event.set()
        signal.signal(signal_number, signal.SIG_DFL)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
