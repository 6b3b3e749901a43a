"""Live sources: each camera's reader thread keeps its newest frame, and reconnects with exponential backoff."""

import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.sources.base import Frame, Source
from pupilmark.utils.credentials import redact_credentials

_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 0.25, 4.0
_POLL_INTERVAL_S = 0.1
_JOIN_TIMEOUT_S = 1.0

ConnectFunction = Callable[[str], Generator[Frame, None, None]]
"""Opens the camera and yields its frames until the connection is lost. The argument is its name, for the log."""


class AuthenticationError(PupilmarkError):
    """A camera rejected the credentials."""


class LiveSource(Source):
    is_live = True
    connection_error: PupilmarkError | None = None
    """Why the camera has not given its first frame. None until an attempt fails, and after the first frame."""

    def __init__(self, name: str, connect: ConnectFunction, takes_settings: bool = False) -> None:
        super().__init__(redact_credentials(name))
        self.connect = connect
        self.takes_camera_settings = self.takes_fps = takes_settings
        self.camera_index: int | None = None
        """The index among several cameras."""

    @property
    def output_name(self) -> str:
        return "camera" if self.camera_index is None else f"camera{self.camera_index}"

    def read_frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        with closing(CameraGroup([self])) as group:
            while not (stop and stop.is_set()):
                frames, errors = group.poll()
                yield from frames.values()
                if errors:
                    raise errors[self]


class CameraGroup:
    """Reads `cameras` concurrently, so that none waits for another.

    A camera that fails before its first frame is retried while another camera is running or still connecting. When
    none is, its failure is final: the address is probably wrong.
    """

    def __init__(self, cameras: Sequence[LiveSource]) -> None:
        self._changed = threading.Condition()
        self._readers = {camera: _CameraReader(camera, self._changed, len(cameras) > 1) for camera in cameras}
        self._threads = list(self._readers.values())
        for reader in self._threads:
            reader.start()

    @property
    def cameras(self) -> list[LiveSource]:
        """The cameras that have neither failed nor been removed."""
        return list(self._readers)

    def poll(self) -> tuple[dict[LiveSource, Frame], dict[LiveSource, PupilmarkError]]:
        """Return each camera's new frame, and the errors of the cameras that failed, which are removed.

        Waits until any camera has a frame or an error, for at most `_POLL_INTERVAL_S`.
        """
        frames: dict[LiveSource, Frame] = {}
        errors: dict[LiveSource, PupilmarkError] = {}
        with self._changed:
            if not any(reader.newest_frame or reader.fatal_error for reader in self._readers.values()):
                self._changed.wait(_POLL_INTERVAL_S)
            have_all_failed = all(camera.connection_error for camera in self._readers)
            for camera, reader in self._readers.items():
                if reader.newest_frame:
                    frames[camera], reader.newest_frame = reader.newest_frame, None
                elif error := reader.fatal_error or (camera.connection_error if have_all_failed else None):
                    if not isinstance(error, PupilmarkError):
                        raise error
                    errors[camera] = error
        for camera in errors:
            self.remove(camera)
        return frames, errors

    def remove(self, camera: LiveSource) -> None:
        """Disconnect `camera`, without waiting for its reader thread."""
        self._readers.pop(camera).stop_event.set()

    def close(self) -> None:
        for camera in self.cameras:
            self.remove(camera)
        deadline = time.monotonic() + _JOIN_TIMEOUT_S  # a stalled camera's thread blocks until its own timeout
        for reader in self._threads:
            reader.join(max(deadline - time.monotonic(), 0))


class _CameraReader(threading.Thread):
    """`changed` guards `newest_frame`, `fatal_error` and the camera's `connection_error`."""

    def __init__(self, camera: LiveSource, changed: threading.Condition, retries_first_connection: bool) -> None:
        super().__init__(daemon=True)
        self._camera, self._changed, self._retries_first_connection = camera, changed, retries_first_connection
        self.stop_event = threading.Event()
        self.newest_frame: Frame | None = None
        self.fatal_error: Exception | None = None
        self._received_count = 0
        self._last_time_s = self._last_clock_s = -math.inf

    def run(self) -> None:
        try:
            self._read_with_reconnect()
        except Exception as error:
            with self._changed:
                self.fatal_error = error
                self._changed.notify()

    def _read_with_reconnect(self) -> None:
        delay_s = _INITIAL_RETRY_DELAY_S
        while not self.stop_event.is_set():
            previous_count = self._received_count
            # Cameras lock an account after a few failed logins.
            reason, may_retry = "the stream ended", self._retries_first_connection
            try:
                self._read_connection()
            except PupilmarkError as error:
                reason = redact_credentials(str(error))
                may_retry = may_retry and not isinstance(error, AuthenticationError)
            if self.stop_event.is_set():
                return
            message = f"{self._camera.name}: {reason}"
            if self._received_count > previous_count:
                log.warning(f"{message}; reconnecting")
                delay_s = _INITIAL_RETRY_DELAY_S
            elif not self._received_count:
                if not may_retry:
                    raise PupilmarkError(message)
                if not self._camera.connection_error:
                    log.warning(f"{message}; retrying while another camera is running")
                with self._changed:
                    self._camera.connection_error = PupilmarkError(message)
            self.stop_event.wait(delay_s)
            delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    def _read_connection(self) -> None:
        """Publish the frames of one connection."""
        offset_s = None
        with closing(self._camera.connect(self._camera.name)) as frames:
            for frame in frames:
                if self.stop_event.is_set():
                    return
                frame.captured_at, clock_s = time.time(), time.monotonic()
                camera_time_s = clock_s if frame.time_s is None else frame.time_s
                if offset_s is None or camera_time_s + offset_s < self._last_time_s:
                    # The camera's clock restarts on each connection, so the monotonic clock measures the gap.
                    offset_s = (
                        self._last_time_s + clock_s - self._last_clock_s if self._received_count else 0
                    ) - camera_time_s
                frame.index, frame.time_s = self._received_count, camera_time_s + offset_s
                self._last_time_s, self._last_clock_s = frame.time_s, clock_s
                self._received_count += 1
                with self._changed:
                    self._camera.dropped_frame_count += self.newest_frame is not None
                    self.newest_frame, self._camera.connection_error = frame, None
                    self._changed.notify()
