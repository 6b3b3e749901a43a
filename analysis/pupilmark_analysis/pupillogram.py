"""The plot of whole recordings, with one panel per subject."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pupilmark_analysis.curves import create_overviews
from pupilmark_analysis.plotting import create_figure, escape_math_text
from pupilmark_analysis.study import Subject

MAX_PANELS = 12
_MAX_POINTS = 2000


def plot_pupillogram(subjects: Sequence[Subject]) -> Figure:
    """Plot the MAX_PANELS longest of `subjects`."""
    subjects = sorted(subjects, key=lambda subject: -subject.summaries[0].frames)[:MAX_PANELS]
    figure = create_figure(11, 0.6 + 3 * len(subjects))
    for axes, subject in zip(figure.subplots(len(subjects), squeeze=False)[:, 0], subjects, strict=True):
        _plot_subject(axes, subject)
    return figure


def _plot_subject(axes: Axes, subject: Subject) -> None:
    overviews, summary = create_overviews(subject.series, _MAX_POINTS), subject.summaries[0]
    for index, (series, overview) in enumerate(zip(subject.series, overviews, strict=True)):
        axes.plot(*overview.measured, color=f"C{index}", linewidth=1, label=escape_math_text(series.eye or "no eye"))
        if np.isfinite(overview.filled.values).any():
            axes.plot(*overview.filled, color=f"C{index}", linestyle=":", label="filled gap")
    transform = axes.get_xaxis_transform()
    for label, color, intervals_s in (
        ("blink", "0.85", [interval for eye in subject.summaries for interval in eye.blinks_s]),
        ("long closure", "0.7", [interval for eye in subject.summaries for interval in eye.long_closures_s]),
    ):
        if bars := [(start_s, end_s - start_s) for start_s, end_s in intervals_s]:
            axes.broken_barh(bars, (0, 1), transform=transform, color=color, linewidth=0, label=label, zorder=0)
    if stimuli := subject.durations_by_stimulus_s:
        axes.vlines(list(stimuli), 0, 1, transform=transform, color="goldenrod", label="stimulus", zorder=1)
        axes.broken_barh(list(stimuli.items()), (0, 1), transform=transform, color="gold", alpha=0.2, zorder=0)
    timeline = subject.series[0].timeline
    title = summary.source + ("" if summary.face is None else f", face {summary.face}")
    advice = [line for text in summary.advice[:2] for line in textwrap.wrap(text, 120)]
    axes.set(xlim=(timeline.times[0], timeline.end_times[-1]), ylabel=overviews[0].label, title=escape_math_text(title))
    axes.set_xlabel("\n".join(["time, s", *advice]))
    entries = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(entries.values(), entries.keys(), loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
