"""Expands the SOURCE arguments of `pupilmark label` into labeled faces and unlabeled sources."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark.log import log
from pupilmark.sources.base import InvalidSource, Source
from pupilmark.sources.factory import create_sources
from pupilmark_dataset.labels import FaceAnnotation, filter_by_type
from pupilmark_dataset.loading import find_labels
from pupilmark_dataset.splits import SplitRule


class LabelingInputs(NamedTuple):
    faces: list[FaceAnnotation]
    """Faces whose missing landmarks are to be added."""
    sources: list[Source]
    """Images and videos that have no labels."""

    @property
    def paths(self) -> list[Path | None]:
        """The input files, as `OutputPolicy` takes them."""
        images = dict.fromkeys(face.image for face in self.faces)
        return [*images, *(path for source in self.sources for path in source.input_paths)]


def collect_inputs(arguments: Sequence[str], schema: LandmarkSchema) -> LabelingInputs:
    """Expand files, directories and globs, without test data. A file that is given twice is used once.

    Raises:
        PupilmarkError: If an argument is a live source.
    """
    expanded = [_expand_argument(argument, schema) for argument in arguments]
    faces: list[FaceAnnotation] = []
    seen_paths: set[Path] = set()
    for inputs in expanded:
        faces += [face for face in inputs.faces if face.image.resolve() not in seen_paths]
        seen_paths.update(face.image.resolve() for face in inputs.faces)
    sources = []
    for source in (source for inputs in expanded for source in inputs.sources):
        if (path := (source.path or Path(source.name)).resolve()) not in seen_paths:
            seen_paths.add(path)
            sources.append(source)
    return LabelingInputs(faces, sources)


def _expand_argument(argument: str, schema: LandmarkSchema) -> LabelingInputs:
    path = Path(argument)
    try:
        labels = find_labels(path, schema) if path.is_dir() else []
    except PupilmarkError as error:
        return LabelingInputs([], [InvalidSource(argument, f"skipped, since its labels are invalid: {error}")])
    if labels:
        _log_skipped_test_data(argument, sum(label.is_test for label in labels))
        return LabelingInputs([face for face in filter_by_type(FaceAnnotation, labels) if not face.is_test], [])

    sources = create_sources([argument], decoder="software")
    if live_source := next((source for source in sources if source.is_live), None):
        raise PupilmarkError(f"{live_source.name}: a live source; record a video from it, and pass that file")
    root = path if path.is_dir() else path.parent
    while not root.is_dir():  # the parent of a glob may be a glob, and that of a mistyped path may not exist
        root = root.parent
    split_rule = SplitRule(root)
    kept = [source for source in sources if not (source.path and split_rule.is_in_test_directory(source.path))]
    _log_skipped_test_data(argument, len(sources) - len(kept))
    return LabelingInputs([], kept)


def _log_skipped_test_data(argument: str, count: int) -> None:
    if count:
        log.warning(f"{argument}: skipped {count} that belong to a test set")
