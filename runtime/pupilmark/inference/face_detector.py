"""Face detection in one image: the search network proposes crops, and the landmark network verifies them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.pyramid import ImagePyramid
from pupilmark.inference.landmark_predictor import DEFAULT_MIN_SCORE, LandmarkPrediction, LandmarkPredictor
from pupilmark.inference.proposals import Proposal, get_search_levels, run_search
from pupilmark.inference.tasks import Task, gather_tasks

if TYPE_CHECKING:
    from pupilmark.backends.base import Runner

# The distance from the predicted crop, in crop sides, at which refinement stops. A tracked face gets the corrected crop
# in the next frame.
TRACKING_CROP_TOLERANCE = 0.06
# At the tracking tolerance, a still's landmarks can lie 2% of the pupil distance from their converged positions.
_DETECTION_CROP_TOLERANCE = 0.015
# A new face is final after one pass if it is within this tolerance, and has this face probability and this confidence
# at every landmark. Further passes move such validation faces by 1% of the pupil distance, and at most 2%.
_SINGLE_PASS_CROP_TOLERANCE, _SINGLE_PASS_FACE_PROBABILITY, _SINGLE_PASS_CONFIDENCE = 0.09, 0.999, 0.85
_MAX_PASSES = 4
_EARLY_REJECT_SCORE_RATIO = 0.1
_MIN_CROP_PX = 8
# A search tests thousands of positions, so a new face needs more evidence than a tracked one.
_NEW_FACE_ODDS_FACTOR = 100
# Faces rolled by over 60 degrees are rare, and face-like textures occur at every roll, so these need more again.
_ROLLED_FACE_ODDS_FACTOR, _MIN_UPRIGHT_COSINE = 10, 0.5
# Logistic regression of "mean error within 10%" on the mean landmark confidence, on validation faces.
_SUCCESS_SLOPE, _SUCCESS_MIDPOINT = 15.8, 0.72
_FRAME_HEIGHT_IN_BOXES = 2.0  # approximately the scale at which `frame` models are trained


class SingleStageDetector(LandmarkPredictor):
    """Runs a model that has no search network once, on the whole image or a box. It detects at most one face."""

    def detect(self, image: Pixels, box: Crop | None, count: int = 1) -> Task[list[LandmarkPrediction]]:
        input_spec = self.landmarks.input_spec
        if box and input_spec.traits.takes_full_image:
            box = box.transform(factor=_FRAME_HEIGHT_IN_BOXES * input_spec.size / input_spec.height)
        elif not box:
            box = (
                Crop.from_box(0, 0, *image.shape[1::-1])
                if input_spec.traits.needs_box
                else input_spec.get_full_image_crop(image.shape)
            )
        predictions = yield from self.predict(image, [box])
        return [
            prediction
            for prediction in predictions
            if prediction.score >= self.min_score and prediction.predicted_crop.side
        ]


class TwoStageDetector(LandmarkPredictor):
    """Detects faces with a search network, and refines and verifies them with the landmark network."""

    def __init__(self, landmarks: "Runner", search: "Runner", min_score: float = DEFAULT_MIN_SCORE) -> None:
        super().__init__(landmarks, min_score)
        self.search = search

    def detect(self, image: Pixels, box: Crop | None, count: int = 1) -> Task[list[LandmarkPrediction]]:
        if box:
            return self.find_in_box(image, box)
        return self.find_faces(image, self.get_search_levels(image), count)

    def compute_score(self, prediction: LandmarkPrediction) -> float:
        """Return the face probability times the probability that the mean landmark error is within 10%."""
        confidence = prediction.confidence.tolist()
        return prediction.score / (
            1 + math.exp(_SUCCESS_SLOPE * (_SUCCESS_MIDPOINT - sum(confidence) / len(confidence)))
        )

    def refine_crop(self, image: Pixels | ImagePyramid, crop: Crop) -> Task[LandmarkPrediction | None]:
        """Run the network on `crop`, and return the result of `refine_new_face`."""
        (initial_prediction,) = yield from self.predict(image, [crop])
        return (yield from self.refine_new_face(image, initial_prediction))

    def refine_new_face(
        self, image: Pixels | ImagePyramid, prediction: LandmarkPrediction
    ) -> Task[LandmarkPrediction | None]:
        """Call `refine_prediction` for a face's first pass, with a wide tolerance if that pass is confident."""
        is_confident = (
            prediction.score >= _SINGLE_PASS_FACE_PROBABILITY
            and min(prediction.confidence.tolist()) >= _SINGLE_PASS_CONFIDENCE
            and not self.should_reject_early(prediction)
            and prediction.crop_error < _SINGLE_PASS_CROP_TOLERANCE
        )
        tolerance = _SINGLE_PASS_CROP_TOLERANCE if is_confident else _DETECTION_CROP_TOLERANCE
        return self.refine_prediction(image, prediction, tolerance)

    def is_tracked_accurately(self, prediction: LandmarkPrediction) -> bool:
        """Return whether `refine_prediction`, at the tracking tolerance, would return `prediction` itself."""
        return (
            prediction.score >= self.min_score
            and abs(prediction.predicted_crop.side) >= _MIN_CROP_PX
            and prediction.crop_error < TRACKING_CROP_TOLERANCE
        )

    def refine_prediction(
        self, image: Pixels | ImagePyramid, prediction: LandmarkPrediction, tolerance: float
    ) -> Task[LandmarkPrediction | None]:
        """Rerun the network on the predicted crop until it moves by less than `tolerance`, in crop sides.

        Returns None if the face score is below `min_score`.
        """
        for remaining_pass_count in reversed(range(_MAX_PASSES)):
            if self.should_reject_early(prediction):
                return None
            if not remaining_pass_count or prediction.crop_error < tolerance:
                break
            (prediction,) = yield from self.predict(image, [prediction.predicted_crop])
        return prediction if prediction.score >= self.min_score else None

    def should_reject_early(self, prediction: LandmarkPrediction) -> bool:
        """Return whether the score or the crop of `prediction` is too small for refinement to yield a face."""
        min_score = self.min_score * _EARLY_REJECT_SCORE_RATIO
        return prediction.score < min_score or abs(prediction.predicted_crop.side) < _MIN_CROP_PX

    def get_search_levels(self, image: Pixels) -> list[list[Crop]]:
        return get_search_levels(image.shape[0], image.shape[1], self.search.input_spec.size)

    def propose_crops(self, tiles: Sequence[Crop], extract_tile: Callable[[Crop, int], Pixels]) -> Task[list[Proposal]]:
        """Return the proposals of `run_search`, converted to the crops of the landmark network's schema."""
        proposals = yield from run_search(self.search, tiles, extract_tile)
        return [Proposal(crop.to_schema_crop(self.landmarks.schema), score) for crop, score in proposals]

    def find_faces(
        self, image: Pixels, levels: Sequence[Sequence[Crop]], count: int, known: Sequence[LandmarkPrediction] = ()
    ) -> Task[list[LandmarkPrediction]]:
        """Return up to `count` faces that are not in `known`. Searches `levels` in order until `count` are found."""
        found: list[LandmarkPrediction] = []
        pyramid = ImagePyramid(image)
        for level_group in self._group_levels(levels, count):
            tasks = [self.propose_crops(tiles, pyramid.extract) for tiles in level_group]
            proposals = list(chain(*(yield from gather_tasks(tasks))))
            # Candidates are accepted in the same order however many are refined at once, so the result is the same.
            for group in [proposals] if self.landmarks.is_parallel else [[proposal] for proposal in proposals]:
                candidates = [proposal for proposal in group if not overlaps_any(proposal.crop, [*known, *found])]
                predictions = yield from gather_tasks([self.refine_crop(pyramid, crop) for crop, _ in candidates])
                for proposal, prediction in zip(candidates, predictions, strict=True):
                    if prediction and self.is_new_face(proposal, prediction, [*known, *found]):
                        found.append(prediction)
                        if len(found) == count:
                            return found
        return found

    def find_in_box(self, image: Pixels, box: Crop) -> Task[list[LandmarkPrediction]]:
        """Return the face in `box`, if any. Boxes vary in tightness, so the search network's crops are tried first."""
        proposals = yield from self.propose_crops(
            [box.transform(factor=2)], lambda tile, size: tile.extract(image, size)
        )
        for crop in [*(proposal.crop for proposal in proposals), box]:
            prediction = yield from self.refine_crop(image, crop)
            if prediction and abs(prediction.predicted_crop.center - box.center) < abs(box.side) / 2:
                return [prediction]
        return []

    def is_new_face(
        self,
        proposal: Proposal,
        prediction: LandmarkPrediction,
        known: Sequence[LandmarkPrediction],
        odds_factor: float = 1,
    ) -> bool:
        """Return whether `prediction`, the refinement of `proposal`, is a face that is not in `known`."""
        return (
            self.passes_joint_threshold(proposal, prediction, odds_factor)
            and not overlaps_any(proposal.crop, known)
            and not overlaps_any(prediction.predicted_crop, known)
        )

    def passes_joint_threshold(self, proposal: Proposal, prediction: LandmarkPrediction, odds_factor: float) -> bool:
        """Return whether the product of both networks' odds reaches `odds_factor` times this roll's threshold."""
        face_likelihood, background_likelihood = (
            proposal.score * prediction.score,
            (1 - proposal.score) * (1 - prediction.score),
        )
        side = prediction.predicted_crop.side
        factor = _NEW_FACE_ODDS_FACTOR * (
            1 if side.real >= _MIN_UPRIGHT_COSINE * abs(side) else _ROLLED_FACE_ODDS_FACTOR
        )
        return face_likelihood * (1 - self.min_score) >= odds_factor * factor * background_likelihood * self.min_score

    def _group_levels(self, levels: Sequence[Sequence[Crop]], count: int) -> list[Sequence[Sequence[Crop]]]:
        """Return the groups of `levels` that are searched in one request each."""
        if not self.search.is_parallel:
            return [[tiles] for tiles in levels]
        # The first level usually has the one face, and extracting every other tile would double that latency.
        return [levels[:1], levels[1:]] if count == 1 else [levels]


def overlaps_any(crop: Crop, predictions: Iterable[LandmarkPrediction]) -> bool:
    """Return whether `crop` contains the same face as any of `predictions`."""
    return any(overlaps_crop(crop, prediction.predicted_crop) for prediction in predictions)


def overlaps_crop(first: Crop, second: Crop) -> bool:
    """Return whether two crops are close enough to contain the same face."""
    return abs(first.center - second.center) < 0.4 * max(abs(first.side), abs(second.side))
