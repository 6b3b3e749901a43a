"""Writes a model-labeled dataset: a CSV table, links to still images, and video frames as PNG files."""

import csv
import filecmp
import math
from collections import defaultdict
from pathlib import Path

from pupilmark.arrays import Points
from pupilmark.errors import wrap_errors
from pupilmark.geometry.points import points_to_xy
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark.imaging.file_types import is_image_name
from pupilmark.imaging.image_io import write_image
from pupilmark.outputs.records import escape_formula
from pupilmark.sources.base import Frame, Source
from pupilmark.utils.atomic_write import atomic_path
from pupilmark.utils.output_policy import OutputDirectory

LABELS_FILE = "model-labeled.csv"


class DatasetWriter:
    """Reuses the identical images of earlier runs in `output_directory`, and never replaces or deletes an image."""

    def __init__(self, output_directory: Path) -> None:
        self._directory = OutputDirectory(output_directory)
        self._rows: list[tuple[str, str, Points]] = []
        self._link_names: dict[Path, str] = {}
        self._reusable_frames_by_size: dict[int, list[Path]] = defaultdict(list)
        for path in sorted(filter(Path.is_file, output_directory.glob("*"))):
            if path.is_symlink():
                self._link_names.setdefault(path.resolve(), path.name)
            elif path.suffix == ".png":
                self._reusable_frames_by_size[path.stat().st_size].append(path)

    @property
    def face_count(self) -> int:
        return len(self._rows)

    @property
    def image_count(self) -> int:
        return len({image_name for image_name, _, _ in self._rows})

    def link_image(self, image: Path) -> str:
        """Return the name of a symbolic link to `image` in the output directory."""
        if (target := image.resolve()) not in self._link_names:
            link = self._create_file(image.stem, image.suffix)
            with wrap_errors(link, "cannot be created as a symbolic link", advice="choose another file system"):
                link.unlink()
                link.symlink_to(target)
            self._link_names[target] = link.name
        return self._link_names[target]

    def store_frame(self, source: Source, frame: Frame) -> str:
        """Return the name of an image in the output directory that has the pixels of `frame`."""
        if source.is_still and source.path and is_image_name(source.path):  # the readers find images by suffix
            return self.link_image(source.path)
        path = self._create_file(f"{source.output_name}-{frame.index}", ".png")
        write_image(path, frame.get_color_pixels())
        candidates = self._reusable_frames_by_size[path.stat().st_size]
        if existing := next((other for other in candidates if filecmp.cmp(path, other, shallow=False)), None):
            candidates.remove(existing)  # identical frames of a static video each keep their own file
            path.unlink()
        return (existing or path).name

    def add_face(self, image_name: str, person: str, points: Points) -> None:
        """Add a row of `points` in image pixels, NaN where missing."""
        self._rows.append((image_name, person, points))

    def write_table(self, schema: LandmarkSchema) -> None:
        with (
            atomic_path(self._directory.path / LABELS_FILE) as temporary_path,
            temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        ):
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(["image", "person", *(f"{name}_{axis}" for name in schema.names for axis in "xy")])
            for image_name, person, points in self._rows:
                coordinates = points_to_xy(points).ravel().tolist()
                cells = ["" if math.isnan(value) else round(value, 2) for value in coordinates]
                writer.writerow([escape_formula(image_name), escape_formula(person), *cells])

    def _create_file(self, stem: str, suffix: str) -> Path:
        # The table's reader strips leading spaces, so it would not find a file whose name has them.
        return self._directory.create_file(stem.lstrip() or "image", suffix)
