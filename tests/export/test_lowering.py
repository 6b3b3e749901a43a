"""The lowerings of the SpatialModel agree with the grouped convolution, and selection picks an accurate one."""

import numpy as np
import pytest
from scipy.special import softmax

from pupilmark import PupilmarkError
from pupilmark.backends.ort.cpu import OnnxRunner, create_session
from pupilmark.geometry.crop import get_crop_template
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_bench.studies.compiler_gains import fit_paper_size_messages
from pupilmark_export.lowering.product import LowRankProductLowering
from pupilmark_export.lowering.selection import (
    FalsePeakProbes,
    build_standalone_graph,
    parse_lowering,
    select_cheapest_lowering,
)
from pupilmark_export.lowering.strategies import LiteralLowering, LowRankLowering, MessageConstants, PerEdgeLowering
from pupilmark_export.passes.lower_spatial import LowerSpatialPass
from pupilmark_export.targets import CPU_TARGET
from pupilmark_graph.serialization import copy_model
from support.onnx_graphs import create_random_messages


def compute_energy(lowering, messages, unary):
    return create_session(build_standalone_graph(lowering, messages)).run(None, {"unary": unary})[0]


def compute_marginals(lowering, messages, unary):
    return softmax(compute_energy(lowering, messages, unary), axis=2)


@pytest.mark.parametrize("seed", range(6))
def test_product_of_messages_matches_summed_logs(seed):
    rng = np.random.default_rng(seed)
    messages = create_random_messages(rng)
    unary = softmax(4 * rng.normal(size=(1, 17, *messages.grid)), axis=(2, 3)).astype(np.float32)
    expected = compute_marginals(LiteralLowering(), messages, unary)
    np.testing.assert_allclose(compute_marginals(LowRankProductLowering(99), messages, unary), expected, rtol=1e-3)


def create_star_messages(edge_count):
    """Return edges that all end at landmark 0, each with messages from 1e-4 to 1."""
    priors = np.zeros((edge_count, 9, 9), np.float32)
    priors[:, 4, 4] = 1
    incidence = np.eye(17, dtype=np.float32)[[0] * edge_count].T
    return MessageConstants(
        priors, np.full((edge_count, 1, 1), 1e-4, np.float32), np.arange(1, edge_count + 1), incidence
    )


def test_widest_accepted_product_stays_finite():
    messages, unary = create_star_messages(14), np.zeros((1, 17, 5, 5), np.float32)
    unary[..., 2, 2] = 1
    assert LowRankProductLowering(1).is_applicable(messages)
    assert np.isfinite(compute_energy(LowRankProductLowering(1), messages, unary)).all()


def test_product_that_would_overflow_is_rejected():
    with pytest.raises(PupilmarkError, match="overflows FP32"):
        select_cheapest_lowering(
            FalsePeakProbes(create_star_messages(16), count=1), CPU_TARGET.cost, parse_lowering("rank1-product")
        )


def measure_low_rank_error(rank, seed):
    """Return the maximum energy error against the literal lowering, for random priors and heatmaps."""
    rng = np.random.default_rng(seed)
    messages = create_random_messages(rng)
    unary = rng.random((1, 17, *messages.grid), np.float32) ** 8
    expected = compute_energy(LiteralLowering(), messages, unary)
    return np.abs(compute_energy(LowRankLowering(rank), messages, unary) - expected).max()


@pytest.mark.parametrize("seed", range(6))
def test_full_rank_lowering_matches_literal_lowering(seed):
    assert measure_low_rank_error(99, seed) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_rank_1_lowering_truncates_random_priors(seed):
    assert measure_low_rank_error(1, seed) > 1e-4


@pytest.mark.parametrize(
    ("lowering", "tolerance_px"),
    [(LiteralLowering(), 1e-3), (LowRankLowering(3), 0.05), (LowRankLowering(3, 2), 2), (PerEdgeLowering(0.02, 2), 1)],
)
def test_lowering_shipped_graph_preserves_landmarks(float_graphs, lowering, tolerance_px):
    float_graph = float_graphs["landmarks"]
    inputs = list(generate_sample_inputs(float_graph.input_spec, 8))
    lowered = LowerSpatialPass(lowering)(copy_model(float_graph.literal_model))
    expected, actual = (
        OnnxRunner(float_graph.to_graph(model)).run_batched(inputs)[0]
        for model in (float_graph.literal_model, lowered.model)
    )
    assert lowered.modified
    assert np.abs(actual - expected).max() < tolerance_px


@pytest.fixture(scope="module")
def paper_size_probes():
    """Probes of a SpatialModel on the paper's heatmap grid, fitted to synthetic faces."""
    rng = np.random.default_rng(0)
    zoom = rng.uniform(22, 36, (300, 1)) * np.exp(1j * rng.uniform(-0.35, 0.35, (300, 1)))
    messages = fit_paper_size_messages(
        (get_crop_template() + rng.normal(0, 0.015, (300, 17, 2)) @ (1, 1j)) * zoom, max_order=2
    )
    return FalsePeakProbes(messages, count=17)


@pytest.fixture(scope="module")
def selected_lowering(paper_size_probes):
    return select_cheapest_lowering(paper_size_probes, CPU_TARGET.cost)[0]


@pytest.mark.slow
def test_selected_lowering_needs_50_times_fewer_macs(paper_size_probes, selected_lowering):
    messages = paper_size_probes.messages
    assert selected_lowering.estimate_work(messages).macs < LiteralLowering().estimate_work(messages).macs / 50


@pytest.mark.slow
def test_selected_lowering_is_accurate_on_held_out_probes(paper_size_probes, selected_lowering):
    assert FalsePeakProbes(paper_size_probes.messages, count=17, seed=1).measure_max_shift(selected_lowering) < 0.15


@pytest.mark.slow
def test_probes_detect_inaccurate_lowering(paper_size_probes):
    assert paper_size_probes.measure_max_shift(LowRankLowering(1, 4)) > 0.15
