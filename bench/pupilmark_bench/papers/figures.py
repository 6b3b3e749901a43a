"""Plots the papers' figures from any weights."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure

from pupilmark.arrays import Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.input_spec import to_channels_first
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.verification.sample_inputs import PORTRAITS, generate_sample_inputs
from pupilmark_analysis.plotting import create_figure
from pupilmark_bench.papers.false_peaks import add_false_peak
from pupilmark_train.models.base import Network
from pupilmark_train.models.heatmap_networks import MarginalNetwork
from pupilmark_train.models.lowres_network import LowresBranch, LowresNetwork
from pupilmark_train.weights import Weights


@torch.no_grad()
def plot_network_figures(
    weights: Weights, image: Pixels | None = None, landmark: str = "mouth_left"
) -> dict[str, Figure]:
    """Return figures by title: 2, 3 and 5 for a network with a SpatialModel, 18 for one with masks, or none.

    Raises:
        PupilmarkError: The network lacks `landmark`, or it needs a face crop and no face is detected in `image`.
    """
    network = weights.network
    if isinstance(network, LowresNetwork) and network.spec.masks:
        input_spec = network.input_spec
        inputs = (
            list(generate_sample_inputs(input_spec, 9))
            if image is None
            else [input_spec.extract(input_spec.get_full_image_crop(image.shape), image)]
        )
        return {"Figure 18: masks": plot_masks(network, inputs)}
    if not (isinstance(network, MarginalNetwork) and network.spatial):
        return {}
    if landmark not in (names := network.schema.names):
        raise PupilmarkError(f"--landmark is {landmark!r}; expected one of {', '.join(names)}")
    image = read_image(PORTRAITS[0].path) if image is None else image
    crop = network.input_spec.get_full_image_crop(image.shape)
    if network.input_spec.traits.uses_search:
        faces = Landmarker(backend="cpu").detect(image)
        if not faces:
            raise PupilmarkError("no face was found in --image; pass an image that shows one")
        crop = Crop.from_landmarks(xy_to_points(faces[0].points), faces[0].schema).to_schema_crop(network.schema)
    pixels, target = network.input_spec.extract(crop, image), names.index(landmark)
    return {
        "Figure 2: a learned prior": _plot_prior(network, target),
        "Figure 3: a neighbourhood": _plot_neighborhood(network, pixels, target),
        "Figure 5: a false peak": _plot_false_peak(network, pixels, target),
    }


@torch.no_grad()
def plot_masks(network: Network, inputs: Sequence[Pixels]) -> Figure:
    branch = next(module for module in network.modules() if isinstance(module, LowresBranch))
    masks = branch.compute_masks(torch.from_numpy(np.stack([to_channels_first(pixels) for pixels in inputs])) / 255)
    figure = create_figure(1.1 * len(inputs) + 1, 1.1 * (len(masks) + 1) + 0.2)
    grid = figure.subplots(len(masks) + 1, len(inputs), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for index, pixels in enumerate(inputs):
        grid[0, index].imshow(pixels)
        for row, mask in enumerate(masks, 1):
            axes_image = grid[row, index].imshow(mask[index, 0].numpy(), cmap="RdBu_r", vmin=0, vmax=1)
    figure.colorbar(axes_image, ax=grid)
    return figure


def _plot_prior(network: MarginalNetwork, target: int) -> Figure:
    assert network.spatial
    sources = {source: edge for edge, (end, source) in enumerate(network.spatial.edges) if end == target}
    names = network.schema.names
    source = min(sources, key=lambda index: names[index] != "nose_tip")
    rows, columns = network.spec.grid
    figure = create_figure(7, 4.8)
    axes = figure.add_subplot(title=f"p({names[target]} | {names[source]})", xlabel=f"cells from {names[source]} (+)")
    axes_image = axes.imshow(
        network.spatial.priors[sources[source]].detach().numpy(),
        extent=(0.5 - columns, columns - 0.5, rows - 0.5, 0.5 - rows),
    )
    axes.plot(0, 0, "w+")
    figure.colorbar(axes_image)
    return figure


def _plot_neighborhood(network: MarginalNetwork, pixels: Pixels, target: int) -> Figure:
    assert network.spatial and network.spatial_spec
    points = xy_to_points(network(torch.from_numpy(pixels.copy())[None, None])[0][0].numpy())
    sources = {source for end, source in network.spatial.edges if end == target}
    global_sources = {network.schema.names.index(name) for name in network.spatial_spec.global_landmarks} & sources
    figure = create_figure(7, 5.5)
    axes = figure.add_subplot(xticks=[], yticks=[])
    axes.imshow(pixels, cmap="gray")
    for source in sources:
        axes.plot(*points_to_xy(points[[source, target]]).T, color="white", linewidth=0.8, zorder=1)
    for label, color, members in (
        (network.schema.names[target], "red", {target}),
        ("local neighbors", "lime", sources - global_sources),
        ("global neighbors", "yellow", global_sources),
        ("not linked", "dodgerblue", set(range(len(points))) - sources - {target}),
    ):
        axes.plot(*points_to_xy(points[sorted(members)]).T, "o", markersize=5, color=color, label=label)
    figure.legend(loc="outside lower center", ncols=4, fontsize="small")
    return figure


def _plot_false_peak(network: MarginalNetwork, pixels: Pixels, target: int) -> Figure:
    grid, unary = network.spec.grid, network.compute_heatmaps(torch.from_numpy(pixels.copy())[None, None])
    injected = unary.clone()
    perturbed = add_false_peak(
        unary[0, target].view(grid).numpy(), np.random.default_rng(0), max_distance=max(grid) / 3 + 1
    )
    injected[0, target] = torch.from_numpy(perturbed).flatten()
    stages = {
        "(a) the detector": unary,
        "(b) with a false peak": injected,
        "(c) after the SpatialModel": network.compute_marginals(injected),
    }
    figure = create_figure(11, 3.8)
    for axes, (title, heatmaps) in zip(figure.subplots(1, 3), stages.items(), strict=True):
        extent = (-0.5, pixels.shape[1] - 0.5, pixels.shape[0] - 0.5, -0.5)
        axes.imshow(pixels, cmap="gray")
        axes.imshow(heatmaps[0, target].view(grid).numpy(), cmap="inferno", alpha=0.75, extent=extent)
        axes.set(title=title, xticks=[], yticks=[])
    return figure
