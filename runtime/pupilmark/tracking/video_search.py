"""Searches a video for new faces, within a fixed number of network runs for each frame."""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.thumbnail import Thumbnail, compute_crop_slices, extract_subsampled
from pupilmark.inference.face_detector import TRACKING_CROP_TOLERANCE, TwoStageDetector, overlaps_any
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.inference.proposals import MIN_SEARCH_FACE_SIDE, Proposal
from pupilmark.inference.tasks import Task, gather_tasks
from pupilmark.tracking.change_detector import ChangeDetector
from pupilmark.tracking.tile_scheduler import TileScheduler

RUNS_PER_FRAME = 4
"""The limit on search tiles plus proposal checks by the landmark network. Runs that confirm a face are not counted."""

_MAX_TILES_PER_FRAME = RUNS_PER_FRAME - 1
_LOST_FACE_TILE_SIDES = 4
_MAX_CHECKS_PER_PROPOSAL = 3
_MAX_QUEUED_FRAMES = 2
# A video tests each texture again and again, with new noise and offsets, and one acceptance starts a track. On
# validation images, this much more evidence gives about the false detections and the recall of a still image.
_REPEATED_SEARCH_ODDS_FACTOR = 3
# A rejected proposal is checked again after this many frames, or when its pixels change or its score rises this much.
_REJECTION_FRAMES, _REJECTION_MAX_CHANGE, _REJECTION_SCORE_MARGIN = 60, 0.15, 0.1
_MAX_DUPLICATE_DISTANCE_SIDES, _MAX_DUPLICATE_ROLL_RADIANS = 0.4, 1.0


@dataclass(slots=True, eq=False)
class _Candidate:
    proposal: Proposal
    crop: Crop
    """The input crop of the next check: the proposal's crop, or the last check's correction of it."""
    frame_index: int
    """The frame in which it was proposed or last checked."""
    odds_factor: float
    """The multiplier of a still image's detection threshold."""
    check_count: int = 0

    def shift(self, offset: complex) -> None:
        self.proposal = self.proposal._replace(crop=Crop(self.proposal.crop.center + offset, self.proposal.crop.side))
        self.crop = Crop(self.crop.center + offset, self.crop.side)

    def suppresses(self, proposal: Proposal) -> bool:
        """Return whether `proposal` is a duplicate: similar position, size and roll, and no clearly higher score."""
        own_crop, other_crop = self.proposal.crop, proposal.crop
        distance = abs(own_crop.center - other_crop.center) + abs(abs(own_crop.side) - abs(other_crop.side))
        is_near = distance < _MAX_DUPLICATE_DISTANCE_SIDES * abs(own_crop.side)
        is_near = is_near and abs(cmath.phase(other_crop.side / own_crop.side)) < _MAX_DUPLICATE_ROLL_RADIANS
        return is_near and proposal.score < self.proposal.score + _REJECTION_SCORE_MARGIN


_CheckResult = tuple[LandmarkPrediction, LandmarkPrediction | None]
"""The prediction on a candidate's crop, and its refinement if both networks scored it as a face."""


class VideoSearch:
    """The search state for frames of one size."""

    def __init__(self, face_detector: TwoStageDetector, first_frame: Pixels) -> None:
        self._face_detector = face_detector
        self.frame_size = first_frame.shape[:2]
        self._thumbnail = thumbnail = Thumbnail.from_frame(first_frame)
        self._change_detector = ChangeDetector(thumbnail.pixels)
        self._scheduler = TileScheduler(
            face_detector.get_search_levels(first_frame),
            thumbnail,
            MIN_SEARCH_FACE_SIDE / face_detector.search.input_spec.size,
        )
        self._queue: list[_Candidate] = []
        self._rejected: list[_Candidate] = []
        self._checks: dict[_Candidate, _CheckResult] = {}
        self._frame_index = self._check_budget = 0

    def search_tiles(self, frame: Pixels, known: Sequence[LandmarkPrediction], lost: Sequence[Crop]) -> Task[None]:
        """Start a frame: queue the proposals of its tiles. `lost` is where missing faces were last seen.

        `known` may be of the previous frame, so that this can run before the landmark network.
        """
        self._frame_index += 1
        self._thumbnail = Thumbnail.from_frame(frame)
        self._observe_changes(self._thumbnail, known)
        tiles = [_get_lost_face_tile(lost[self._frame_index % len(lost)])] if lost else []
        tiles += self._scheduler.select_tiles(_MAX_TILES_PER_FRAME - len(tiles))
        self._check_budget, self._checks = RUNS_PER_FRAME - len(tiles), {}
        yield from self._queue_proposals(frame, tiles, lost)

    def search_lost_face(self, frame: Pixels, crop: Crop) -> Task[None]:
        """Queue the proposals around a face that was lost after this frame's `search_tiles`."""
        return self._queue_proposals(frame, [_get_lost_face_tile(crop)], [crop])

    def prefetch_checks(self, frame: Pixels, known: Sequence[LandmarkPrediction]) -> Task[None]:
        """On a GPU, check all queued candidates at once. `find_faces` uses only the results that its budget allows."""
        if self._face_detector.landmarks.is_parallel:
            candidates = [
                candidate
                for candidate in self._queue
                if candidate not in self._checks and not overlaps_any(candidate.crop, known)
            ]
            results = yield from gather_tasks([self._check_candidate(frame, candidate) for candidate in candidates])
            self._checks.update(zip(candidates, results, strict=True))

    def find_faces(
        self, frame: Pixels, max_count: int, known: Sequence[LandmarkPrediction]
    ) -> Task[list[LandmarkPrediction]]:
        """Finish a frame: return up to `max_count` of the queued candidates that are faces, and are not in `known`."""
        yield from self.prefetch_checks(frame, known)
        face_detector = self._face_detector
        found: list[LandmarkPrediction] = []
        # Candidates are popped from the end. The score dominates the size, since the budget may not cover them all.
        self._queue.sort(key=lambda candidate: candidate.proposal.score**4 * abs(candidate.crop.side))
        corrected_candidates = []
        while self._queue and self._check_budget and len(found) < max_count:
            candidate = self._queue.pop()
            if overlaps_any(candidate.crop, [*known, *found]):
                continue
            initial_prediction, prediction = self._checks.get(candidate) or (
                yield from self._check_candidate(frame, candidate)
            )
            candidate.frame_index, candidate.check_count = self._frame_index, candidate.check_count + 1
            if prediction and face_detector.is_new_face(
                candidate.proposal, prediction, [*known, *found], candidate.odds_factor
            ):
                found.append(prediction)
                continue
            self._check_budget -= 1
            if (
                not face_detector.passes_joint_threshold(candidate.proposal, initial_prediction, candidate.odds_factor)
                and not face_detector.should_reject_early(initial_prediction)
                and candidate.check_count < _MAX_CHECKS_PER_PROPOSAL
                and initial_prediction.crop_error >= TRACKING_CROP_TOLERANCE
            ):
                candidate.crop = initial_prediction.predicted_crop
                corrected_candidates.append(candidate)  # checked in the next frame, which saves a launch in this one
            else:
                self._rejected.append(candidate)
        # With no free slot, the queue would be stale when the search resumes.
        self._queue = [] if len(found) == max_count else self._queue + corrected_candidates
        return found

    def _queue_proposals(self, frame: Pixels, tiles: Sequence[Crop], lost: Sequence[Crop]) -> Task[None]:
        extract_tile = partial(extract_subsampled, frame, self._thumbnail)
        for proposal in (yield from self._face_detector.propose_crops(tiles, extract_tile)):
            if not any(candidate.suppresses(proposal) for candidate in (*self._rejected, *self._queue)):
                is_expected = any(abs(proposal.crop.center - crop.center) < abs(crop.side) for crop in lost)
                odds_factor = 1 if is_expected else _REPEATED_SEARCH_ODDS_FACTOR
                self._queue.append(_Candidate(proposal, proposal.crop, self._frame_index, odds_factor))

    def _observe_changes(self, thumbnail: Thumbnail, known: Sequence[LandmarkPrediction]) -> None:
        mask, shift = self._change_detector.update(thumbnail.pixels)
        for prediction in known:
            mask[compute_crop_slices(thumbnail.scale_crop(prediction.predicted_crop), mask.shape)] = 0
        self._scheduler.record_change(mask)
        if shift:
            for candidate in (*self._rejected, *self._queue):
                candidate.shift(shift * thumbnail.stride)

        def is_unchanged(crop: Crop) -> bool:
            region = mask[compute_crop_slices(thumbnail.scale_crop(crop), mask.shape)]
            return bool(cv2.countNonZero(region) < _REJECTION_MAX_CHANGE * region.size)

        self._queue = [
            candidate for candidate in self._queue if self._frame_index - candidate.frame_index <= _MAX_QUEUED_FRAMES
        ]
        self._rejected = [
            candidate
            for candidate in self._rejected
            if self._frame_index - candidate.frame_index <= _REJECTION_FRAMES and is_unchanged(candidate.proposal.crop)
        ]

    def _check_candidate(self, frame: Pixels, candidate: _Candidate) -> Task[_CheckResult]:
        (initial_prediction,) = yield from self._face_detector.predict(frame, [candidate.crop])
        if not self._face_detector.passes_joint_threshold(
            candidate.proposal, initial_prediction, candidate.odds_factor
        ):
            return initial_prediction, None
        return initial_prediction, (yield from self._face_detector.refine_new_face(frame, initial_prediction))


def _get_lost_face_tile(crop: Crop) -> Crop:
    return Crop(crop.center, abs(crop.side) * _LOST_FACE_TILE_SIDES)
