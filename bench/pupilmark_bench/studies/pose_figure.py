"""Draws the picture that defines the axes of `Face.pose`. Each title is the pose that the fit reports for its head."""

from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from pupilmark.cli.options import PATH_TYPE
from pupilmark.geometry.pose import FACE_ELLIPSOID, fit_head, list_template_points
from pupilmark.geometry.schema import ROLE_POSITIONS, LandmarkSchema
from pupilmark.utils.atomic_write import atomic_path

_CAPTIONS = {
    (0, 0, 0): "faces the camera",
    (35, 0, 0): "turns to the subject's left",
    (0, 25, 0): "tilts up",
    (0, 0, 25): "tilts to the left shoulder",
}
_LINES = [
    *([f"{side}_{part}_outer", f"{side}_{part}_inner"] for side in ("right", "left") for part in ("brow", "eye")),
    ["mouth_right", "mouth_left"],
]


def draw_figure() -> Figure:
    positions = {role: values[:3] for role, values in list_template_points().items()}
    schema = LandmarkSchema.from_template({role: ROLE_POSITIONS[role] for role in positions})
    center_y, center_z, *radii = FACE_ELLIPSOID
    angles = np.linspace(0, 2 * np.pi, 90)
    figure = Figure((9, 2.9), layout="constrained")
    for axes, ((yaw, pitch, roll), caption) in zip(figure.subplots(1, 4), _CAPTIONS.items(), strict=True):
        projection = Rotation.from_euler("xyz", [pitch, yaw, roll], degrees=True).as_matrix()[:2]
        points = {role: projection @ position for role, position in positions.items()}
        outline = np.linalg.cholesky(projection * np.square(radii) @ projection.T) @ [np.cos(angles), np.sin(angles)]
        axes.fill(*(outline.T + projection @ (0, center_y, center_z)).T, color="0.9", edgecolor="0.5")
        for line in _LINES:
            axes.plot(*np.array([points[role] for role in line]).T, color="0.2", linewidth=2)
        axes.plot(*np.array([points["right_eye"], points["left_eye"]]).T, "o", color="0.2")
        nose = points["nose_tip"]
        axes.plot(*nose, "o", color="tab:red")
        if yaw or pitch:
            axes.annotate("", nose + 2 * projection[:, 2], nose, arrowprops={"arrowstyle": "->", "color": "tab:red"})
        fit = fit_head(np.array(list(points.values())), schema)
        assert fit
        title = ", ".join(f"{name} {round(angle)}" for name, angle in fit.get_pose(mirror=False)._asdict().items())
        axes.set(title=title, xlabel=caption, xlim=(-1.7, 1.7), ylim=(2.2, -1.2), aspect=1, xticks=[], yticks=[])
    return figure


@click.command()
@click.argument("path", type=PATH_TYPE)
def main(path: Path) -> None:
    """Write the picture to PATH, such as docs/pose.png."""
    with atomic_path(path) as temporary_path:
        draw_figure().savefig(temporary_path, dpi=90)


if __name__ == "__main__":
    main()
