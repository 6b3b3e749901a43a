"""Writers of small labeled directories."""

import json
import shutil

import numpy as np

from pupilmark.geometry.schema import FACE_TEMPLATE, NAMES
from pupilmark.imaging.image_io import read_image_shape
from support.paths import PORTRAIT

FACE_POINTS = (80 * FACE_TEMPLATE + 260 + 190j).round(2)
TABLE_HEADER = "image,right_pupil_x,right_pupil_y,left_pupil_x,left_pupil_y"


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PORTRAIT, directory / name)


def write_table(path, *image_names):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([TABLE_HEADER, *(f"{name},220,190,300,190" for name in image_names)]), "utf-8")


def write_coco(path, points_by_image, size=None):
    """Write the 17 landmarks as Roboflow does: with a parent category that has no keypoints, and hyphens in names."""
    width, height = size or read_image_shape(PORTRAIT)[::-1]
    coco = {
        "categories": [
            {"id": 0, "name": "faces", "supercategory": "none"},
            {"id": 1, "name": "face", "keypoints": [name.replace("_", "-") for name in NAMES], "skeleton": []},
        ],
        "images": [
            {"id": index, "file_name": name, "width": width, "height": height}
            for index, name in enumerate(points_by_image)
        ],
        "annotations": [
            {
                "id": index,
                "image_id": index,
                "category_id": 1,
                "keypoints": [v for p in points for v in (p.real, p.imag, 2)],
            }
            for index, points in enumerate(points_by_image.values())
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(coco))


def write_pts(path, points, header=True):
    """Write an iBUG file whose 68 points map to these 17 `points`, except the pupils."""
    from pupilmark_dataset.readers.point_mappings import IBUG_MAPPING

    rows = "".join(f"{x + 1:.3f} {y + 1:.3f}\n" for x, y in _to_source_points(points, IBUG_MAPPING, 68))
    path.write_text(f"version: 1\nn_points:  68\n{{\n{rows}}}\n" if header else rows)


def write_tem(path, points):
    from pupilmark_dataset.readers.point_mappings import LONDON_MAPPING

    path.write_text(
        "189\n" + "".join(f"{x:.2f}\t{y:.2f}\n" for x, y in _to_source_points(points, LONDON_MAPPING, 189)) + "0\n"
    )


def _to_source_points(points, mapping, point_count):
    source_points = np.tile(points.mean(axis=0), (point_count, 1))
    for point, source_indices in zip(points, mapping.sources, strict=True):
        if source_indices is not None and not isinstance(source_indices, range):
            source_points[np.array(source_indices)] = point
    return source_points
