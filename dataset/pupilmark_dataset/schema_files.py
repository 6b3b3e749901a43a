"""Loads the landmark schema that `--landmarks` names: a built-in one, or a user's TOML file."""

from pathlib import Path

import msgspec
import numpy as np

from pupilmark.arrays import Points
from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema, SchemaSpec, get_mirrored_name
from pupilmark_dataset.readers.delimited_text import read_text

BUILT_IN_SCHEMA_PATHS = {name: Path(__file__).parent / "schemas" / f"{name}.toml" for name in ("ibug68", "wflw98")}
MIN_SHAPE_EXTENT = 0.6
"""In interpupillary distances. The next frame's crop is fitted to the landmarks, and closer ones make it unstable."""
_MAX_POINT_DISTANCE = 4  # from the eyes, in interpupillary distances
# In interpupillary distances. Faces that are all turned one way make a midline point up to 0.7 asymmetric.
_MIN_MISPAIRED_ASYMMETRY, _MAX_ASYMMETRY = 0.2, 0.7


def load_schema(name_or_path: str, directory: Path = Path()) -> LandmarkSchema:
    """Load `default`, a built-in schema, or a TOML file, whose path is relative to `directory`.

    Raises:
        PupilmarkError: The file is missing or invalid.
    """
    if name_or_path.lower() == DEFAULT_SCHEMA.name:
        return DEFAULT_SCHEMA
    path = BUILT_IN_SCHEMA_PATHS.get(name_or_path.lower(), directory / name_or_path)
    if not path.is_file():
        names = ", ".join([DEFAULT_SCHEMA.name, *BUILT_IN_SCHEMA_PATHS])
        raise PupilmarkError(f"{name_or_path}: no such landmark schema; choose from {names}, or pass a TOML file")
    with wrap_errors(path, "is not a valid landmark schema", msgspec.MsgspecError):
        spec = msgspec.convert({"name": path.stem} | msgspec.toml.decode(read_text(path)), SchemaSpec)
    schema = LandmarkSchema.from_spec(spec)
    for role, indices in schema.role_indices.items():
        counterparts = schema.role_indices.get(get_mirrored_name(role), [])
        if counterparts and {schema.mirror_indices[index] for index in indices} != set(counterparts):
            raise PupilmarkError(
                f"{path}: the points of {role} do not mirror those of {get_mirrored_name(role)}; "
                "add them to mirror_pairs"
            )
    if spec.mean_shape:
        check_mean_shape(schema, schema.template)
    return schema


def measure_extent(points: Points) -> float:
    """Return the largest distance between two of `points`; 0 if there are none."""
    return float(np.abs(points[:, None] - points).max(initial=0))


def check_mean_shape(schema: LandmarkSchema, shape: Points) -> None:
    """Raise PupilmarkError if the (n,) `shape` cannot define a face crop, or contradicts the mirror pairs."""
    names, subject = schema.names, f"landmark schema {schema.name}"
    if (extent := measure_extent(shape)) < MIN_SHAPE_EXTENT:
        raise PupilmarkError(
            f"{subject}: its points span {extent:.2f} pupil distances; expected at least {MIN_SHAPE_EXTENT}, since "
            "they position the face crop: add points that are farther apart, such as the eye corners"
        )
    if (distance := np.abs(shape).max()) > _MAX_POINT_DISTANCE:
        raise PupilmarkError(
            f"{subject}: {names[np.abs(shape).argmax()]} lies {distance:.1f} pupil distances from the eyes; "
            f"expected at most {_MAX_POINT_DISTANCE}: check its labels, or remove it"
        )
    for index, distances in enumerate(np.abs(shape[:, None].conjugate() + shape)):
        asymmetry, nearest = distances[schema.mirror_indices[index]], int(distances.argmin())
        if asymmetry > max(_MIN_MISPAIRED_ASYMMETRY, 3 * distances[nearest]):
            raise PupilmarkError(
                f"{subject}: the mirror image of {names[index]} lies at {names[nearest]}, not at "
                f"{names[schema.mirror_indices[index]]}; correct mirror_pairs, or the labels"
            )
        if asymmetry > _MAX_ASYMMETRY:
            raise PupilmarkError(
                f"{subject}: {names[index]} has no counterpart on the other side of the face; "
                "add one to points and mirror_pairs, since training mirrors the images"
            )
