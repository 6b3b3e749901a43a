"""Reads "CVAT for images" XML: skeletons or single points, labeled with the landmark names."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from pupilmark.errors import wrap_errors
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.readers.annotations import RawAnnotation, build_faces, check_keypoint_names, get_keypoint_index
from pupilmark_dataset.readers.base import NoLabelsError
from pupilmark_dataset.readers.delimited_text import Row, normalize_name, read_text
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference


def read_cvat(path: Path, index: ImageIndex, schema: LandmarkSchema) -> list[FaceAnnotation]:
    """Return the faces in `path`, or none if it is another tool's XML file, such as Pascal VOC."""
    text = read_text(path)
    if "<annotations>" not in text:
        return []
    with wrap_errors(path, "is not valid XML", ElementTree.ParseError, advice="export it again"):
        root = ElementTree.fromstring(text)
    if root.find("track") is not None:
        raise NoLabelsError(f'{path}: has video tracks; export it as "CVAT for images", with its images')
    if names := {_get_name(point) for point in root.iterfind("image//points")}:
        check_keypoint_names(path, names, schema)

    annotations = []
    for image_number, image in enumerate(root.iterfind("image"), 1):
        row = Row(path, image_number, [], "image")
        reference = ImageReference(image.get("name", ""), image.get("subset", ""))
        width, height = (round(row.parse_number(image.get(key, "0"))) for key in ("width", "height"))
        groups = defaultdict(list)
        for point in image.iterfind("points"):
            groups[point.get("group_id")].append(point)
        for points in [*(skeleton.findall("points") for skeleton in image.iterfind("skeleton")), *groups.values()]:
            size = (width, height) if width and height else None
            annotations.append(RawAnnotation(row, reference, _parse_points(row, points, schema), image_size=size))
    return build_faces(path, annotations, index, schema)


def _get_name(point: ElementTree.Element) -> str:
    return normalize_name(point.get("label", ""))


def _parse_points(row: Row, elements: list[ElementTree.Element], schema: LandmarkSchema) -> dict[str, complex]:
    points = {}
    for element in elements:
        name = _get_name(element)
        if name in get_keypoint_index(schema) and element.get("outside") != "1":
            if name in points or ";" in element.get("points", ""):
                raise row.create_error(f"has {name} more than once; use a skeleton or a group for each face")
            x, _, y = element.get("points", "").partition(",")
            points[name] = complex(row.parse_number(x), row.parse_number(y))
    return points
