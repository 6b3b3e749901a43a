"""Matplotlib figures, created without pyplot and saved atomically."""

from pathlib import Path

from matplotlib.figure import Figure

from pupilmark.utils.atomic_write import atomic_path


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of `width` x `height` inches, with constrained layout."""
    return Figure((width, height), dpi=110, layout="constrained")


def escape_math_text(text: str) -> str:
    """Escape dollar signs, which Matplotlib would parse as mathtext in a user's file name."""
    return text.replace("$", r"\$")


def save_figure(path: Path, figure: Figure) -> None:
    with atomic_path(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())
