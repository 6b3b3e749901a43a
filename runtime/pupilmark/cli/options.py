"""Parameter types and options that several commands share."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import click

from pupilmark.utils.atomic_write import write_atomically
from pupilmark.utils.versioned_json import encode_indented_json

PATH_TYPE = click.Path(path_type=Path, readable=False)


class _FiniteFloatRange(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):  # NaN passes every comparison with a limit
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


POSITIVE_FLOAT = _FiniteFloatRange(0, min_open=True)


def require_suffix(*suffixes: str) -> Callable[[click.Context, click.Parameter, Path | None], Path | None]:
    """Return a click callback that checks a path's suffix, so that a typo cannot overwrite weights or labels."""

    def check_suffix(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
        if path and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"{path} does not end in {' or '.join(suffixes)}")
        return path

    return check_suffix


json_option = click.option(
    "--json",
    "json_path",
    type=PATH_TYPE,
    callback=require_suffix(".json"),
    help="Also write the report to this JSON file.",
)
html_option = click.option(
    "--html",
    "html_path",
    type=PATH_TYPE,
    callback=require_suffix(".html"),
    help="Also write the report to this self-contained HTML file.",
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace existing outputs. An input is never replaced."
)


class Report(Protocol):
    def format_lines(self) -> Iterator[str]: ...


def print_report(report: Report, json_path: Path | None = None) -> None:
    """Print `report` to standard output, and write it to `json_path` if given."""
    click.echo("\n".join(report.format_lines()))
    if json_path:
        write_atomically(json_path, encode_indented_json(report))
