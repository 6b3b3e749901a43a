"""Selects and runs the metric that applies to a model and its labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.landmarker import Landmarker
from pupilmark.model import Model
from pupilmark_bench.evaluation import accuracy
from pupilmark_bench.evaluation.box_accuracy import BoxAccuracy, extract_boxed_faces, score_boxes
from pupilmark_bench.evaluation.eye_accuracy import EyeAccuracy, generate_test_images, score_eyes
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation, ImageAnnotation, filter_by_type
from pupilmark_dataset.loading import read_labels, select_test_labels


class Evaluation(NamedTuple):
    report: accuracy.LandmarkAccuracy | BoxAccuracy | EyeAccuracy
    matches: Sequence[accuracy.FaceMatch] = ()


def read_evaluation_labels(
    directories: Sequence[Path], schema: LandmarkSchema = DEFAULT_SCHEMA
) -> list[ImageAnnotation]:
    """Return the test labels in `directories`, or all if none is in a test split, with the points of `schema`."""
    return select_test_labels([label for directory in directories for label in read_labels(directory, schema)])


def evaluate_model(labels: Sequence[ImageAnnotation], max_faces: int | None = None, **options: Any) -> Evaluation:
    """Score a model on faces or on eye close-ups.

    Args:
        labels: Face annotations, read with the model's schema, or eye annotations, but not both.
        max_faces: Faces to detect per image. The default depends on the labels and the model.
        options: Keyword arguments of `Landmarker`, such as `model` and `backend`.

    Returns:
        The report and, for a model that detects faces, each label's matched detection.

    Raises:
        PupilmarkError: `labels` mixes faces and close-ups, or has no point to score.
    """
    faces, eyes = filter_by_type(FaceAnnotation, labels), filter_by_type(EyeAnnotation, labels)
    if faces and eyes:
        raise PupilmarkError(f"{eyes[0].image} is a close-up and {faces[0].image} a face; score them separately")
    if eyes:
        with Landmarker(eye=True, **options) as landmarker:
            return Evaluation(
                score_eyes(
                    (test_image, landmarker.measure_eye(test_image.pixels)) for test_image in generate_test_images(eyes)
                )
            )
    model = Model.open(options.get("model"))
    traits = model.traits
    if not traits.needs_box and any(face.schema.names != model.schema.names for face in faces):
        raise PupilmarkError(
            f"{model.directory}: has the landmark schema {model.schema.name}, but the labels were read as "
            f"{faces[0].schema.name}; score it separately, with `pupilmark eval`"
        )
    max_faces = max_faces or (accuracy.get_default_max_faces(faces) if traits.uses_search else 1)
    with Landmarker(max_faces=max_faces, **options) as landmarker:
        if traits.needs_box:
            return Evaluation(score_boxes(accuracy.create_detect_function(landmarker), extract_boxed_faces(faces)))
        matches = accuracy.match_landmarker_faces(landmarker, faces)
    return Evaluation(accuracy.score_matches(matches, max_faces, len(faces) - len(matches)), matches)
