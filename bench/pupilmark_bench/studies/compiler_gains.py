"""The speedup of each compiler pass, and of SpatialModel lowering at the paper's size (`make bench-compiler`)."""

import cmath
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import onnx_ir as ir
from PIL import Image

from pupilmark.arrays import Array
from pupilmark.backends import hardware
from pupilmark.backends.ort.cpu import BoundCpuRunner, create_session
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_bench.performance.latency import pin_to_cores
from pupilmark_calib.qdq import QuantizePass
from pupilmark_calib.ranges import load_shipped_ranges
from pupilmark_dataset.loading import read_training_faces
from pupilmark_export.float_graph import FloatGraph
from pupilmark_export.lowering.product import LowRankProductLowering
from pupilmark_export.lowering.selection import (
    ALL_LOWERINGS,
    FalsePeakProbes,
    build_standalone_graph,
    select_cheapest_lowering,
)
from pupilmark_export.lowering.strategies import LiteralLowering, Lowering, LowRankLowering, MessageConstants
from pupilmark_export.passes.fold_batch_norm import FoldBatchNormPass
from pupilmark_export.passes.fold_constants import FoldConstantsPass
from pupilmark_export.passes.symbolic_batch import SymbolicBatchPass
from pupilmark_export.pipeline import load_graphs
from pupilmark_export.targets import CPU_TARGET
from pupilmark_export.torch_export import export_torch_network
from pupilmark_export.verification.verifier import Verifier
from pupilmark_graph.serialization import copy_model
from pupilmark_train.models.spatial import SpatialModel, list_neighborhood_edges
from pupilmark_train.recipe import load_recipe
from pupilmark_train.tasks.prior_fitting import fit_priors

_PAPER_RECIPE = load_recipe("paper")
assert _PAPER_RECIPE.detector is not None and _PAPER_RECIPE.spatial is not None
PAPER_GRID, PAPER_SPATIAL = _PAPER_RECIPE.detector.grid, _PAPER_RECIPE.spatial
_ROUND_COUNT = 10


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(data: Path) -> None:
    """Print latency and drift after each pass. DATA is a directory of 300W training faces, used to fit the priors."""
    click.echo(f"{hardware.get_hardware_name()}, ONNX Runtime, one pinned thread\n")
    with pin_to_cores(1):
        for source in (*load_graphs().values(), *load_graphs([Path("lowres")]).values()):
            click.echo("\n".join([*_format_pass_table(FloatGraph(source.weights)), ""]))
        click.echo("\n".join(_format_paper_size_table(data)))


def _build_stages(source: FloatGraph) -> Iterator[tuple[str, ir.Model]]:
    """Yield the CPU graph after each pass that changes it."""
    yield "stock torch.onnx.export of the literal model", export_torch_network(source.weights.network, optimize=True)
    folded = FoldConstantsPass()(export_torch_network(source.weights.network)).model
    yield "constants folded", copy_model(folded)
    yield "batch normalization folded", FoldBatchNormPass()(folded).model
    yield "downgraded to opset 17", source.literal_model
    summed = source.lower_for_target(
        CPU_TARGET, [lowering for lowering in ALL_LOWERINGS if not isinstance(lowering, LowRankProductLowering)]
    )
    if summed.spatial_model:
        yield f"SpatialModel lowered to {summed.spatial_model}", summed.model
    lowered = source.lower_for_target(CPU_TARGET)
    if lowered.spatial_model != summed.spatial_model:
        yield f"messages multiplied, as {lowered.spatial_model}", lowered.model
    ranges = next(
        shipped for shipped in load_shipped_ranges() if shipped.matches_weights(source.role, source.weights.sha256)
    )
    model = QuantizePass(ranges.networks[source.role].tensors, CPU_TARGET.qdq)(copy_model(lowered.model)).model
    yield "INT8", copy_model(model)
    for graph_pass in (*CPU_TARGET.kernel_passes, SymbolicBatchPass()):
        if graph_pass(model).modified:
            yield type(graph_pass).__name__, copy_model(model)


def _format_pass_table(source: FloatGraph) -> Iterator[str]:
    network = source.weights.network
    verifier = Verifier(network, list(generate_sample_inputs(network.input_spec, 64)))
    graphs = {name: source.to_graph(model) for name, model in _build_stages(source)}
    runners = [BoundCpuRunner(graph) for graph in graphs.values()]
    seconds = np.array([[list(measure_run_seconds(runner, 100)) for runner in runners] for _ in range(_ROUND_COUNT)])
    medians = np.median(seconds, axis=(0, 2))
    yield f"{source.weights.header.recipe.name:<46}{'ms':>7}{'speed':>8}{'drift %':>9}"
    for (name, graph), median in zip(graphs.items(), medians, strict=True):
        drift = verifier.measure_drift(graph)
        yield f"{name:<46}{1000 * median:>7.3f}{medians[0] / median:>7.2f}x{drift.mean_percent:>9.4f}"


def fit_paper_size_messages(cells: Array, max_order: int = PAPER_SPATIAL.max_order) -> MessageConstants:
    """Fit priors for the `paper` recipe's heatmap grid and edges to (faces, 17) positions in `cells`."""
    model = SpatialModel(list_neighborhood_edges(PAPER_SPATIAL), *PAPER_GRID)
    priors = fit_priors(cells, model.edges, *PAPER_GRID, max_order).astype(np.float32)
    # The bias equals the probability of a uniformly distributed neighbor.
    bias = np.full((len(priors), 1, 1), 1 / np.prod(PAPER_GRID), np.float32)
    return MessageConstants(priors, bias, model.sources.numpy(), model.incidence.numpy())


def _format_paper_size_table(data: Path) -> Iterator[str]:
    rng, cells = np.random.default_rng(0), []
    for face in read_training_faces(data):
        with Image.open(face.image) as image:  # the full image, under the paper's augmentation
            zoom = cmath.rect(rng.uniform(1.05, 1.5), np.radians(rng.uniform(-20, 20)))
            cells.append(face.points * zoom * PAPER_GRID[0] / image.height)
    messages = fit_paper_size_messages(rng.permutation(cells))
    selected, _ = select_cheapest_lowering(FalsePeakProbes(messages), CPU_TARGET.cost)
    held_out_probes = FalsePeakProbes(messages, count=170, seed=1)

    yield f"{'60x90, ' + str(len(messages.sources)) + ' edges':<28}{'ms':>9}{'speed':>9}{'largest shift, cells':>22}"
    literal = _measure_spatial_seconds(LiteralLowering(), held_out_probes, run_count=5)
    yield f"{'literal':<28}{1000 * literal:>9.2f}{1:>8.0f}x"
    for label, lowering in (("", LowRankLowering(3)), (" (chosen)", selected)):
        seconds, shift = (
            _measure_spatial_seconds(lowering, held_out_probes, run_count=200),
            held_out_probes.measure_max_shift(lowering),
        )
        yield f"{lowering.name + label:<28}{1000 * seconds:>9.2f}{literal / seconds:>8.0f}x{shift:>22.3f}"


def _measure_spatial_seconds(lowering: Lowering, probes: FalsePeakProbes, run_count: int) -> float:
    session, seconds = create_session(build_standalone_graph(lowering, probes.messages)), []
    # A network's heatmaps have a floor; exact Gaussian tails would be denormal, and slow the literal form unfairly.
    for unary in probes.unary[:run_count].clip(min=1e-9):
        start_s = time.perf_counter()
        session.run(None, {"unary": unary[None]})
        seconds.append(time.perf_counter() - start_s)
    return float(np.median(seconds))


if __name__ == "__main__":
    main()
