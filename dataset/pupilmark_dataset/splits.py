"""Classifies labels as test or training data, by the names of directories and label files."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark_dataset.labels import ImageAnnotation

_SUFFIX_PATTERN = r"(?:sets?|data|dataset|split|images?|imgs?|faces|labels|annotations)?"
_TEST_PATTERN = rf"(?:tests?|testing|hold ?out|held ?out) ?{_SUFFIX_PATTERN}"
_TRAIN_PATTERN = rf"(?:train|training) ?{_SUFFIX_PATTERN}"
# Label files that list many images. Any other is named after its one image, which says nothing about the split.
_LIST_SUFFIXES = {".csv", ".tsv", ".json", ".xml", ".txt"}


@lru_cache(maxsize=4096)
def _contains_word(name: str, pattern: str) -> bool:
    return bool(re.search(rf"\b{pattern}\b", _split_words(name)))


def _split_words(name: str) -> str:
    """Convert a name such as `myTest_set-2` to `my test set`."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_test_name(name: str) -> bool:
    """Whether a directory or subset is named for test data. One such as WFLW's `train_test` has both splits."""
    return _contains_word(name, _TEST_PATTERN) and not _contains_word(name, _TRAIN_PATTERN)


def _is_only_test_name(name: str) -> bool:
    return bool(re.fullmatch(_TEST_PATTERN, _split_words(name)))


class SplitRule:
    """Classifies the files below `root`. Directories above it, such as /home/test, never count."""

    def __init__(self, root: Path) -> None:
        self._root_depth = len(root.parts)
        # The root is often a project's directory, such as `camera-test`, so its whole name must mean test data.
        names = {Path(os.path.abspath(root)).name, root.resolve().name}  # noqa: PTH100 (a link's own name counts too)
        self._is_test_root = any(map(_is_only_test_name, names)) and not any(
            path.is_dir() and _contains_word(path.name, _TRAIN_PATTERN) for path in root.iterdir()
        )

    def is_in_test_directory(self, path: Path) -> bool:
        return self._is_test_root or any(map(is_test_name, path.parts[self._root_depth : -1]))

    def is_test_label_file(self, path: Path) -> bool:
        return (
            self.is_in_test_directory(path)
            or (path.suffix.lower() in _LIST_SUFFIXES and _contains_word(path.stem, _TEST_PATTERN))
            or (path.is_symlink() and _is_only_test_name(path.resolve().parent.name))
        )


def check_splits_are_disjoint(labels: Sequence[ImageAnnotation]) -> None:
    """Raise if one image, or an image and a symbolic link to it, has both test and training labels."""
    test_images = [label.image for label in labels if label.is_test]
    if not 0 < len(test_images) < len(labels):
        return
    test, training = _locate_images(test_images), _locate_images(label.image for label in labels if not label.is_test)
    for images, others in ((test, training), (training, test)):
        for location, image in images.items():
            if location in others or (image.is_symlink() and os.path.realpath(image) in others):
                raise PupilmarkError(f"{image}: has both training and test labels; remove it from one of the splits")


def _locate_images(images: Iterable[Path]) -> dict[str, Path]:
    """Key each image by its real directory and its own name."""
    resolve_directory = lru_cache(maxsize=None)(os.path.realpath)
    return {f"{resolve_directory(image.parent)}/{image.name}": image for image in dict.fromkeys(images)}
