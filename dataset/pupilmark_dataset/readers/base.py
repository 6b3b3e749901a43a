"""The label readers' common signature and errors, and the pairing of rows with images."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark_dataset.labels import ImageAnnotation
from pupilmark_dataset.readers.delimited_text import Row
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference

LabelReader = Callable[[Path, ImageIndex], Iterable[ImageAnnotation]]
PLACEHOLDER_POINTS = (0j, -1 - 1j)
"""Coordinates that annotation tools and users write for a missing point."""


class NoLabelsError(PupilmarkError):
    """A valid label file has no usable label. This is only a warning if other files in the directory have labels."""


class NoImagesError(PupilmarkError):
    """None of the images that a label file names exists."""


def pair_with_images(
    path: Path, rows: Sequence[Row], references: Sequence[ImageReference], images: ImageIndex
) -> list[tuple[int, Path]]:
    """Return the index and the image of each row that has one.

    A label file often lists more images than were copied, so the other rows are counted in a warning.
    """
    if not rows:
        raise NoLabelsError(f"{path}: has no rows of labels; add some, or remove the file")
    found = images.find_images(path, references)
    pairs = [(index, image) for index, image in enumerate(found) if image]
    if not pairs:
        raise NoImagesError(
            f"{path}: no image found for any of its {len(rows)} rows, such as {references[0].name!r}; "
            "give each image's path relative to the label file"
        )
    if len(pairs) < len(rows):
        first = rows[found.index(None)]
        log.warning(
            f"{path}: skipped {len(rows) - len(pairs)} rows whose image is missing, the first at {first.location}"
        )
    return pairs
