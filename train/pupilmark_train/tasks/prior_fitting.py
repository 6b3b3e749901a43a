"""Pairwise priors, fitted offline as Gaussian mixtures (Gdoura et al., 2023, section 3.2.1)."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.random import Generator
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from pupilmark.arrays import Array, Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop, fit_template, get_crop_template
from pupilmark.geometry.points import points_to_xy
from pupilmark.geometry.schema import NAMES
from pupilmark_train.data.image_store import StoredFace
from pupilmark_train.models.heatmap_networks import MarginalNetwork
from pupilmark_train.models.spatial import Edge

_MAX_SAMPLES = 1000
_SAMPLES_PER_COMPONENT = 10
# In squared cells. Both landmarks of an edge are spread over heatmap cells, which blurs the offset between them.
_CELL_VARIANCE = 0.3


def prepare_spatial_model(
    network: MarginalNetwork, faces: Sequence[StoredFace], get_crop: Callable[[StoredFace], Crop], rng: Generator
) -> None:
    """Check that every landmark is labeled, and fit the priors to `faces` in the crops that `get_crop` returns."""
    check_landmarks_are_labeled(faces, range(len(network.schema.names)))
    if network.spatial and network.spatial_spec:
        sampled_faces = [faces[index] for index in rng.permutation(max(len(faces), _MAX_SAMPLES)) % len(faces)]
        pixels = np.array([network.input_spec.from_image(get_crop(face), face.label.points) for face in sampled_faces])
        spec, max_order = network.spec, network.spatial_spec.max_order
        priors = fit_priors(pixels / spec.stride, network.spatial.edges, *spec.grid, max_order, network.schema.names)
        network.spatial.set_priors(torch.from_numpy(priors))


def check_landmarks_are_labeled(faces: Sequence[StoredFace], indices: Iterable[int]) -> None:
    labeled, names = np.any([face.label.supervised_mask for face in faces], axis=0), faces[0].label.schema.names
    if missing := [names[index] for index in indices if not labeled[index]]:
        raise PupilmarkError(
            f"no training face labels {', '.join(missing)}; add a dataset that does, "
            "or start from --init WEIGHTS that have them"
        )


def refit_priors(
    network: MarginalNetwork, faces: Sequence[StoredFace], get_crop: Callable[[StoredFace], Crop], rng: Generator
) -> None:
    """Fit Gaussian priors to `faces`, in which the template stands for each point that a face does not label."""
    template, pixels = get_crop_template(network.schema), []
    for index in rng.integers(len(faces), size=_MAX_SAMPLES):
        points = faces[index].label.points
        center, similarity, foreshortening = fit_template(points, network.schema)
        estimate = center + similarity * template + foreshortening * template.conjugate()
        pixels.append(
            network.input_spec.from_image(get_crop(faces[index]), np.where(np.isnan(points), estimate, points))
        )
    set_gaussian_priors(network, np.array(pixels))


def set_gaussian_priors(network: MarginalNetwork, pixels: Points) -> None:
    """Fit one Gaussian per edge to (faces, points) positions in input pixels, which is far quicker than a mixture."""
    if network.spatial:
        cells, edges = pixels / network.spec.stride, network.spatial.edges
        priors = fit_priors(cells, edges, *network.spec.grid, max_order=1, names=network.schema.names)
        network.spatial.set_priors(torch.from_numpy(priors))


def fit_mixture(offsets: Array, max_order: int) -> GaussianMixture:
    """Fit (n, 2) offsets with the order midway between the best by AIC and the best by BIC."""
    orders = range(1, max(1, min(max_order, len(offsets) // _SAMPLES_PER_COMPONENT)) + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # an excessive order may not converge, and is not selected
        fits = [GaussianMixture(order, random_state=0).fit(offsets) for order in orders]
    by_aic = np.argmin([fit.aic(offsets) for fit in fits])
    by_bic = np.argmin([fit.bic(offsets) for fit in fits])
    return fits[(by_aic + by_bic + 1) // 2]


def fit_priors(
    cells: Points, edges: list[Edge], height: int, width: int, max_order: int, names: Sequence[str] = NAMES
) -> Array:
    """Fit (edges, 2 * height - 1, 2 * width - 1) priors to (faces, points) positions in cells, NaN where unknown."""
    grid = np.stack(np.meshgrid(np.arange(1 - width, width), np.arange(1 - height, height)), axis=-1)
    priors: dict[Edge, Array] = {}
    for target, source in edges:
        if (source, target) in priors:
            priors[target, source] = priors[source, target][::-1, ::-1]
            continue
        offsets = cells[:, target] - cells[:, source]
        offsets = offsets[np.isfinite(offsets)][:_MAX_SAMPLES]
        if len(offsets) < 2:
            raise PupilmarkError(
                f"no face labels both {names[target]} and {names[source]}, so their prior cannot be fitted; "
                "add a dataset that has both, or start from existing weights with --init"
            )
        xy = points_to_xy(offsets)
        if max_order == 1:
            components = np.ones(1), xy.mean(axis=0)[None], np.cov(xy.T)[None]
        else:
            mixture = fit_mixture(xy, max_order)
            components = mixture.weights_, mixture.means_, mixture.covariances_
        priors[target, source] = _rasterize(*components, grid)
    return np.stack([priors[edge] for edge in edges])


def _rasterize(weights: Array, means: Array, covariances: Array, grid: Array) -> Array:
    covariances = covariances + _CELL_VARIANCE * np.eye(2)
    deviations = grid[:, :, None] - means
    exponents = np.einsum("yxka,kab,yxkb->yxk", deviations, np.linalg.inv(covariances), deviations)
    density = np.exp(-exponents / 2) @ (weights / np.sqrt(np.linalg.det(covariances)))
    return density / density.sum()
