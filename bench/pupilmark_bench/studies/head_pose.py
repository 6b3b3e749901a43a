"""Compares `Face.pose` with the pose of MediaPipe's mesh, and fits the constants of `pupilmark.geometry.pose`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from pupilmark.arrays import Array
from pupilmark.cli.options import PATH_TYPE
from pupilmark.geometry import pose
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LANDMARK_INDEX, MIRROR_INDICES, NAMES, PUPIL_INDICES
from pupilmark.imaging.image_io import read_image
from pupilmark.landmarker import Landmarker
from pupilmark.results import Face
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.baselines.subjects import PeerAdapter
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_faces, read_training_faces, select_test_labels

_MAX_ANGLE_FROM_FRONTAL = 45
# The mesh's x axis joins these mirror pairs: eye corners, cheeks and temples. Its y axis joins the forehead and chin.
_RIGHT_VERTICES, _LEFT_VERTICES, _FOREHEAD_VERTEX, _CHIN_VERTEX = [33, 234, 127], [263, 454, 356], 10, 152
_NOSE_VERTEX, _MAX_NOSE_DISTANCE_PX = 4, 20
_REGION_SIDES, _REGION_SIZE = 2.5, 320
_PRIOR_WEIGHTS = (300, 300, 150, 10)  # degrees of residual for each unit of change in x, y, z and weight
_FIVE_POINT_WEIGHT = 0.4


class Comparison(NamedTuple):
    dataset: str
    face: Face
    reference: Array
    """(3, 3) the mesh's rotation: its columns are the head's x, y and z axes, in the frame of `geometry.pose`."""


def compute_mesh_rotation(mesh: Array) -> Array:
    """Return the rotation of (vertices, 3) `mesh`, whose z points away from the camera."""
    vertices = mesh * (1, 1, -1)
    x_axis = (vertices[_LEFT_VERTICES] - vertices[_RIGHT_VERTICES]).sum(axis=0)
    z_axis = np.cross(x_axis, vertices[_CHIN_VERTEX] - vertices[_FOREHEAD_VERTEX])
    axes = np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], axis=1)
    return axes / np.linalg.norm(axes, axis=0)


def _to_rotation(fit: pose.HeadFit | None) -> Array:
    assert fit
    axes = np.array(fit[1:])
    x_row, y_row = np.array([axes.real, axes.imag]) / np.linalg.norm(axes.real)
    return np.array([x_row, y_row, np.cross(x_row, y_row)])


def _to_pose(rotation: Array) -> pose.Pose:
    return pose.HeadFit(0j, *xy_to_points(rotation.T).tolist()).get_pose(mirror=False)


def _compute_angle(first: Array, second: Array) -> float:
    """Return the angle of the rotation between two rotations, in degrees."""
    return math.degrees(math.acos(min(((first * second).sum() - 1) / 2, 1.0)))


def compare_faces(landmarker: Landmarker, peer: PeerAdapter, labels: Sequence[FaceAnnotation]) -> Iterator[Comparison]:
    """Run both tools on the unrotated region around each label. Yields the faces on which they find the same nose."""
    for label in labels:
        region = Crop(label.crop.center, _REGION_SIDES * abs(label.crop.side))
        image = region.extract(read_image(label.image), _REGION_SIZE, keep_color=True)
        for face in landmarker.detect(image):
            for mesh in peer.detect_meshes(image, 1):
                nose = face.points[face.schema.role_indices["nose_tip"]].mean(axis=0)
                if math.dist(nose, mesh[_NOSE_VERTEX, :2]) < _MAX_NOSE_DISTANCE_PX:
                    yield Comparison(label.dataset, face, compute_mesh_rotation(mesh))


def _is_near_frontal(comparison: Comparison) -> bool:
    return comparison.reference[2, 2] >= math.cos(math.radians(_MAX_ANGLE_FROM_FRONTAL))


def summarize_comparisons(comparisons: Sequence[Comparison]) -> Table:
    """Return the differences on the faces within 45 degrees of frontal, by dataset."""
    differences: dict[str, list[list[float]]] = {}
    for dataset, face, reference in filter(_is_near_frontal, comparisons):
        assert face.pose
        angles = np.abs((np.subtract(face.pose, _to_pose(reference)) + 180) % 360 - 180)
        total = _compute_angle(_to_rotation(pose.fit_head(face.points, face.schema)), reference)
        differences.setdefault(dataset, []).append([*angles, total])
    differences["all"] = [row for rows in differences.values() for row in rows]
    table_rows: list[list[Cell]] = [
        [name, len(rows), *np.median(rows, axis=0).tolist(), float(np.quantile(np.array(rows)[:, -1], 0.9))]
        for name, rows in differences.items()
        if rows
    ]
    columns = ["dataset", "faces", *pose.Pose._fields, "rotation", "rotation, p90"]
    return Table("Median difference from MediaPipe's mesh, in degrees", columns, table_rows, digits=1)


def _triangulate_roles(comparisons: Sequence[Comparison]) -> Array:
    """Return the (roles, 3) positions that best project to the landmarks under the reference rotations."""
    shapes = []
    for comparison in comparisons:
        points = xy_to_points(comparison.face.points)
        scale = abs(Crop.from_landmarks(points).side) / DEFAULT_SCHEMA.crop_side
        shapes.append((points - points[PUPIL_INDICES].mean()) / scale)
    projections = np.concatenate([comparison.reference[:2] for comparison in comparisons])
    positions = np.linalg.lstsq(projections, np.concatenate(points_to_xy(np.array(shapes)).swapaxes(1, 2)), None)[0].T
    symmetric = (positions + positions[MIRROR_INDICES] * (-1, 1, 1)) / 2
    return symmetric[[LANDMARK_INDEX[role] for role in pose.HEAD_TEMPLATE]]


def fit_head_template(comparisons: Sequence[Comparison]) -> pose.HeadTemplate:
    """Triangulate the template on faces of the default schema, then tune it for the least rotation from the reference.

    The tuning covers the five-point subset of the landmarks too, since other schemas share the template.
    """
    from scipy.optimize import least_squares

    references = np.array([xy_to_points(comparison.reference.T) for comparison in comparisons])
    initial = np.insert(_triangulate_roles(comparisons), 3, 1, axis=1)
    masks = [bytes([1] * len(NAMES)), bytes(name.endswith(("pupil", "tip", "right", "left")) for name in NAMES)]

    def to_template(offsets: Array) -> pose.HeadTemplate:
        rows = initial + offsets.reshape(initial.shape) * (initial != 0)  # the nose tip stays on the midline
        return {role: tuple(row) for role, row in zip(pose.HEAD_TEMPLATE, rows.tolist(), strict=True)}

    def compute_residuals(offsets: Array) -> Array:
        residuals = [(offsets.reshape(initial.shape) * _PRIOR_WEIGHTS).ravel()]
        for mask, weight in zip(masks, (1, _FIVE_POINT_WEIGHT), strict=True):
            solver = pose.build_solver(DEFAULT_SCHEMA, mask, to_template(offsets))
            axes = np.array([pose.apply_solver(solver, comparison.face.points) for comparison in comparisons])[:, 1:]
            errors = axes / np.linalg.norm(axes.real, axis=1, keepdims=True) - references
            residuals.append(weight * np.degrees(points_to_xy(errors)).ravel())
        return np.concatenate(residuals)

    return to_template(least_squares(compute_residuals, 0 * initial.ravel(), loss="soft_l1", f_scale=2, ftol=1e-4).x)


def fit_face_ellipsoid(labels: Sequence[FaceAnnotation]) -> tuple[float, ...]:
    """Return the ellipsoid whose boxes best match those of `labels`, each of which has `scene_boxes`."""
    from scipy.optimize import least_squares

    faces = []
    for label in labels:
        assert label.scene_boxes is not None
        if fit := pose.fit_head_to_labels(label.points, DEFAULT_SCHEMA):
            centers = xy_to_points(label.scene_boxes[:, :2] + label.scene_boxes[:, 2:] / 2)
            box = label.scene_boxes[np.abs(centers - label.crop.center).argmin()]
            faces.append((points_to_xy(label.points[np.isfinite(label.points)]), fit, box))
    boxes = np.array([box for _, _, box in faces])

    def compute_residuals(ellipsoid: Array) -> Array:
        fitted = [pose.compute_box(points, fit, None, tuple(ellipsoid.tolist())) for points, fit, _ in faces]
        errors = (np.array(fitted) - boxes) / boxes[:, 3:]
        return np.append(errors[:, :2], errors[:, :2] + errors[:, 2:])

    return tuple(least_squares(compute_residuals, pose.FACE_ELLIPSOID, loss="soft_l1", f_scale=0.05).x.tolist())


def _sample_by_dataset(labels: Sequence[FaceAnnotation], count: int) -> list[FaceAnnotation]:
    groups = [[label for label in labels if label.dataset == name] for name in sorted({x.dataset for x in labels})]
    return [label for group in groups for label in group[:: math.ceil(len(group) / count)]]


@click.command()
@click.argument("directories", type=PATH_TYPE, nargs=-1, required=True)
@click.option("--peer-python", type=PATH_TYPE, required=True, help="Python interpreter that has MediaPipe.")
@click.option("--model", default="default", show_default=True)
@click.option("--count", type=click.IntRange(1), default=200, show_default=True, help="Maximum faces per dataset.")
@click.option("--fit", is_flag=True, help="Print constants that are fitted to the training faces, which include WIDER.")
def main(directories: tuple[Path, ...], peer_python: Path, model: str, count: int, fit: bool) -> None:
    """Compare head poses on the test faces in DIRECTORIES."""
    labels = [
        label
        for directory in directories
        for label in (read_training_faces(directory) if fit else select_test_labels(read_faces(directory)))
    ]
    with Landmarker(model) as landmarker, closing(PeerAdapter(peer_python)) as peer:
        comparisons = list(compare_faces(landmarker, peer, _sample_by_dataset(labels, count)))
    click.echo("\n".join(summarize_comparisons(comparisons).format_lines()))
    if fit:
        for role, values in fit_head_template(comparisons).items():
            click.echo(f"{role}: {np.round(values, 3).tolist()}")
        ellipsoid = fit_face_ellipsoid([label for label in labels if label.scene_boxes is not None])
        click.echo(f"ellipsoid: {np.round(ellipsoid, 2).tolist()}")


if __name__ == "__main__":
    main()
