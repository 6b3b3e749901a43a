"""The `pupilmark` command. Other stages add subcommands as entry points, imported only when called."""

import logging
import os
import sys
from importlib import import_module
from typing import Any, NamedTuple

import click

from pupilmark.errors import PupilmarkError, format_exception_message
from pupilmark.log import log
from pupilmark.utils.credentials import redact_arguments

# NumPy and OpenCV would each start a pool of BLAS threads that no command uses.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# OpenCV's log would duplicate pupilmark's errors about a camera or a file.
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")


class _CommandInfo(NamedTuple):
    summary: str
    extra: str | None = None


# Listed here so that --help imports no stage, and a missing extra can be named.
_COMMANDS = {
    "demo": _CommandInfo("Compile the shipped weights, run them on a sample image and benchmark them.", "all"),
    "run": _CommandInfo("Detect landmarks in images, videos and cameras."),
    "train": _CommandInfo("Train a model on labeled faces.", "train"),
    "label": _CommandInfo("Model-label images or video, for training."),
    "export": _CommandInfo("Compile weights into a verified model directory.", "export"),
    "calibrate": _CommandInfo("Measure INT8 ranges and save them.", "export"),
    "trace": _CommandInfo("Convert records to pupil traces, blinks, light reflexes and their averages.", "analysis"),
    "data": _CommandInfo("Summarize a labeled directory and draw its labels."),
    "experiment": _CommandInfo("Run a paper's experiments, from training to its tables.", "all"),
    "figures": _CommandInfo("Draw the papers' figures from any weights.", "all"),
    "eval": _CommandInfo("Evaluate a model on a labeled directory."),
    "bench": _CommandInfo("Benchmark the speed and accuracy of every model and backend."),
    "doctor": _CommandInfo("Check this machine and run a self-test."),
}
_BINARY_COMMANDS = ("run", "doctor", "eval", "bench")


def _get_command_entry_points() -> Any:
    from importlib.metadata import entry_points  # lazy: it would add 10% to `run`'s start-up time

    return entry_points(group="pupilmark.commands")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*_COMMANDS, *_get_command_entry_points().names]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        ctx.meta["command"] = cmd_name
        if cmd_name in ("run", "doctor"):
            return getattr(import_module(f"pupilmark.cli.{cmd_name}"), cmd_name)
        return next((entry.load() for entry in _get_command_entry_points() if entry.name == cmd_name), None)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, _COMMANDS.get(name, _CommandInfo("")).summary) for name in self.list_commands(ctx)]
            )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return self._invoke_command(ctx)
        except click.ClickException as error:
            # An error may quote any argument, such as a camera's URL given where a command or a path belongs.
            error.message = redact_arguments(error.message, ctx.meta["arguments"])  # type: ignore[misc]
            raise

    def _invoke_command(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PupilmarkError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            name = ctx.meta["command"]
            if getattr(sys, "frozen", False):
                subject = f"this use of {name} needs {error.name}, which" if name in _BINARY_COMMANDS else name
                raise click.ClickException(f"{subject} is not in the binary; use pupilmark's Python package") from error
            extra = "cpu" if error.name == "onnxruntime" else _COMMANDS.get(name, _CommandInfo("")).extra
            install = f'pip install ".[{extra}]"' if extra else "pip install ."
            raise click.ClickException(
                f"{name} needs {error.name}; in pupilmark's source directory, run: {install}"
            ) from error
        except BrokenPipeError:
            raise  # click exits silently on a broken pipe
        except OSError as error:
            raise click.ClickException(
                f"{error.filename or ctx.meta['command']}: {format_exception_message(error)}"
            ) from error


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # tqdm.write preserves an active progress bar. tqdm is slow to import, so it is used only if already loaded.
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        write(record.getMessage(), file=sys.stderr)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="pupilmark")
def main() -> None:
    """Facial landmarks and pupils in real time, on small devices."""
    log.handlers[:] = [_StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
