"""Multi-face tracking, which keeps each id assigned to one person."""

import math
from collections.abc import Sequence
from itertools import count

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.thumbnail import Thumbnail
from pupilmark.inference.face_detector import (
    TRACKING_CROP_TOLERANCE,
    SingleStageDetector,
    TwoStageDetector,
    overlaps_any,
    overlaps_crop,
)
from pupilmark.inference.landmark_predictor import LandmarkPrediction
from pupilmark.inference.tasks import Task, gather_tasks
from pupilmark.tracking.appearance import Appearance, SceneSnapshot
from pupilmark.tracking.track import MIN_SIMILARITY, TENTATIVE_DURATION_S, UNREPORTED_ID, Track
from pupilmark.tracking.video_search import VideoSearch

_LOST_TRACK_TIMEOUT_S = 2.0
_MAX_LOST_TRACKS = 256
# Faces beyond `max_faces` are tracked while a track is lost, so that the search does not verify them repeatedly.
_MAX_UNREPORTED_TRACKS = 8
_SNAPSHOT_INTERVAL_S = 0.25
# The maximum distance between a lost face's last position and its reappearance, in crop sides.
_RETURN_RADIUS, _RETURN_RADIUS_PER_SECOND = 1.5, 4.0
# A face that emerges from behind an occluder at first matches its history only partly. The distance is in crop sides.
_MIN_TENTATIVE_SIMILARITY, _MAX_EMERGING_DISTANCE, _MAX_EMERGING_S = 0.35, 1.0, 0.8
# A similarity penalty per crop side of distance, so that the nearer track wins a close match.
_SIMILARITY_PER_SIDE = 0.3


class SingleStageTracker:
    """Tracks with a `SingleStageDetector`. Its input crop is the same in every frame, so this only smooths."""

    def __init__(self, face_detector: SingleStageDetector, box: Crop | None, smooth: bool) -> None:
        self._face_detector, self._box, self._smooth = face_detector, box, smooth
        self._track: Track | None = None

    def update(self, frame: Pixels, time_s: float) -> Task[list[Track]]:
        for prediction in (yield from self._face_detector.detect(frame, self._box)):
            self._track = self._track or Track(prediction, time_s, track_id=0)
            self._track.update(prediction, time_s, self._smooth)
            return [self._track]
        return []


class Tracker:
    """Tracks faces from their previous landmarks, searches for new faces, and reidentifies lost ones."""

    def __init__(self, face_detector: TwoStageDetector, max_faces: int, box: Crop | None, smooth: bool) -> None:
        self._face_detector, self._box, self._smooth = face_detector, box, smooth
        self._max_faces = 1 if box else max_faces
        self._tracks: list[Track] = []
        self._lost_tracks: list[Track] = []
        self._ids = count()
        self._search: VideoSearch | None = None
        self._snapshot_time_s = -math.inf

    def update(self, frame: Pixels, time_s: float) -> Task[list[Track]]:
        """Process the next frame, and return the tracks to report in descending order of `salience`."""
        previous_tracks = self._tracks
        if self._search and self._search.frame_size != frame.shape[:2]:
            self._search = None
        search = self._search if self._lost_tracks or len(previous_tracks) < self._max_faces else None
        if search:
            # The tiles go first, so that their proposals share the tracked faces' run of the landmark network.
            known = [track.prediction for track in previous_tracks]
            yield from search.search_tiles(frame, known, self._list_lost_crops())
            yield from gather_tasks([self._update_tracks(frame, time_s), search.prefetch_checks(frame, known)])
            if self._lost_tracks and self._lost_tracks[-1] in previous_tracks:
                yield from search.search_lost_face(frame, self._list_lost_crops()[-1])
        else:
            yield from self._update_tracks(frame, time_s)
        reported = self._tracks
        if (
            self._lost_tracks
            or not len(previous_tracks) == len(reported) == self._max_faces
            or reported[-1].id == UNREPORTED_ID
        ):
            self._lost_tracks = [lost for lost in self._lost_tracks if time_s - lost.time_s <= _LOST_TRACK_TIMEOUT_S][
                -_MAX_LOST_TRACKS:
            ]
            yield from self._add_tracks(frame, time_s, has_searched_tiles=bool(search))
            tentative_tracks = self._restore_ids(time_s)
            reported = self._select_reported(tentative_tracks)
        if time_s - self._snapshot_time_s >= _SNAPSHOT_INTERVAL_S and reported:
            self._take_snapshot(frame, time_s, reported)
        return sorted(reported, key=lambda track: -track.prediction.salience) if len(reported) > 1 else reported

    def _update_tracks(self, frame: Pixels, time_s: float) -> Task[None]:
        tracks, face_detector = self._tracks, self._face_detector
        initial = yield from face_detector.predict(frame, [track.predict_crop() for track in tracks], skip_rows=True)
        predictions: Sequence[LandmarkPrediction | None] = initial
        if not all(map(face_detector.is_tracked_accurately, initial)):  # the usual frame then creates no more tasks
            predictions = yield from gather_tasks(
                [face_detector.refine_prediction(frame, prediction, TRACKING_CROP_TOLERANCE) for prediction in initial]
            )
        pairs = [
            (track, prediction)
            for track, prediction in zip(tracks, predictions, strict=True)
            if prediction and track.is_same_person(prediction, time_s)
        ]
        if len(pairs) > 1:
            pairs = _resolve_collisions(pairs)
        for track, prediction in pairs:
            track.update(prediction, time_s, self._smooth)
        if len(pairs) < len(tracks):
            self._tracks = [track for track, _ in pairs]
            self._lost_tracks += [track for track in tracks if track not in self._tracks and track.id != UNREPORTED_ID]

    def _list_lost_crops(self) -> list[Crop]:
        return [track.prediction.predicted_crop for track in self._lost_tracks]

    def _add_tracks(self, frame: Pixels, time_s: float, has_searched_tiles: bool) -> Task[None]:
        known = [track.prediction for track in self._tracks]
        max_count = max(self._max_faces - len(known), _MAX_UNREPORTED_TRACKS if self._lost_tracks else 0)
        if not max_count:
            return
        if self._box:
            predictions = [
                prediction
                for prediction in (yield from self._face_detector.find_in_box(frame, self._box))
                if not overlaps_any(prediction.predicted_crop, known)
            ]
        elif self._search:
            if not has_searched_tiles:
                yield from self._search.search_tiles(frame, known, self._list_lost_crops())
            predictions = yield from self._search.find_faces(frame, max_count, known)
        else:
            self._search = VideoSearch(self._face_detector, frame)
            predictions = yield from self._face_detector.find_faces(
                frame, self._face_detector.get_search_levels(frame), max_count, known
            )

        # A snapshot is consulted only to distinguish a lost face from its neighbors.
        scenes = {lost.scene.time_s: lost.scene for lost in self._lost_tracks if lost.scene}
        for prediction in predictions:
            track = Track(prediction, time_s)
            visible_times_s = [
                scene.time_s
                for scene in scenes.values()
                if scene.shows_untracked_face(frame, prediction.predicted_crop)
            ]
            track.start_s = min(visible_times_s, default=time_s)
            self._tracks.append(track)

    def _restore_ids(self, time_s: float) -> list[Track]:
        """Assign the ids of lost tracks to matching faces. Return the tentative tracks, which may match later."""
        matches, tentative_tracks = [], []
        for lost in self._lost_tracks:
            last_crop = lost.prediction.predicted_crop
            for track in self._tracks:
                if _were_visible_together(track, lost):
                    continue
                distance = abs(track.prediction.predicted_crop.center - last_crop.center) / abs(last_crop.side)
                if distance > _RETURN_RADIUS + _RETURN_RADIUS_PER_SECOND * (time_s - lost.time_s):
                    continue
                similarity = lost.compute_similarity(track.appearance)
                if similarity >= MIN_SIMILARITY:
                    matches.append((similarity - _SIMILARITY_PER_SIDE * distance, track, lost))
                elif track.id == UNREPORTED_ID and self._may_be_emerging(track, lost, time_s):
                    if is_occluded := lost.is_occluded(track.prediction):
                        track.tentative_until_s = time_s + TENTATIVE_DURATION_S
                    if is_occluded or (similarity >= _MIN_TENTATIVE_SIMILARITY and time_s < track.tentative_until_s):
                        tentative_tracks.append(track)
        for _, track, lost in sorted(matches, key=lambda match: -match[0]):
            if lost in self._lost_tracks and not _were_visible_together(track, lost):
                self._lost_tracks.remove(lost)
                track.id, track.start_s, track.history, track.scene = lost.id, lost.start_s, lost.history, lost.scene
        return tentative_tracks

    def _may_be_emerging(self, track: Track, lost: Track, time_s: float) -> bool:
        """Return whether `track` just appeared near the last position of `lost`, or near a face that may occlude it."""
        crop = track.prediction.predicted_crop
        return time_s - track.start_s < _MAX_EMERGING_S and any(
            abs(crop.center - other.prediction.predicted_crop.center)
            < _MAX_EMERGING_DISTANCE * abs(other.prediction.predicted_crop.side)
            for other in (lost, *self._tracks)
            if other is not track
        )

    def _select_reported(self, tentative_tracks: list[Track]) -> list[Track]:
        """Return up to `max_faces` tracks, oldest ids first, and assign ids to the new ones.

        A lost track's slot is reserved: a face that was visible at the same time cannot take it.
        """
        self._tracks.sort(key=lambda track: (track.id == UNREPORTED_ID, track.id, -track.prediction.salience))
        reported: list[Track] = []
        for track in self._tracks:
            if len(reported) == self._max_faces:
                break
            if track.id == UNREPORTED_ID:
                reserved_count = sum(_were_visible_together(track, lost) for lost in self._lost_tracks)
                if track in tentative_tracks or len(reported) + reserved_count >= self._max_faces:
                    continue
                track.id, self._snapshot_time_s = next(self._ids), -math.inf
            reported.append(track)
        unreported_tracks = [track for track in self._tracks if track not in reported] if self._lost_tracks else []
        for track in unreported_tracks:
            track.id = UNREPORTED_ID
        self._tracks = reported + unreported_tracks[:_MAX_UNREPORTED_TRACKS]
        return reported

    def _take_snapshot(self, frame: Pixels, time_s: float, reported: list[Track]) -> None:
        crops = [track.prediction.predicted_crop for track in reported]
        scene, self._snapshot_time_s = (
            SceneSnapshot(Thumbnail.from_frame(frame), frame.shape[:2], crops, time_s),
            time_s,
        )
        for track in reported:
            track.scene = scene
            track.history.append(track.appearance)


def _were_visible_together(track: Track, lost: Track) -> bool:
    """Return whether the tracks overlap in time, in which case they are different people however similar they are."""
    return track.start_s <= lost.time_s


def _resolve_collisions(pairs: list[tuple[Track, LandmarkPrediction]]) -> list[tuple[Track, LandmarkPrediction]]:
    """Where several tracks have converged on one face, keep the one that it matches best."""

    def compute_match_score(pair: tuple[Track, LandmarkPrediction]) -> float:
        track, prediction = pair
        similarity = Appearance(prediction).compute_similarity(track.history)
        return similarity - _SIMILARITY_PER_SIDE * track.compute_deviation(prediction)

    kept: list[tuple[Track, LandmarkPrediction]] = []
    for pair in pairs:
        crop = pair[1].predicted_crop
        overlapping = [other for other in kept if overlaps_crop(crop, other[1].predicted_crop)]
        if not overlapping:
            kept.append(pair)
        elif compute_match_score(pair) > max(map(compute_match_score, overlapping)):
            kept = [*(other for other in kept if not overlaps_crop(crop, other[1].predicted_crop)), pair]
    return kept
