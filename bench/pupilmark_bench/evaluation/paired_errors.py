"""Scores several models on the same labels, and returns one error for each label and model."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError
from pupilmark.landmarker import Landmarker
from pupilmark.model import Model
from pupilmark_bench.evaluation.accuracy import FaceMatch, create_detect_function
from pupilmark_bench.evaluation.box_accuracy import extract_boxed_faces, score_boxes
from pupilmark_bench.evaluation.evaluator import evaluate_model, read_evaluation_labels
from pupilmark_bench.evaluation.eye_accuracy import EyeScores, generate_test_images
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation, filter_by_type


class PairedErrors(NamedTuple):
    errors: Array
    """(labels, models), in percent of `unit`. Infinite for a missed face or a rejected pupil."""
    persons: Sequence[str]
    """For each label, the subject that it shows. Labels of one subject are not independent."""
    unit: str
    label_type: str = "faces"
    landmarks: Sequence[str] = ()
    """The landmarks that the models have in common, which the errors are averaged over."""


def measure_paired_errors(
    directories: Sequence[Path], models: Sequence[Model], max_faces: int | None = None, **options: Any
) -> PairedErrors:
    """Score `models` on the labels in `directories`. `options` are keyword arguments of `Landmarker`.

    Raises:
        PupilmarkError: Only some of the models need a box, or they have no labeled landmark in common.
    """
    read_labels = cache(partial(read_evaluation_labels, directories))
    labels = read_labels(models[0].schema)
    if not (faces := filter_by_type(FaceAnnotation, labels)):
        return _measure_pupil_errors(filter_by_type(EyeAnnotation, labels), models, options)
    if box_models := [model for model in models if model.traits.needs_box]:
        if len(box_models) < len(models):
            raise PupilmarkError(
                f"{box_models[0].directory}: is given each face's box, and is scored by another metric than a model "
                "that detects faces; run `pupilmark eval` once for each"
            )
        return _measure_box_errors(faces, models, options)

    names = [name for name in models[0].schema.names if all(name in model.schema.names for model in models)]
    if not names:
        schemas = " and ".join(model.schema.name for model in models)
        raise PupilmarkError(f"the schemas {schemas} have no landmark in common; run `pupilmark eval` once for each")
    evaluations = [
        evaluate_model(read_labels(model.schema), max_faces, model=model.directory, **options) for model in models
    ]
    return pair_face_matches([evaluation.matches for evaluation in evaluations], names)


def pair_face_matches(matches_by_model: Sequence[Sequence[FaceMatch]], names: Sequence[str]) -> PairedErrors:
    """Average each face's errors over those of `names` that it has labeled for every model.

    Another schema can leave a face unscored, so an image is used only if every model has equally many faces in it.
    """
    face_counts = [Counter(match.label.image for match in matches) for matches in matches_by_model]
    images = {image for image in face_counts[0] if len({counts[image] for counts in face_counts}) == 1}
    rows, persons = [], []
    for matches in zip(*(_select_matches(matches, images) for matches in matches_by_model), strict=True):
        # Each schema has its own estimate of the interpupillary distance; the first model's is used for all.
        errors = np.array(
            [
                match.errors[list(map(match.label.schema.names.index, names))] * match.label.pupil_distance
                for match in matches
            ]
        )
        if (is_labeled := ~np.isnan(errors).any(axis=0)).any():
            rows.append(errors[:, is_labeled].mean(axis=1) / matches[0].label.pupil_distance)
            persons.append(matches[0].label.person)
    if not rows:
        raise PupilmarkError(f"no face has a label for a landmark that all the models have: {', '.join(names)}")
    return PairedErrors(np.array(rows), persons, "the interpupillary distance", landmarks=names)


def _select_matches(matches: Sequence[FaceMatch], images: set[Path]) -> list[FaceMatch]:
    return sorted((match for match in matches if match.label.image in images), key=lambda match: match.label.image)


def _measure_box_errors(
    faces: Sequence[FaceAnnotation], models: Sequence[Model], options: dict[str, Any]
) -> PairedErrors:
    boxed_faces, columns = extract_boxed_faces(faces), []
    for model in models:
        with Landmarker(model.directory, **options) as landmarker:
            detect = create_detect_function(landmarker)
            columns.append([score_boxes(detect, [face]).mean_error_of_found["all"] for face in boxed_faces])
    # If a face was skipped, the boxes no longer align with their labels, and each counts as its own subject.
    is_aligned = len(boxed_faces) == len(faces)
    persons = [face.person for face in faces] if is_aligned else list(map(str, range(len(boxed_faces))))
    return PairedErrors(np.transpose(columns), persons, "the box's width", landmarks=models[0].schema.names)


def _measure_pupil_errors(
    eyes: Sequence[EyeAnnotation], models: Sequence[Model], options: dict[str, Any]
) -> PairedErrors:
    columns = []
    for model in models:
        with Landmarker(model.directory, eye=True, **options) as landmarker:
            results = [
                (pupil, iris, landmarker.measure_eye(pixels)) for pixels, pupil, iris in generate_test_images(eyes)
            ]
        columns.append([EyeScores.from_results([result]).median_pupil_error for result in results])
    errors = np.where(np.isnan(columns), np.inf, columns).T
    return PairedErrors(errors, [eye.person for eye in eyes], "the pupil's diameter", "eyes")
