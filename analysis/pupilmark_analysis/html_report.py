"""The self-contained HTML report of a study. It has no script, and loads nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pupilmark.utils.atomic_write import write_atomically
from pupilmark_analysis.charts import Chart
from pupilmark_analysis.curves import Curve, compute_mean_response, create_overviews, decimate_curve, get_shown_duration
from pupilmark_analysis.reflex import BASELINE_S
from pupilmark_analysis.study import Study, Subject
from pupilmark_analysis.trials import Epoch

_MAX_OVERVIEW_POINTS, _MAX_TRIAL_POINTS = 2000, 100
_COLUMN_HEADINGS = {
    "baseline_mm": "Baseline, mm",
    "latency_s": "Latency, s",
    "minimum_mm": "Minimum, mm",
    "time_to_minimum_s": "Time to minimum, s",
    "amplitude_percent": "Constriction, %",
    "peak_speed_mm_s": "Peak speed, mm/s",
    "mean_speed_mm_s": "Mean speed, mm/s",
    "dilation_speed_mm_s": "Dilation, mm/s",
    "recovery_75_s": "T75, s",
    "pipr_percent": "PIPR at 6 s, %",
    "amplitude_difference_percent": "Constriction, right - left",
}


def write_html_report(path: Path, study: Study) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pupilmark_analysis"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["number"] = _format_number
    page = templates.get_template("report.html").render(
        report=study.report,
        headings=_COLUMN_HEADINGS,
        means=_describe_means(study.epochs),
        subjects=list(map(_describe_subject, study.list_subjects())),
        trial_groups=_describe_trials(study.epochs),
    )
    write_atomically(path, page.encode(errors="backslashreplace"))


def _format_number(value: float | None, column: str = "") -> str:
    digits = 1 if "percent" in column else 3 if column == "latency_s" else 2
    return "\N{EN DASH}" if value is None else f"{round(value, digits) + 0.0:.{digits}f}"


def _describe_means(epochs: Sequence[Epoch]) -> list[dict[str, Any]]:
    """Return one chart per condition. They share a y axis, so that conditions can be compared."""
    by_condition: dict[str, list[Epoch]] = {}
    for epoch in epochs:
        by_condition.setdefault(epoch.trial.condition, []).append(epoch)
    means = {name: mean for name, group in by_condition.items() if (mean := compute_mean_response(group))}
    # An interval over two samples can be many times the response, and would flatten it.
    limit = 2 * max((np.nanmax(np.abs(mean.mean)) for mean in means.values()), default=0)
    values = [bound.clip(-limit, limit / 4) for mean in means.values() for bound in (mean.low, mean.high)]
    values += [mean.mean for mean in means.values()]
    return [
        {
            "condition": name,
            "response": mean,
            "duration_s": min(epoch.trial.duration_s or 0 for epoch in by_condition[name]),
            "chart": Chart(480, 240, (-BASELINE_S, mean.times[-1]), values),
        }
        for name, mean in means.items()
    ]


def _describe_subject(subject: Subject) -> dict[str, Any]:
    overviews, timeline = create_overviews(subject.series, _MAX_OVERVIEW_POINTS), subject.series[0].timeline
    x_range = timeline.times[0], timeline.end_times[-1]
    return {
        "eyes": subject.summaries,
        "overviews": overviews,
        "closures": [interval for eye in subject.summaries for interval in eye.blinks_s + eye.long_closures_s],
        "stimuli": [(time_s, time_s + duration_s) for time_s, duration_s in subject.durations_by_stimulus_s.items()],
        "chart": Chart(1080, 150, x_range, [overview.measured.values for overview in overviews]),
    }


def _describe_trials(epochs: Sequence[Epoch]) -> dict[str, list[dict[str, Any]]]:
    """Return each participant's trials, with charts that share a y axis."""
    curves = []
    for epoch in epochs:
        is_shown = epoch.times <= get_shown_duration(epoch)
        curves.append(decimate_curve(Curve(epoch.times[is_shown], epoch.change_percent[is_shown]), _MAX_TRIAL_POINTS))
    amplitudes = [epoch.trial.amplitude_percent or 0 for epoch in epochs]
    y_range = np.array([-max([20, *amplitudes]), 10])
    groups: dict[str, list[dict[str, Any]]] = {}
    for epoch, curve in zip(epochs, curves, strict=True):
        chart = Chart(130, 36, (-BASELINE_S, get_shown_duration(epoch)), [y_range])
        groups.setdefault(epoch.trial.participant, []).append({"trial": epoch.trial, "curve": curve, "chart": chart})
    return groups
