"""The exception type for errors that a user can fix, and utilities that create it."""

from collections.abc import Iterator
from contextlib import contextmanager


class PupilmarkError(Exception):
    """An invalid argument, an unreadable file or an unusable backend.

    The message is one line that states the actual value, the expected value and the fix. If a library's exception
    caused it, that exception is `__cause__`.
    """


def format_exception_message(error: BaseException) -> str:
    """Return the message of `error` on one line with no final period, for embedding in another message."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split()).rstrip(".")


@contextmanager
def wrap_errors(subject: object, problem: str, *causes: type[BaseException], advice: str = "") -> Iterator[None]:
    """Reraise OSError and the types in `causes` as PupilmarkError("subject: problem (original message); advice")."""
    exception_types: tuple[type[BaseException], ...] = (OSError, *causes)
    try:
        yield
    except exception_types as error:
        raise PupilmarkError(
            f"{subject}: {problem} ({format_exception_message(error)})" + (f"; {advice}" if advice else "")
        ) from error
