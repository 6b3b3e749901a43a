"""The blocks of an evaluation's HTML report: tables, cumulative error curves and the faces with the largest errors."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from pupilmark.arrays import Array
from pupilmark_analysis.plotting import create_figure, escape_math_text
from pupilmark_bench.evaluation.accuracy import (
    CURVE_ERRORS,
    PAPER_LANDMARKS,
    FaceMatch,
    LandmarkAccuracy,
    LandmarkScores,
)
from pupilmark_bench.evaluation.model_comparison import ModelComparison
from pupilmark_bench.evaluation.reliability import Reliability
from pupilmark_bench.html_report import EmbeddedImage, Gallery, PageBlock
from pupilmark_dataset.visualization import draw_label

_WORST_FACE_COUNT = 20


def plot_error_curves(scores_by_name: Mapping[str, LandmarkScores]) -> Figure:
    """Plot the paper's figure 6: a panel for the face and each of `PAPER_LANDMARKS`, with a curve for each set."""
    names = [
        name
        for name in ("face", *PAPER_LANDMARKS)
        if any(name in scores.cumulative_percent for scores in scores_by_name.values())
    ]
    figure = create_figure(10, 3.2 * ((len(names) + 2) // 3))
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot((len(names) + 2) // 3, 3, number)
        for index, (label, scores) in enumerate(scores_by_name.items()):
            if name in scores.cumulative_percent:
                axes.plot(
                    CURVE_ERRORS, scores.cumulative_percent[name], color=f"C{index}", label=escape_math_text(label)
                )
        axes.set(
            title=name, xlim=(0, CURVE_ERRORS[-1]), ylim=(0, 101), xlabel="error, % of the interpupillary distance"
        )
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right", fontsize="small")
    figure.supylabel("% within that error", fontsize="medium")
    return figure


def plot_reliability(reliability: Reliability) -> Figure:
    """Plot observed rate against predicted probability, with bin counts. Below the diagonal is overconfident."""
    figure = create_figure(8, 3.8)
    panels = (
        ("point confidence", "rate within 10%", reliability.confidence),
        ("face score", "rate of not failing", reliability.score),
    )
    for axes, (name, rate, curve) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.plot((0, 1), (0, 1), "--", color="gray", linewidth=1)
        axes.plot(
            [curve_bin.stated for curve_bin in curve.bins],
            [curve_bin.observed for curve_bin in curve.bins],
            "o-",
            clip_on=False,
        )
        for curve_bin in curve.bins:
            axes.annotate(
                curve_bin.count, (curve_bin.stated, curve_bin.observed), (4, -10), textcoords="offset points", size=7
            )
        axes.set(title=name, xlabel="stated", ylabel=rate, xlim=(0, 1), ylim=(0, 1))
        axes.grid(alpha=0.3)
    return figure


def build_accuracy_blocks(accuracy: LandmarkAccuracy, matches: Sequence[FaceMatch]) -> Iterator[PageBlock]:
    first, *others = accuracy.build_tables()
    yield first
    yield EmbeddedImage.from_content("Cumulative error", plot_error_curves({"all": accuracy} | accuracy.subsets))
    yield from others
    if accuracy.reliability:
        yield EmbeddedImage.from_content("Reliability", plot_reliability(accuracy.reliability))
    images = []
    for match in sorted(matches, key=lambda match: -np.nanmean(match.errors))[:_WORST_FACE_COUNT]:
        error_text = "missed" if match.points is None else f"{np.nanmean(match.errors):.1f}%"
        images.append(
            EmbeddedImage.from_content(f"{error_text}: {match.label.image.name}", draw_label(match.label, match.points))
        )
    yield Gallery("Largest errors: labels in yellow and green, the model in red", images)


def build_comparison_blocks(comparison: ModelComparison, errors: Array) -> Iterator[PageBlock]:
    """Yield the tables, and a cumulative curve for each column of (labels, models) `errors`."""
    yield from comparison.build_tables()
    figure = create_figure(7, 4)
    axes = figure.subplots()
    names = [comparison.baseline, *(candidate.model for candidate in comparison.candidates)]
    curves = axes.plot(CURVE_ERRORS, 100 * (errors <= CURVE_ERRORS[:, None, None]).mean(axis=1))
    axes.legend(curves, map(escape_math_text, names), loc="lower right", fontsize="small")
    axes.set(xlabel=f"error, % of {comparison.unit}", ylabel="% within that error")
    axes.set(xlim=(0, CURVE_ERRORS[-1]), ylim=(0, 101))
    axes.grid(alpha=0.3)
    yield EmbeddedImage.from_content("Cumulative error", figure)
