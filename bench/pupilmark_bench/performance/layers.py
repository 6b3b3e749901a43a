"""`bench --layers`: the time of each layer of a graph, beside its MACs, precision and INT8 sensitivity."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing

import msgspec

from pupilmark.backends.selection import BACKENDS
from pupilmark.backends.trt.runner import TensorRtRunner
from pupilmark.geometry.input_spec import stack_batch
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.log import log
from pupilmark.model import Graph
from pupilmark.utils.tables import Cell, Table
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_bench.performance.configurations import BenchmarkSetup
from pupilmark_bench.performance.kernel_profilers import KernelTime, profile_cpu_kernels, profile_tensorrt_kernels
from pupilmark_bench.performance.latency import pin_to_cores

OTHER_KERNELS = "other"
"""The row of the kernels that belong to no layer, such as layout conversions that the runtime adds."""
# ONNX Runtime writes a kilobyte for each kernel and run.
_MAX_RUN_COUNT = 100
# ONNX Runtime's CUDA provider times only each kernel's launch, and its TensorRT provider the engine as a whole.
_PROFILED_BACKENDS = ("cpu", "tensorrt", "tensorrt-rtx")
# A node is called LAYER@name, and the Q/DQ pair of a sum is called sum.N.q. Runtimes add prefixes and suffixes.
_LAYER_PATTERN = re.compile(r"[\w.]+(?=@)|sum\.\d+")


class LayerTime(msgspec.Struct):
    layer: str
    """Layers that the runtime fused into one kernel are joined by " + "."""
    milliseconds: float
    share_percent: float
    kernel_count: int
    macs: int | None
    precision: str | None
    int8_drift_percent: float | None


class LayerProfile(msgspec.Struct):
    model: str
    network: NetworkRole
    backend: str
    threads: int
    batch_size: int
    layers: list[LayerTime]

    @property
    def label(self) -> str:
        batch = f", batch {self.batch_size}" * (self.batch_size > 1)
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" * (self.backend == "cpu")
        return f"{self.model}, {self.network} graph, {self.backend}{threads}{batch}"

    def build_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                layer.layer,
                layer.milliseconds,
                f"{layer.share_percent:.1f}",
                layer.kernel_count,
                None if layer.macs is None else layer.macs / 1e6,
                layer.precision,
                layer.int8_drift_percent,
            ]
            for layer in self.layers
        ]
        total_ms = sum(layer.milliseconds for layer in self.layers)
        rows.append(["total", total_ms, "100.0", sum(layer.kernel_count for layer in self.layers), None, None, None])
        columns = ["", "ms", "share %", "kernels", "million MACs", "precision", "INT8 drift %"]
        return Table(f"Layers of {self.label}", columns, rows, digits=3)


class LayerFacts(msgspec.Struct):
    """The part of a graph's report in `model.json` that describes its layers. Version 0.1.0 stored only `precision`."""

    precision: dict[str, str] = {}
    layer_macs: dict[str, int] = {}
    int8_sensitivity: dict[str, float] = {}


def profile_layers(setups: Sequence[BenchmarkSetup], run_count: int) -> list[LayerProfile]:
    """Profile each network of `setups` over at most `run_count` runs. A graph that models share is profiled once."""
    profiles = {}
    for backend in dict.fromkeys(setup.backend for setup in setups if setup.backend not in _PROFILED_BACKENDS):
        log.warning(f"--layers: {backend} has no per-layer times; use --backend {' or '.join(_PROFILED_BACKENDS)}")
    for setup in (setup for setup in setups if setup.backend in _PROFILED_BACKENDS):
        for role in setup.model.manifest.networks:
            graph = setup.model.load_graph(role, BACKENDS[setup.backend].variant)
            if (key := (graph.crc32, setup.backend, setup.threads)) not in profiles:
                profiles[key] = _profile_graph(setup, graph, min(run_count, _MAX_RUN_COUNT))
    return list(profiles.values())


def _profile_graph(setup: BenchmarkSetup, graph: Graph, run_count: int) -> LayerProfile:
    batch_size = graph.input_shape[0]
    pixels = stack_batch(list(generate_sample_inputs(graph.input_spec, batch_size, graph.schema)))
    with pin_to_cores(setup.threads):
        if setup.backend == "cpu":
            kernels = profile_cpu_kernels(graph, setup.threads, pixels, run_count)
        else:
            with closing(BACKENDS[setup.backend].load(graph)) as runner:
                assert isinstance(runner, TensorRtRunner)
                kernels = profile_tensorrt_kernels(runner, pixels, run_count)
    facts = msgspec.convert(setup.model.manifest.networks[graph.role].variants[graph.variant].report, LayerFacts)
    if not facts.layer_macs:
        log.warning(
            f"--layers: {graph.path} names only its convolutions, so the rest of its time is in the row "
            f"{OTHER_KERNELS!r}; export the model again"
        )
    layers = sum_kernel_times(kernels, facts, batch_size)
    return LayerProfile(setup.name, graph.role, setup.backend, setup.threads, batch_size, layers)


def sum_kernel_times(kernels: Iterable[KernelTime], facts: LayerFacts, batch_size: int = 1) -> list[LayerTime]:
    """Return one entry for each layer or fused group of layers, in graph order. MACs are for `batch_size` rows."""
    layer_order = list(facts.precision)
    times_ms: dict[tuple[str, ...], float] = {}
    kernel_counts: Counter[tuple[str, ...]] = Counter()
    for node_names, milliseconds in kernels:
        # A kernel often absorbs the Q/DQ nodes of a neighboring layer, which does not make it that layer's kernel.
        node_names = [name for name in node_names if not name.endswith((".q", ".dq"))] or node_names
        found = set(_LAYER_PATTERN.findall(" ".join(node_names)))
        group = tuple(layer for layer in layer_order if layer in found)
        times_ms[group] = times_ms.get(group, 0) + milliseconds
        kernel_counts[group] += 1

    total_ms, entries = sum(times_ms.values()), []
    for group in sorted(times_ms, key=lambda group: list(map(layer_order.index, group)) or [len(layer_order)]):
        # A layer that is in several groups has its MACs and its drift in the smallest.
        counted = [layer for layer in group if group == min((other for other in times_ms if layer in other), key=len)]
        macs = [facts.layer_macs[layer] for layer in counted if layer in facts.layer_macs]
        drifts = [facts.int8_sensitivity[layer] for layer in counted if layer in facts.int8_sensitivity]
        entries.append(
            LayerTime(
                layer=" + ".join(group) or OTHER_KERNELS,
                milliseconds=times_ms[group],
                share_percent=100 * times_ms[group] / total_ms,
                kernel_count=kernel_counts[group],
                macs=batch_size * sum(macs) if macs else None,
                precision=" + ".join(dict.fromkeys(facts.precision[layer] for layer in group)) or None,
                int8_drift_percent=max(drifts, default=None),
            )
        )
    return entries
