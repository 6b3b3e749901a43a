"""Finds and fits the iris's outer edge, the limbus, which is the only evidence of an eye's scale.

The network outputs an iris even where the image shows none. So its ellipse only starts a search: a Hough transform over
radius and center, in which each ray votes for its dark-to-light edges. The best outline is then fitted as the pupil is.
Steps are differences of log intensity, so they do not depend on exposure.
"""

import cmath
import math
from typing import NamedTuple

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.inference.edge_fit import BLACK_LEVEL, RAY_COUNT, Patch, deform_ellipse, measure_rays, solve_harmonics

# The search starts at the pupil's center and shape, moved halfway to the network's iris but no farther than these.
_MAX_INITIAL_SHIFT_IRISES, _MAX_INITIAL_FLATTENING_CHANGE = 0.04, 0.05
# Rays are sampled at radii exp(bin * _BIN_WIDTH), in radii of the initial ellipse.
_SEARCH_RAY_COUNT, _BIN_WIDTH = 2 * RAY_COUNT, 0.03
_FIRST_BIN, _LAST_BIN = -19, 26
# The network underestimates a faint iris far more than it overestimates one.
_FIRST_CANDIDATE_BIN, _LAST_CANDIDATE_BIN = -6, 20
_MAX_CENTER_SHIFT_BINS = 4
_MIN_PATCH_DIAMETER_PX = 40
_MAX_PUPIL_RATIO = 0.82
# An edge gets half a vote at this step, or at this multiple of the noise, whichever is larger.
_HALF_VOTE_STEP, _HALF_VOTE_NOISE_RATIO = 0.025, 3.0
# An enclosing edge needs this multiple of that step, which exceeds the iris's own texture.
_ENCLOSURE_STEP_RATIO = 2.5
# This many bins inside the limbus, the log intensity is within about this of the iris's median.
_INNER_OFFSET_BINS, _MAX_IRIS_LOG_DEVIATION = 4, 0.55
# The outlines with the most votes are ranked again, with this weight on their support.
_FINALIST_COUNT, _SUPPORT_WEIGHT = 48, 3
# A faint ring with no eyelid near it is the collarette, inside the iris. An eyelid is a step that is this many times
# the ring's, at most this many bins outside it, on this fraction of the rays.
_MAX_COLLARETTE_STEP, _LID_STEP_RATIO, _MAX_LID_DISTANCE_BINS, _MIN_LID_FRACTION = 0.15, 2.0, 5, 0.2
# The logit that an outline is the limbus: a slope and a midpoint in its support, less a penalty that is full where the
# network is unsure, or differs by this log ratio.
_SUPPORT_SLOPE, _SUPPORT_MIDPOINT, _DOUBT_PENALTY, _MAX_LOG_DISAGREEMENT = 30, 0.08, 2.5, 0.3
# A further penalty grows with each of the network's own expected errors, beyond the tolerated, by which it differs.
_TOLERATED_ERROR_COUNT, _CONFLICT_SLOPE, _MAX_CONFLICT_PENALTY, _MAX_IRIS_CONFIDENCE = 2, 6, 9, 0.97

_RAY_HALF_LENGTH_RADII, _MIN_RAY_HALF_LENGTH_PX = 0.15, 2.2
# Expected errors in ray half-lengths: of an artifact-free ray, added per edge step of artifact, and of the search's
# five harmonics. Two lateral arcs hardly constrain the flattening, so its prior is narrow.
_CLEAN_RAY_ERROR, _ARTIFACT_ERROR = 0.12, 0.5
_PRIOR_PRECISION = np.diag(np.array([0.5, 0.3, 0.3, 0.07, 0.07]) ** -2).ravel()
# People label a soft limbus inside its half-intensity outline, by this much. Below this diffuseness, by less.
_LABEL_INSET_RADII, _SOFT_DIFFUSENESS = 0.008, 0.06

_RADII = np.exp(_BIN_WIDTH * np.arange(_FIRST_BIN, _LAST_BIN + 1))
_DIRECTIONS = np.exp(2j * np.pi * np.arange(_SEARCH_RAY_COUNT) / _SEARCH_RAY_COUNT)
_POLAR_POINTS = np.outer(_DIRECTIONS, _RADII).ravel()
_POLAR_GRID = np.vstack(
    [_POLAR_POINTS.real, _POLAR_POINTS.imag, np.outer([0, 0, 1], np.ones(len(_POLAR_POINTS)))], dtype=np.float32
)
_SIZE_INDICES = np.arange(_LAST_CANDIDATE_BIN - _FIRST_CANDIDATE_BIN + 1)
_SHIFT_RANGE = range(-_MAX_CENTER_SHIFT_BINS, _MAX_CENTER_SHIFT_BINS + 1)
_CENTER_SHIFTS = np.array(
    [complex(x, y) for x in _SHIFT_RANGE for y in _SHIFT_RANGE if math.hypot(x, y) < _MAX_CENTER_SHIFT_BINS + 0.2]
)
# (shifts, rays): how many bins each shift of the center moves the outline along each ray.
_BIN_SHIFTS = np.rint(np.outer(_CENTER_SHIFTS, _DIRECTIONS.conjugate()).real).astype(int)
# (rays,): the flat indices of the smallest unshifted outline in a (rays, radii) map.
_RAY_STARTS = np.arange(_SEARCH_RAY_COUNT) * len(_RADII) + _FIRST_CANDIDATE_BIN - _FIRST_BIN
# The Hough transform is one product: (shifts, rays * bin shifts) by (rays * bin shifts, sizes).
_HOUGH_MATRIX = (_BIN_SHIFTS[..., None] == _SHIFT_RANGE).reshape(len(_CENTER_SHIFTS), -1).astype(np.float32)
_HOUGH_INDICES = np.add.outer(_RAY_STARTS, _SHIFT_RANGE).reshape(-1, 1) + _SIZE_INDICES

_STEP_KERNEL = np.array([-0.25, -0.5, -0.25, 0, 0.25, 0.5, 0.25], np.float32)
_SMOOTHING_KERNEL = np.array([0.25, 0.5, 0.25], np.float32)
_VOTE_KERNEL = np.array([[0.2, 0.8, 1, 0.8, 0.2]], np.float32)
_PEAK_WINDOW, _STEP_FOOTPRINT = np.ones((1, 7), np.uint8), np.ones((3, 9), np.uint8)


class IrisFit(NamedTuple):
    ellipse: Ellipse
    probability: float
    """The probability that `ellipse` is the limbus."""
    error: float
    """The standard error of the log diameter."""


class _EdgeMaps(NamedTuple):
    """Each array is (rays, radii)."""

    steps: Array
    largest_steps: Array
    """The largest absolute step between the pupil and each sample."""
    votes: Array
    """From 0 to 1, for a limbus at each sample."""
    enclosure: Array
    """From 0 to 1: whether the ray has met any edge by each sample."""


def fit_iris_edge(image: Pixels, channel: int, pupil: Ellipse, iris: Ellipse, iris_confidence: float) -> IrisFit:
    """Search for the limbus around `pupil`, starting from the network's `iris`. All are in pixels of `image`."""
    initial = Ellipse(
        _move_halfway(pupil.center, iris.center, _MAX_INITIAL_SHIFT_IRISES * iris.major),
        iris.major,
        _move_halfway(pupil.flattening, iris.flattening, _MAX_INITIAL_FLATTENING_CHANGE),
    )
    radius, max_step = iris.major / 2 * _RADII.item(-1), iris.major / _MIN_PATCH_DIAMETER_PX
    patch = Patch.extract(image, channel, initial.center, radius, max_step)
    pupil_offset = complex(initial.to_unit_circle(np.array(pupil.center)))
    start_radii = pupil.major / (_MAX_PUPIL_RATIO * iris.major) + (_DIRECTIONS * pupil_offset.conjugate()).real
    maps = _compute_edge_maps(patch.sample(initial, 0, _POLAR_GRID).reshape(_SEARCH_RAY_COUNT, -1), start_radii)
    outline, indices, support = _search_outline(maps, initial)
    ray_votes = maps.votes.take(indices)
    ellipse, error = _refine_outline(patch, outline, ray_votes[::2])
    if _is_collarette(maps, indices, ray_votes):
        return IrisFit(ellipse, 0.0, error)
    penalty = _compute_network_penalty(abs(math.log(ellipse.major / iris.major)), iris_confidence)
    logit = _SUPPORT_SLOPE * (support - _SUPPORT_MIDPOINT) - penalty
    return IrisFit(ellipse, 1 / (1 + math.exp(-logit)), error)


def _compute_edge_maps(levels: Array, start_radii: Array) -> _EdgeMaps:
    """`levels` is (rays, radii) intensities. Within the (rays,) `start_radii`, a ray is too near the pupil's edge."""
    first_column = min(int(_RADII.searchsorted(start_radii.max())), len(_RADII) - len(_STEP_KERNEL))
    log_levels = cv2.log(levels + BLACK_LEVEL)
    steps = cv2.sepFilter2D(log_levels, -1, _STEP_KERNEL, _SMOOTHING_KERNEL, borderType=cv2.BORDER_REPLICATE)
    is_peak = steps >= cv2.dilate(steps, _PEAK_WINDOW)
    is_in_image = cv2.dilate(levels, _STEP_FOOTPRINT) < 256
    steps *= is_in_image & (start_radii[:, None] < _RADII)
    iris_columns = slice(first_column, max(first_column + 3, _FIRST_CANDIDATE_BIN - _FIRST_BIN))
    noise = _get_median(np.abs(steps[1:, iris_columns] - steps[:-1, iris_columns]))
    half_vote_step = max(_HALF_VOTE_STEP, _HALF_VOTE_NOISE_RATIO * noise)

    largest_steps = np.maximum.accumulate(np.abs(steps), axis=1)
    enclosure = np.square(largest_steps)
    enclosure /= enclosure + (_ENCLOSURE_STEP_RATIO * half_vote_step) ** 2
    enclosure[:, :-1] = enclosure[:, 1:]

    # The limbus is the first strong edge on its ray, with the iris just inside it. Lashes and lid creases are not.
    squares = np.square(np.maximum(steps, 0))
    votes = is_peak * squares / (np.maximum.accumulate(squares, axis=1) + half_vote_step**2)
    deviations = (log_levels - _get_median(log_levels[:, iris_columns])) / _MAX_IRIS_LOG_DEVIATION
    votes[:, _INNER_OFFSET_BINS:] /= 1 + np.square(np.square(deviations[:, :-_INNER_OFFSET_BINS]))
    return _EdgeMaps(steps, largest_steps, cv2.filter2D(votes, -1, _VOTE_KERNEL), enclosure)


def _search_outline(maps: _EdgeMaps, initial: Ellipse) -> tuple[Ellipse, Array, float]:
    """Return the best outline, its (rays,) flat indices in `maps`, and its support from 0 to 1.

    A circle between the two eyelids gets votes too, but the iris continues past its sides, so enclosure also counts.
    """
    scores = _HOUGH_MATRIX.dot((maps.votes + maps.enclosure).take(_HOUGH_INDICES))
    finalists = scores.ravel().argpartition(-_FINALIST_COUNT)[-_FINALIST_COUNT:]
    shift_indices, size_indices = np.divmod(finalists, len(_SIZE_INDICES))
    indices = _BIN_SHIFTS[shift_indices] + _RAY_STARTS + size_indices[:, None]
    votes = maps.votes.take(indices)
    # One arc does not determine a diameter, so a ray counts only as much as the opposite one.
    supports = np.minimum(votes[:, :RAY_COUNT], votes[:, RAY_COUNT:]).sum(axis=1)
    best = int((scores.take(finalists) + _SUPPORT_WEIGHT * supports).argmax())

    major = initial.major * math.exp((size_indices.item(best) + _FIRST_CANDIDATE_BIN) * _BIN_WIDTH)
    shift = _CENTER_SHIFTS.item(shift_indices.item(best)) * _BIN_WIDTH * major / 2
    shift = complex(shift.real, shift.imag * initial.minor / initial.major) * cmath.rect(1, initial.radians)
    return Ellipse(initial.center + shift, major, initial.flattening), indices[best], supports.item(best) / RAY_COUNT


def _refine_outline(patch: Patch, outline: Ellipse, ray_votes: Array) -> tuple[Ellipse, float]:
    """Return the ellipse fitted along the rays that voted for `outline`, and the standard error of its log diameter."""
    half_length = max(_RAY_HALF_LENGTH_RADII, 2 * _MIN_RAY_HALF_LENGTH_PX / outline.major)
    rays = measure_rays([patch], [outline], [half_length])
    steps = rays.levels[:, 1]
    errors = rays.excess_variation / np.maximum(steps, 1) * _ARTIFACT_ERROR + _CLEAN_RAY_ERROR
    variances = np.square(errors / (ray_votes * (steps > 0) + 1e-6))
    # The second fit discounts rays on an eyelid that passes near the outline.
    _, residuals, _ = solve_harmonics(rays.offsets, variances, _PRIOR_PRECISION)
    amplitudes, _, precisions = solve_harmonics(rays.offsets, variances + residuals**2, _PRIOR_PRECISION)
    error = half_length * math.sqrt(cv2.invert(precisions[0])[1].item(0))
    diffuseness = float(
        ((rays.levels[:, 2] / np.maximum(steps, 1)).clip(0, 0.5) / variances).sum() / (1 / variances).sum()
    )
    amplitudes[0, 0] -= _LABEL_INSET_RADII * min(diffuseness / _SOFT_DIFFUSENESS, 1) / half_length
    return deform_ellipse(outline, amplitudes[0].tolist(), half_length), error


def _is_collarette(maps: _EdgeMaps, indices: Array, ray_votes: Array) -> bool:
    step = float(maps.steps.take(indices).dot(ray_votes)) / (float(ray_votes.sum()) + 1e-6)
    if step > _MAX_COLLARETTE_STEP:
        return False
    last_indices = _RAY_STARTS + (_LAST_BIN - _FIRST_CANDIDATE_BIN)
    largest_steps = maps.largest_steps.take(np.minimum(indices + _MAX_LID_DISTANCE_BINS, last_indices))
    return bool((largest_steps > _LID_STEP_RATIO * step).mean() < _MIN_LID_FRACTION)


def _compute_network_penalty(log_disagreement: float, iris_confidence: float) -> float:
    """Return the logit that the network's iris, `log_disagreement` from the fit's diameter, takes from the fit."""
    doubt = min(max(log_disagreement / _MAX_LOG_DISAGREEMENT, 1 - iris_confidence), 1)
    # The network's confidence is 1 - exp(-0.1 / b), for a Laplace error of scale b in the log diameter.
    error_count = log_disagreement * -math.log(1 - min(iris_confidence, _MAX_IRIS_CONFIDENCE)) / 0.1
    conflict = min(max(error_count - _TOLERATED_ERROR_COUNT, 0) * _CONFLICT_SLOPE, _MAX_CONFLICT_PENALTY)
    return _DOUBT_PENALTY * doubt + conflict


def _move_halfway(start: complex, end: complex, max_distance: float) -> complex:
    step = (end - start) / 2
    return start + step * min(1, max_distance / abs(step)) if step else start


def _get_median(values: Array) -> float:
    """Return the upper median, at a fraction of the cost of `np.median`."""
    return float(np.partition(values, values.size // 2, axis=None)[values.size // 2])
