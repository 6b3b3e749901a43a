"""Reads COCO keypoints, as CVAT, Roboflow and other annotation tools export them."""

from pathlib import Path
from typing import Annotated

import msgspec

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.schema import LandmarkSchema
from pupilmark.log import log
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.readers.annotations import RawAnnotation, build_faces, check_keypoint_names, get_keypoint_index
from pupilmark_dataset.readers.delimited_text import Row, normalize_name, read_text
from pupilmark_dataset.readers.image_index import ImageIndex, ImageReference

_Id = int | float | str
_Finite = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: _Finite | None = None
    height: _Finite | None = None


class _Category(msgspec.Struct):
    id: _Id
    keypoints: list[str] | None = None


class _Annotation(msgspec.Struct):
    image_id: _Id
    category_id: _Id
    keypoints: list[_Finite | None] | None = None


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def read_coco(path: Path, index: ImageIndex, schema: LandmarkSchema) -> list[FaceAnnotation]:
    text = read_text(path)
    if '"keypoints"' not in text:
        log.warning(f"{path}: skipped, since it contains no COCO keypoints")
        return []
    with wrap_errors(path, "is not valid COCO", msgspec.DecodeError, advice="export it as COCO keypoints"):
        coco = msgspec.json.decode(text, type=_Coco, strict=False)
    names_by_category = {
        category.id: [normalize_name(name) for name in category.keypoints or ()] for category in coco.categories
    }
    check_keypoint_names(path, {name for names in names_by_category.values() for name in names}, schema)
    images = {image.id: image for image in coco.images}
    if len(images) < len(coco.images):
        raise PupilmarkError(f"{path}: {len(coco.images)} images share {len(images)} ids; give each image its own id")

    annotations = []
    for number, annotation in enumerate(coco.annotations, 1):
        row = Row(path, number, [], "annotation")
        if annotation.image_id not in images or annotation.category_id not in names_by_category:
            raise row.create_error("its image_id or category_id is not in the file; repair or remove it")
        image, names, values = (
            images[annotation.image_id],
            names_by_category[annotation.category_id],
            annotation.keypoints or [],
        )
        if values and len(values) != 3 * len(names):
            raise row.create_error(
                f"{len(values)} values for {len(names)} keypoints; expected x, y and visibility for each"
            )
        triples = zip(names, values[::3], values[1::3], values[2::3], strict=False)
        points = {
            name: complex(x, y)
            for name, x, y, flag in triples
            if flag and flag > 0 and x is not None and y is not None and name in get_keypoint_index(schema)
        }
        size = (round(image.width), round(image.height)) if image.width and image.height else None
        annotations.append(RawAnnotation(row, ImageReference(image.file_name), points, image_size=size))
    return build_faces(path, annotations, index, schema)
