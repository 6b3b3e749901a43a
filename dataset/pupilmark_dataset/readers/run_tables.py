"""Selects the rows of `pupilmark run`'s tables that are used as labels."""

from collections.abc import Sequence
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.utils.output_policy import is_unmodified_output
from pupilmark_dataset.labels import ImageAnnotation


def select_predictions(
    run_tables: dict[Path, list[ImageAnnotation]], other_labels: Sequence[ImageAnnotation]
) -> list[ImageAnnotation]:
    """Return the labels of `run_tables`. Labels that a person made or edited take precedence over predictions."""
    uncorrected = {path for path in run_tables if is_unmodified_output(path)}
    has_edited_labels = other_labels or any(run_tables[path] for path in run_tables.keys() - uncorrected)
    labeled_images = {label.image for label in other_labels} if run_tables else set()
    selected, table_by_image = [], dict[Path, Path]()
    for path, labels in run_tables.items():
        if path in uncorrected and has_edited_labels:
            log.warning(f"{path}: skipped, since it is uncorrected output of `pupilmark run`, among other labels")
            continue
        if path in uncorrected:
            log.warning(f"{path}: is uncorrected output of `pupilmark run`, so its labels are a model's predictions")
        kept = [label for label in labels if label.image not in labeled_images]
        if len(kept) < len(labels):
            log.warning(f"{path}: skipped {len(labels) - len(kept)} faces in images that another file labels")
        for label in kept:
            if (other := table_by_image.setdefault(label.image, path)) != path:
                raise PupilmarkError(f"{path}: labels {label.image}, and so does {other}; remove one of the two files")
        selected += kept
    return selected
