"""Scores a model on labeled faces. The model receives only the image, and a missed face counts as a failure."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from tqdm import tqdm

from pupilmark.arrays import Array, Pixels, Points
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.points import is_inside_image, xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, EYE_OUTLINE_INDICES, PUPIL_INDICES, LandmarkSchema
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.log import log
from pupilmark.utils.tables import Table, format_tables
from pupilmark_bench.evaluation.reliability import Reliability
from pupilmark_dataset import metrics
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.metrics import compute_percentage, compute_percentile
from pupilmark_dataset.pose import estimate_yaw
from pupilmark_dataset.schema_conversion import to_default_points

PUPIL_THRESHOLDS = (2.5, 5.0, 10.0)
PAPER_LANDMARKS = ("left_pupil", "right_pupil", "nose_tip", "mouth_left", "mouth_right")
CURVE_ERRORS = np.linspace(0, 20, 81)
YAW_BIN_EDGES = (0, 15, 30, 45, 90)
_DEFAULT_MAX_FACES = 10

DetectFunction = Callable[[Pixels], list[Points]]


class LandmarkScores(msgspec.Struct):
    """Errors are in % of the interpupillary distance. A percentile that falls on a missed face is infinite."""

    faces: int
    median_error: float
    p90_error: float
    mean_error_of_found: float
    missed_percent: float
    failed_percent: float
    pck_percent: dict[str, float]
    """For each labeled landmark, the percentage of faces with an error of at most 10%."""
    landmark_median_error: dict[str, float]
    landmark_p90_error: dict[str, float]
    worse_pupil_within_percent: dict[str, float] | None
    cumulative_percent: dict[str, list[float]]
    """For "face" and each labeled landmark, the percentage of faces within each error of `curve_errors`."""

    @classmethod
    def from_errors(cls, errors: Array, schema: LandmarkSchema = DEFAULT_SCHEMA) -> "LandmarkScores":
        """Summarize (faces, n) `errors`, which are NaN where unlabeled and infinite for a missed face."""
        face_errors = np.nanmean(errors, axis=1)
        detected = np.isfinite(face_errors)
        columns = {
            name: valid
            for name, column in zip(schema.names, errors.T, strict=True)
            if len(valid := column[~np.isnan(column)])
        }
        worse_pupil = errors[:, schema.pupil_indices].max(axis=1) if schema.pupil_indices else np.empty(0)
        worse_pupil = worse_pupil[~np.isnan(worse_pupil)]
        return cls(
            faces=len(errors),
            median_error=compute_percentile(face_errors, 50),
            p90_error=compute_percentile(face_errors, 90),
            mean_error_of_found=float(face_errors[detected].mean()) if detected.any() else math.inf,
            missed_percent=compute_percentage(~detected),
            failed_percent=compute_percentage(face_errors > metrics.FAILURE_THRESHOLD_PERCENT),
            pck_percent={
                name: compute_percentage(column <= metrics.FAILURE_THRESHOLD_PERCENT)
                for name, column in columns.items()
            },
            landmark_median_error={name: compute_percentile(column, 50) for name, column in columns.items()},
            landmark_p90_error={name: compute_percentile(column, 90) for name, column in columns.items()},
            worse_pupil_within_percent=(
                {f"{limit:g}": compute_percentage(worse_pupil <= limit) for limit in PUPIL_THRESHOLDS}
                if len(worse_pupil)
                else None
            ),
            cumulative_percent={
                name: [round(compute_percentage(column <= limit), 3) for limit in CURVE_ERRORS]
                for name, column in ({"face": face_errors} | columns).items()
            },
        )

    @property
    def row(self) -> list[float]:
        """The values of `SCORE_COLUMNS`."""
        errors = [self.median_error, self.mean_error_of_found, self.p90_error]
        return [self.faces, *errors, self.missed_percent, self.failed_percent]


SCORE_COLUMNS = ["faces", "median error", "mean of found", "90th percentile", "missed %", "failed %"]


class LandmarkAccuracy(LandmarkScores):
    format_version: int
    max_faces: int
    curve_errors: list[float]
    subsets: dict[str, LandmarkScores]
    pupils_by_gaze: Table | None
    by_yaw: dict[str, LandmarkScores] = {}
    """By absolute yaw in degrees, estimated from the labels. Faces with too few labeled points are omitted."""
    reliability: Reliability | None = None
    training_faces: int = 0
    """The number of scored faces that are not in a test split."""
    skipped_faces: int = 0
    """The number of labeled faces with no point to score. They are not counted in `faces`."""
    outer_corner: LandmarkScores | None = None
    """In % of the distance between the outer eye corners, on the faces that label both."""

    def build_tables(self) -> Iterator[Table]:
        title = f"Errors in % of the interpupillary distance, with --max-faces {self.max_faces}; over 10% fails"
        title += f"; training faces among them: {self.training_faces}" if self.training_faces else ""
        rows = [[name, *scores.row] for name, scores in ({"all": self} | self.subsets).items()]
        yield Table(title, ["", *SCORE_COLUMNS], rows, digits=3)
        if self.outer_corner:
            title = "Errors in % of the distance between the outer eye corners"
            yield Table(title, ["", *SCORE_COLUMNS], [["outer corners", *self.outer_corner.row]], digits=3)
        points = [
            [name, self.landmark_median_error[name], self.landmark_p90_error[name], fraction]
            for name, fraction in self.pck_percent.items()
        ]
        yield Table("Each landmark", ["", "median error", "90th percentile", "within 10% (PCKp)"], points)
        limits = [2, 3, 4, 5, 7.5, 10, 20]
        fractions = np.interp(limits, self.curve_errors, self.cumulative_percent["face"]).tolist()
        yield Table("Cumulative error, % of faces", ["within", *map(str, limits)], [["face", *fractions]], digits=1)
        if within := self.worse_pupil_within_percent:
            yield Table(
                "The worse pupil, % of faces", ["within", *within], [["worse pupil", *within.values()]], digits=1
            )
        if self.pupils_by_gaze:
            yield self.pupils_by_gaze
        if self.by_yaw:
            rows = [[name, *scores.row] for name, scores in self.by_yaw.items()]
            yield Table("By yaw in degrees, estimated from the labels", ["", *SCORE_COLUMNS], rows, digits=3)
        if self.reliability:
            yield from self.reliability.build_tables()

    def format_lines(self) -> Iterator[str]:
        return format_tables(self.build_tables())


class Prediction(NamedTuple):
    points: Points
    confidence: Array | None = None
    score: float | None = None


@dataclass(frozen=True)
class FaceMatch:
    label: FaceAnnotation
    points: Points | None
    """Landmarks of the nearest detected face, in image pixels. None if the labeled face was missed."""
    confidence: Array | None = None
    score: float | None = None

    @property
    def errors(self) -> Array:
        return metrics.compute_landmark_errors(self.label, self.points)


def get_default_max_faces(faces: Sequence[FaceAnnotation]) -> int:
    """Return 1 for a dataset that labels only pupils (BioID, with one person per image), and otherwise 10."""
    return (
        1
        if all(face.supervised_mask.nonzero()[0].tolist() == face.schema.pupil_indices for face in faces)
        else _DEFAULT_MAX_FACES
    )


def create_detect_function(landmarker: Landmarker) -> DetectFunction:
    return lambda image: [xy_to_points(face.points) for face in landmarker.detect(image)]


def match_detections(detect: DetectFunction, faces: Sequence[FaceAnnotation]) -> list[FaceMatch]:
    """Match each of `faces` to the nearest result of `detect`, which returns points without probabilities."""
    return _match_predictions(lambda image: [Prediction(points) for points in detect(image)], faces)


def match_landmarker_faces(landmarker: Landmarker, faces: Sequence[FaceAnnotation]) -> list[FaceMatch]:
    """Match each of `faces` to the nearest face that `landmarker` detects, with its confidences and score."""

    def predict(image: Pixels) -> list[Prediction]:
        return [Prediction(xy_to_points(face.points), face.confidence, face.score) for face in landmarker.detect(image)]

    return _match_predictions(predict, faces)


def _match_predictions(
    predict: Callable[[Pixels], list[Prediction]], faces: Sequence[FaceAnnotation]
) -> list[FaceMatch]:
    matches, skipped = [], []
    for path, labels in groupby(tqdm(faces, unit=" faces", leave=False, disable=None), key=lambda face: face.image):
        predictions = predict(image := read_image(path))
        for label in labels:
            if not (label.supervised_mask & is_inside_image(label.points, image.shape)).any():
                skipped.append(label)
                continue
            points = metrics.find_nearest_face(label, [prediction.points for prediction in predictions])
            nearest = next((prediction for prediction in predictions if prediction.points is points), None)
            matches.append(FaceMatch(label, *nearest) if nearest else FaceMatch(label, None))
    report_skipped_faces(skipped, len(faces))
    return matches


def report_skipped_faces(skipped: Sequence[FaceAnnotation], face_count: int) -> None:
    """Log the number of `skipped` faces, which have no point to score.

    Raises:
        PupilmarkError: All `face_count` faces were skipped.
    """
    if skipped:
        reason = f"none of the model's landmarks labeled inside the image, the first in {skipped[0].image}"
        if len(skipped) == face_count:
            raise PupilmarkError(f"all {face_count} faces have {reason}; label points such as the pupils or nose_tip")
        log.warning(f"skipped {len(skipped)} of {face_count} faces, which have {reason}")


def score_matches(matches: Sequence[FaceMatch], max_faces: int, skipped_count: int = 0) -> LandmarkAccuracy:
    """Return the accuracy report of `matches`. `max_faces` and `skipped_count` are only recorded in it."""
    errors = np.array([match.errors for match in matches])
    names = sorted({name for match in matches for name in match.label.attributes})
    schema = matches[0].label.schema
    label_points = to_default_points(np.array([match.label.points for match in matches]), schema)
    return LandmarkAccuracy(
        **msgspec.structs.asdict(LandmarkScores.from_errors(errors, schema)),
        format_version=1,
        max_faces=max_faces,
        curve_errors=CURVE_ERRORS.tolist(),
        subsets={
            name: LandmarkScores.from_errors(errors[[name in match.label.attributes for match in matches]], schema)
            for name in names
        },
        pupils_by_gaze=_score_pupils_by_gaze(label_points, errors[:, schema.pupil_indices])
        if schema.pupil_indices
        else None,
        by_yaw=_score_by_yaw(label_points, errors, schema),
        reliability=_measure_reliability(matches),
        training_faces=sum(not match.label.is_test for match in matches),
        skipped_faces=skipped_count,
        outer_corner=score_by_outer_corners([match.label for match in matches], errors),
    )


def score_by_outer_corners(labels: Sequence[FaceAnnotation], errors: Array) -> LandmarkScores | None:
    """Rescale (faces, n) `errors` to the outer-corner distance, and summarize them. None if no label has one."""
    distances = np.array([label.outer_corner_distance / label.pupil_distance for label in labels])
    valid = distances > 0
    return LandmarkScores.from_errors(errors[valid] / distances[valid, None], labels[0].schema) if valid.any() else None


def evaluate_landmarker(landmarker: Landmarker, faces: Sequence[FaceAnnotation], max_faces: int) -> LandmarkAccuracy:
    """Return the accuracy of `landmarker` on `faces`. `max_faces` is the limit that it was created with."""
    matches = match_landmarker_faces(landmarker, faces)
    return score_matches(matches, max_faces, len(faces) - len(matches))


def _score_by_yaw(label_points: Points, errors: Array, schema: LandmarkSchema) -> dict[str, LandmarkScores]:
    yaw = estimate_yaw(label_points)
    return {
        f"{lower} to {upper}": LandmarkScores.from_errors(errors[mask], schema)
        for lower, upper in pairwise(YAW_BIN_EDGES)
        if (mask := (lower <= yaw) & (yaw < upper)).any()
    }


def _measure_reliability(matches: Sequence[FaceMatch]) -> Reliability | None:
    detected = [(match.errors, match.confidence, match.score) for match in matches if match.score is not None]
    return Reliability.measure(*map(np.array, zip(*detected, strict=True))) if detected else None


def _score_pupils_by_gaze(points: Points, errors: Array) -> Table | None:
    """Score all eyes and the 20% with the most averted gaze, where always predicting the eye's center fails."""
    outer, _, inner, _ = np.moveaxis(points[:, EYE_OUTLINE_INDICES], 2, 0)
    offsets = np.abs(points[:, PUPIL_INDICES] - (outer + inner) / 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        gaze_offsets = offsets / np.abs(outer - inner)
        center_errors = 100 * offsets / np.abs(np.subtract(*points[:, PUPIL_INDICES].T))[:, None]
    valid = np.isfinite(gaze_offsets) & ~np.isnan(errors)
    if valid.sum() < 5:
        return None
    groups = {
        "all eyes": valid,
        "the most averted fifth": valid & (gaze_offsets >= np.percentile(gaze_offsets[valid], 80)),
    }
    rows = [
        [
            name,
            int(mask.sum()),
            compute_percentile(errors[mask], 50),
            compute_percentage(errors[mask] <= 5),
            compute_percentile(center_errors[mask], 50),
        ]
        for name, mask in groups.items()
    ]
    return Table("Pupils by gaze", ["", "eyes", "median error", "within 5%", "median error of the eye's middle"], rows)
