"""Options of the commands that run a network. They are separate from `options`, which must not import backends."""

from collections.abc import Callable

import click

from pupilmark.backends.selection import BACKENDS
from pupilmark.landmarker import MAX_THREADS


def _parse_single_model(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> str | None:
    """Reject a repeated --model. `bench` accepts several, and click would silently keep only the last."""
    if len(names) > 1:
        raise click.BadParameter(f"given {len(names)} times; expected one model, so run the command once for each")
    return names[0] if names else None


def backend_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --backend and --threads to `command`."""
    threads_option = click.option(
        "--threads", type=click.IntRange(1, MAX_THREADS), default=1, show_default=True, help="Number of CPU threads."
    )
    backend_option = click.option(
        "--backend",
        type=click.Choice(["auto", *BACKENDS], case_sensitive=False),
        default="auto",
        show_default=True,
        help="Inference backend. Only auto falls back to another.",
    )
    return backend_option(threads_option(command))


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --model, --backend and --threads to `command`."""
    model_option = click.option(
        "--model",
        metavar="DIR|NAME",
        multiple=True,
        callback=_parse_single_model,
        help="A model directory, or a shipped model's name.  [default: default]",
    )
    return model_option(backend_options(command))
