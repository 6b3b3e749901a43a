"""Reads users' CSV tables, with columns named by landmark and any points missing. `pupilmark run` writes one too."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pupilmark.geometry.schema import DEFAULT_SCHEMA, RESERVED_NAMES, LandmarkSchema
from pupilmark.imaging.file_types import is_image_name
from pupilmark.log import log
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.readers.annotations import RawAnnotation, build_faces, check_keypoint_names, get_keypoint_index
from pupilmark_dataset.readers.base import NoLabelsError
from pupilmark_dataset.readers.delimited_text import Row, open_table, read_table_with_header
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference

_IMAGE_COLUMNS = ("image", "file", "filename", "file_name", "path", "source")
_SUBSET_COLUMNS = ("split", "subset")
_SIZE_COLUMNS = ("image_width", "image_height")
_MISSING_VALUES = {"", "na", "n/a", "nan", "none", "null", "-"}


def _is_landmark_column(schema: LandmarkSchema, name: str) -> bool:
    return name.endswith("_x") and name[:-2] in get_keypoint_index(schema)


def _is_run_header(columns: Sequence[str]) -> bool:
    return "source" in columns and "face_id" in columns


def is_run_table(path: Path, schema: LandmarkSchema) -> bool:
    """Whether `path` is a CSV file of faces that `pupilmark run` wrote, corrected or not."""
    with open_table(path, partial(_is_landmark_column, schema)) as table:
        return table is not None and _is_run_header(table[0].fields)


def read_face_table(path: Path, images: ImageIndex, schema: LandmarkSchema) -> list[FaceAnnotation]:
    """Read a row for each face: `image`, NAME_x and NAME_y for any landmarks, and optionally `person` and `split`."""
    table = read_table_with_header(path, partial(_is_landmark_column, schema))
    if table is None:
        example = "nose_tip" if "nose_tip" in schema.names else schema.names[0]
        log.warning(f"{path}: skipped, since no column is named for a landmark, such as {example}_x")
        return []
    header, rows = table
    columns = header.fields
    image_column = next((name for name in _IMAGE_COLUMNS if name in columns), None)
    if image_column is None:
        raise header.create_error("no column called image; add one with each image's file name")
    subset_column = next((name for name in _SUBSET_COLUMNS if name in columns), None)
    names = _get_landmark_names(header, schema)

    def parse_row(row: Row) -> RawAnnotation:
        cells = dict(zip(columns, row.fields, strict=False))
        if not cells.get(image_column):
            raise row.create_error("the image column is empty; repair or remove it")
        points = {}
        for name in names:
            x, y = cells.get(f"{name}_x", ""), cells.get(f"{name}_y", "")
            if (is_given := x.lower() not in _MISSING_VALUES) != (y.lower() not in _MISSING_VALUES):
                raise row.create_error(f"{name} has only one coordinate; give both, or leave both empty")
            if is_given:
                points[name] = complex(row.parse_number(x), row.parse_number(y))
        size = [round(row.parse_number(cells[column])) for column in _SIZE_COLUMNS if cells.get(column)]
        subset = cells.get(subset_column, "") if subset_column else ""
        reference = ImageReference(cells[image_column], subset, is_foreign=image_column == "source")
        return RawAnnotation(row, reference, points, cells.get("person", ""), (size[0], size[1]) if size[1:] else None)

    if _is_run_header(columns):
        rows = _select_still_faces(header, rows)
    return build_faces(path, [parse_row(row) for row in rows], images, schema)


def _get_landmark_names(header: Row, schema: LandmarkSchema) -> list[str]:
    columns = header.fields
    names = list(dict.fromkeys(name[:-2] for name in columns if name.endswith(("_x", "_y"))))
    names = [name for name in names if name not in RESERVED_NAMES]
    keypoint_index = get_keypoint_index(schema)
    if schema is not DEFAULT_SCHEMA:  # a user's schema may select some of a table's points
        check_keypoint_names(header.path, names, schema)
        names = [name for name in names if name in keypoint_index]
    for name in names:
        if name not in keypoint_index:
            raise header.create_error(
                f"{name} is not a landmark; remove its columns, or choose from {', '.join(keypoint_index)}; "
                "other points need a landmark schema (--landmarks)"
            )
        for column in (f"{name}_x", f"{name}_y"):
            if columns.count(column) != 1:
                raise header.create_error(f"{columns.count(column)} columns called {column}; expected one")
    return names


def _select_still_faces(header: Row, rows: list[Row]) -> list[Row]:
    """Keep the rows of `run`'s table that describe an image file, since a label cannot refer to a video frame."""

    def is_still(row: Row) -> bool:
        cells = dict(zip(header.fields, row.fields, strict=False))
        return not cells.get("time_s") and is_image_name(Path(cells.get("source", "")))

    stills = [row for row in rows if is_still(row)]
    if rows and not stills:
        raise NoLabelsError(f"{header.path}: has only video frames; `pupilmark label` extracts and labels those")
    if len(stills) < len(rows):
        log.warning(f"{header.path}: skipped {len(rows) - len(stills)} rows of video frames")
    return stills
