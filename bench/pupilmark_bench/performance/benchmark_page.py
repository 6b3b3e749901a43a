"""The benchmark report as a plot and as HTML blocks."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pupilmark.utils.tables import Table
from pupilmark_analysis.plotting import create_figure, escape_math_text
from pupilmark_bench.html_report import EmbeddedImage, PageBlock
from pupilmark_bench.performance.benchmark import BenchmarkReport
from pupilmark_bench.performance.comparison import TRACKING, get_subject_name
from pupilmark_bench.performance.configurations import FACE_ERROR_MEASURE
from pupilmark_bench.performance.layers import LayerProfile

_PUPILMARK_COLOR, _PEER_COLOR = "#1f6feb", "#9aa4af"


def plot_benchmark(benchmark: BenchmarkReport) -> Figure:
    """Plot tracking latency as bars and, if errors were measured, latency against error for each metric."""
    points = _get_accuracy_points(benchmark)
    metric_names = list(dict.fromkeys(point.measure for point in points))
    # Omit a metric that only one model has, such as the box error of `lowres`.
    metric_names = [
        metric for metric in metric_names if sum(point.measure == metric for point in points) > 1
    ] or metric_names
    figure = create_figure(5.5 + 5 * len(metric_names), 3.8)
    bars, *scatters = figure.subplots(1, 1 + len(metric_names), squeeze=False)[0]
    _draw_bars(bars, benchmark)
    for axes, metric_name in zip(scatters, metric_names, strict=True):
        for point in (point for point in points if point.measure == metric_name):
            axes.plot(
                point.milliseconds, point.error, "o" if point.is_pupilmark else "s", label=escape_math_text(point.name)
            )
        axes.set(xlabel="tracking, median ms per frame", ylabel=metric_name)
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        axes.margins(y=0.25)
        axes.legend(fontsize="x-small", loc="lower right")
        axes.grid(alpha=0.3)
    figure.suptitle(escape_math_text(f"{benchmark.heading}\n{benchmark.frames}"), fontsize="small")
    return figure


class _AccuracyPoint(NamedTuple):
    name: str
    milliseconds: float
    error: float
    measure: str
    is_pupilmark: bool


def _get_accuracy_points(benchmark: BenchmarkReport) -> list[_AccuracyPoint]:
    """Return one point per model and backend, at its first thread count. Interleaved timings take precedence."""
    times = {timing.subject: timing.p50_ms for timing in benchmark.interleaved_timings if timing.stage == TRACKING}
    points: dict[tuple[str, str], _AccuracyPoint] = {}
    for configuration in benchmark.configurations:
        if (
            configuration.error is not None
            and configuration.error_measure
            and (configuration.model, configuration.backend) not in points
        ):
            milliseconds = times.pop(get_subject_name(configuration.model), configuration.timings[0].p50_ms)
            points[configuration.model, configuration.backend] = _AccuracyPoint(
                configuration.label, milliseconds, configuration.error, configuration.error_measure, True
            )
    peers = [
        _AccuracyPoint(
            peer.subject + f" ({peer.note})" * bool(peer.note),
            times[peer.subject],
            peer.median_error,
            FACE_ERROR_MEASURE,
            False,
        )
        for peer in benchmark.peer_accuracy
        if peer.median_error is not None and peer.subject in times
    ]
    return [*points.values(), *peers]


def _draw_bars(axes: Axes, benchmark: BenchmarkReport) -> None:
    times = {timing.subject: timing.p50_ms for timing in benchmark.interleaved_timings if timing.stage == TRACKING}
    colors = [_PUPILMARK_COLOR if name.startswith("pupilmark") else _PEER_COLOR for name in times] or _PUPILMARK_COLOR
    times = times or {
        configuration.label: configuration.timings[0].p50_ms for configuration in benchmark.configurations
    }
    axes.bar_label(
        axes.barh(list(map(escape_math_text, times)), list(times.values()), color=colors), fmt="%.2f", padding=3
    )
    axes.set(xlabel="tracking, median ms per frame", xlim=(0, 1.15 * max(times.values())))
    axes.invert_yaxis()


def plot_layer_sensitivity(profile: LayerProfile) -> Figure:
    """Plot each quantizable layer's time against its drift. Those at the top left are cheapest to keep in FP32."""
    figure = create_figure(7, 4.2)
    axes = figure.subplots()
    layers = [layer for layer in profile.layers if layer.int8_drift_percent is not None]
    for precision in dict.fromkeys(layer.precision for layer in layers):
        points = [(layer.milliseconds, layer.int8_drift_percent) for layer in layers if layer.precision == precision]
        axes.plot(*zip(*points, strict=True), "o", label=f"runs in {precision}", clip_on=False)
    for layer in layers:
        position = layer.milliseconds, layer.int8_drift_percent or 0
        axes.annotate(escape_math_text(layer.layer), position, (5, 3), textcoords="offset points", size=8)
    unit = "iris diameter" if profile.network == "eye" else "interpupillary distance"
    axes.set(xlabel="time, ms", ylabel=f"drift with only this layer in INT8,\n% of the {unit}")
    axes.set(xlim=(0, 1.12 * axes.get_xlim()[1]), ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.legend(fontsize="small")
    axes.grid(alpha=0.3)
    return figure


def build_benchmark_blocks(benchmark: BenchmarkReport) -> Iterator[PageBlock]:
    yield EmbeddedImage.from_content(
        "Speed against accuracy" if benchmark.labeled else "Speed", plot_benchmark(benchmark)
    )
    for profile in benchmark.layers:
        if any(layer.int8_drift_percent is not None for layer in profile.layers):
            title = f"Time against INT8 sensitivity: {profile.label}"
            yield EmbeddedImage.from_content(title, plot_layer_sensitivity(profile))
    yield from benchmark.build_tables()
    yield Table("Versions", ["", "version"], list(benchmark.versions.items()))
