"""The SpatialModel and the fitting of its priors."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pupilmark.geometry.schema import LANDMARK_INDEX, NAMES
from pupilmark.model import Model
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_bench.papers.false_peaks import measure_peak_suppression
from pupilmark_export.float_graph import FloatGraph
from pupilmark_train.models.spatial import SpatialModel, list_neighborhood_edges
from pupilmark_train.recipe import SpatialSpec
from pupilmark_train.tasks.prior_fitting import fit_mixture, fit_priors
from pupilmark_train.weights import SHIPPED_LANDMARK_WEIGHTS, load_weights

SPEC = SpatialSpec(0.25, ("nose_tip", "mouth_left"), 3)


def test_neighborhood_has_nearby_and_global_landmarks():
    sources = {
        NAMES[source] for target, source in list_neighborhood_edges(SPEC) if target == LANDMARK_INDEX["left_pupil"]
    }
    assert sources == {"nose_tip", "mouth_left", *(name for name in NAMES if name.startswith("left_eye"))}


@pytest.mark.parametrize("grid", [(5, 8), (12, 12), (15, 20)])
def test_dense_and_fft_convolutions_match_the_grouped_convolution(grid):
    torch.manual_seed(0)
    model = SpatialModel(list_neighborhood_edges(SPEC), *grid)
    model.set_priors(torch.rand_like(model.raw_priors) ** 4)
    unary = (torch.randn(2, 17, grid[0] * grid[1]) * 3).softmax(dim=2).unflatten(2, grid)
    actual = model(unary)
    model.use_grouped_convolution = True
    torch.testing.assert_close(actual, model(unary), atol=2e-3, rtol=0)


def test_message_moves_the_target_to_the_fitted_offset():
    rng, edges = np.random.default_rng(0), [(1, 0), (0, 1)]
    cells = np.zeros((200, 17), complex)
    cells[:, 1] = 3 - 2j + rng.normal(0, 0.1, 200)
    model = SpatialModel(edges, 9, 11)
    model.set_priors(torch.from_numpy(fit_priors(cells, edges, 9, 11, max_order=3)))
    for source, source_cell, expected in ((0, (5, 4), (3, 7)), (1, (3, 7), (5, 4))):
        unary = torch.full((1, 17, 9, 11), 1 / 99)
        unary[0, source] = 0
        unary[0, source][source_cell] = 1
        assert divmod(int(model(unary)[0, 1 - source].argmax()), 11) == expected


@pytest.mark.parametrize("cluster_count", [1, 3])
def test_mixture_order_matches_the_cluster_count(cluster_count):
    rng = np.random.default_rng(1)
    offsets = rng.normal(size=(900, 2)) + 20 * rng.integers(cluster_count, size=(900, 1))
    assert fit_mixture(offsets, max_order=6).n_components == cluster_count


def test_shipped_graph_suppresses_false_peaks():
    graph = Model.open().load_graph("landmarks", "cpu")
    inputs, grid = (
        list(generate_sample_inputs(graph.input_spec, 24)),
        load_weights(SHIPPED_LANDMARK_WEIGHTS).network.spec.grid,
    )
    assert measure_peak_suppression(graph, grid, inputs).mean() >= 0.99


def test_graph_without_a_spatial_model_does_not_suppress_false_peaks():
    weights = load_weights(SHIPPED_LANDMARK_WEIGHTS)
    weights.network.spatial = None
    weights.header.recipe = replace(weights.header.recipe, spatial=None)
    float_graph = FloatGraph(weights)
    graph = float_graph.to_graph(float_graph.literal_model)
    inputs = list(generate_sample_inputs(graph.input_spec, 24))[:4]
    assert measure_peak_suppression(graph, weights.network.spec.grid, inputs).mean() < 0.05
