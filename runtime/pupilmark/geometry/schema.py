"""Landmark schemas. Left and right are the subject's: the right eye is on the image's left."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import msgspec
import numpy as np

from pupilmark.arrays import Points
from pupilmark.errors import PupilmarkError

SIDES = ("right", "left")
MAX_POINT_COUNT = 256
SIDE_IN_PUPIL_DISTANCES = 2.6
"""The side of the standard face crop, which the search network proposes."""
STANDARD_CROP_CENTER = 0.4j
"""The center of the standard face crop, in the frame of `LandmarkSchema.template`."""
_MIN_CROP_MARGIN = 0.3  # around the template, in interpupillary distances
_OPPOSITE_SIDES = {"right": "left", "left": "right"}
_EYE_OUTLINE_PARTS = ("outer", "upper", "inner", "lower")
RESERVED_NAMES = {"box", *(f"{side}_eye_{part}" for side in SIDES for part in ("pupil", "iris"))}
"""A record's other positions, whose CSV columns also end in _x and _y."""
_NAME_PATTERN = re.compile(r"[a-z0-9]+(_[a-z0-9]+)*")

_TYPICAL_FACE = {
    "right_brow_outer": -0.915 - 0.215j,
    "right_brow_inner": -0.195 - 0.27j,
    "left_brow_inner": 0.195 - 0.27j,
    "left_brow_outer": 0.915 - 0.215j,
    "right_eye_outer": -0.695 + 0j,
    "right_eye_upper": -0.5 - 0.075j,
    "right_eye_inner": -0.3 + 0.025j,
    "right_eye_lower": -0.51 + 0.055j,
    "left_eye_inner": 0.3 + 0.025j,
    "left_eye_upper": 0.5 - 0.075j,
    "left_eye_outer": 0.695 + 0j,
    "left_eye_lower": 0.51 + 0.055j,
    "right_pupil": -0.5 + 0j,
    "left_pupil": 0.5 + 0j,
    "nose_tip": 0.57j,
    "mouth_right": -0.435 + 1.05j,
    "mouth_left": 0.435 + 1.05j,
}
ROLE_POSITIONS = _TYPICAL_FACE | {f"{side}_eye": _TYPICAL_FACE[f"{side}_pupil"] for side in SIDES}
"""The roles that a point can have, with their template positions: the 17 default landmarks, and the eye centers."""
PUPIL_ROLES = tuple(f"{side}_pupil" for side in SIDES)
EYE_OUTLINE_ROLES = tuple(f"{side}_eye_{part}" for side in SIDES for part in _EYE_OUTLINE_PARTS)


def get_mirrored_name(name: str) -> str:
    """Return `name` with the words left and right exchanged."""
    return "_".join(_OPPOSITE_SIDES.get(word, word) for word in name.split("_"))


class SchemaSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A schema as a user's TOML file, a weights file and `model.json` store it."""

    points: tuple[str, ...]
    name: str = "custom"
    mirror_pairs: tuple[tuple[str, str], ...] = ()
    """Points whose names differ only in the words left and right are paired without an entry."""
    roles: dict[str, str | tuple[str, ...]] = {}
    """For a key of `ROLE_POSITIONS`: the point that has the role, or several to average. A point that is named after
    a role has it without an entry."""
    mean_shape: dict[str, tuple[float, float]] = {}
    """Each point's x and y in the frame of `LandmarkSchema.template`. Empty until it is fitted to labels."""

    def __post_init__(self) -> None:
        if not 2 <= len(self.points) <= MAX_POINT_COUNT:
            raise ValueError(f"points has {len(self.points)} names; expected 2 to {MAX_POINT_COUNT}")
        for name in self.points:
            if not _NAME_PATTERN.fullmatch(name):
                raise ValueError(f"points has {name!r}; expected lowercase words joined by _, such as nose_tip")
            if name in RESERVED_NAMES:
                raise ValueError(f"points has {name!r}, which names other columns of the records; rename it")
        paired_names = [name for pair in self.mirror_pairs for name in pair]
        for key, names in (("points", self.points), ("mirror_pairs", paired_names)):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"{key} has {repeated[0]} more than once; expected each name once")
        for role, role_names in self.roles.items():
            if role not in ROLE_POSITIONS or not role_names:
                raise ValueError(f"roles has {role} = {role_names!r}; expected points for {', '.join(ROLE_POSITIONS)}")
        role_points = [name for names in self.get_role_points().values() for name in names]
        for key, names in (("mirror_pairs", paired_names), ("roles", role_points), ("mean_shape", [*self.mean_shape])):
            if unknown := [name for name in names if name not in self.points]:
                raise ValueError(f"{key} has {unknown[0]!r}, which is not in points")
        if self.mean_shape:
            for name in self.points:
                if not (np.abs(self.mean_shape.get(name, np.nan)) <= 10).all():
                    raise ValueError(f"mean_shape has no valid {name}; expected x and y within 10 pupil distances")

    def get_role_points(self) -> dict[str, tuple[str, ...]]:
        """Return the names of the points of each role that the schema has."""
        roles = {name: name for name in self.points if name in ROLE_POSITIONS} | self.roles
        return {role: (names,) if isinstance(names, str) else names for role, names in roles.items()}


@dataclass(frozen=True, eq=False, repr=False)
class LandmarkSchema:
    """The landmarks that a model reports. Index lists of paired features are in the order of `SIDES`."""

    spec: SchemaSpec
    names: tuple[str, ...]
    template: Points
    """(n,) a typical face, in interpupillary distances from the midpoint of the pupils; y points down. NaN if `spec`
    has no mean shape yet, which is never so for a network or a model."""
    mirror_indices: list[int]
    """For each landmark, the index of its counterpart in a mirrored image."""
    role_indices: dict[str, list[int]]
    """For each key of `ROLE_POSITIONS` that the schema has, the points whose mean is that landmark."""
    eye_indices: list[int]
    """The pupils, or else the eye centers. Empty unless each is a single point; see `eye_center_indices`."""
    eye_center_indices: list[list[int]]
    """For each eye, the points whose mean is its pupil, or else its center. Empty if the schema has no eyes."""
    pupil_indices: list[int]
    """Empty if the schema has no pupils."""
    eye_outline_indices: list[list[int]]
    """For each eye: the outer corner, upper lid, inner corner and lower lid; of a role with several points, the first.
    Empty if the schema has none."""
    mouth_indices: list[int]
    """The corners of the mouth. Empty if the schema has none."""
    crop_side: float
    """The side of the face crop in interpupillary distances: the standard crop's, or more if the points need it."""
    crop_center: complex
    """In the frame of `template`."""

    @staticmethod
    def from_spec(spec: SchemaSpec) -> "LandmarkSchema":
        """Return the schema of `spec`. Equal specs give the same object, so schemas are compared with `is`."""
        return _decode_schema(msgspec.json.encode(spec, order="deterministic"))

    @staticmethod
    def from_template(template: Mapping[str, complex], name: str = "custom") -> "LandmarkSchema":
        """Derive the mirror pairs and the roles from the names, such as `right_pupil` and `mouth_right`."""
        return LandmarkSchema.from_spec(SchemaSpec(tuple(template), name)).with_template(template.values())

    def with_template(self, template: Iterable[complex]) -> "LandmarkSchema":
        points = zip(self.names, map(complex, template), strict=True)
        mean_shape = {name: (round(point.real, 4) + 0.0, round(point.imag, 4) + 0.0) for name, point in points}
        return self.from_spec(msgspec.structs.replace(self.spec, mean_shape=mean_shape))

    @property
    def name(self) -> str:
        return self.spec.name

    def require_roles(self, roles: Iterable[str], feature: str) -> None:
        """Raise PupilmarkError, naming `feature` and the missing points, unless the schema has all of `roles`."""
        if missing := [role for role in roles if role not in self.role_indices]:
            raise PupilmarkError(
                f"{feature} needs the landmarks {', '.join(missing)}, which the model's schema {self.name} lacks; "
                "use the default model, or train one whose schema has them"
            )

    def __repr__(self) -> str:
        return f"LandmarkSchema({self.name!r}, {len(self.names)} points)"

    def __reduce__(self) -> tuple[object, ...]:
        return LandmarkSchema.from_spec, (self.spec,)  # keeps `is` valid in other processes and in deep copies


@cache
def _decode_schema(content: bytes) -> LandmarkSchema:
    spec = msgspec.json.decode(content, type=SchemaSpec)
    index_by_name = {name: index for index, name in enumerate(spec.points)}
    roles = {role: [index_by_name[name] for name in names] for role, names in spec.get_role_points().items()}
    pairs = dict(spec.mirror_pairs) | {second: first for first, second in spec.mirror_pairs}

    def find_mirror_index(name: str) -> int:
        mirrored_name = get_mirrored_name(name)
        is_implicit_pair = mirrored_name in index_by_name and mirrored_name not in pairs
        return index_by_name[pairs.get(name, mirrored_name if is_implicit_pair else name)]

    def find_pair(*patterns: str) -> list[list[int]]:
        """Return the points of the roles `patterns` on each side, or nothing if any role is missing."""
        names = [[pattern.format(side) for pattern in patterns] for side in SIDES]
        is_complete = roles.keys() >= {*names[0], *names[1]}
        return [[index for name in side for index in roles[name]] for side in names] if is_complete else []

    def find_first_points(pattern: str) -> list[int]:
        return [indices[0] for indices in find_pair(pattern)]

    outline_pairs = [find_first_points(f"{{}}_eye_{part}") for part in _EYE_OUTLINE_PARTS]
    eye_centers = (
        find_pair("{}_pupil")
        or find_pair("{}_eye")
        or find_pair(*(f"{{}}_eye_{part}" for part in _EYE_OUTLINE_PARTS))
        or find_pair("{}_eye_outer", "{}_eye_inner")
    )
    template = np.array([complex(*spec.mean_shape.get(name, (np.nan, np.nan))) for name in spec.points])
    crop_side, crop_center = _enclose_template(template if spec.mean_shape else np.zeros(1, complex))
    return LandmarkSchema(
        spec=spec,
        names=spec.points,
        template=template,
        mirror_indices=[find_mirror_index(name) for name in spec.points],
        role_indices=roles,
        eye_indices=[indices[0] for indices in eye_centers] if sum(map(len, eye_centers)) == 2 else [],
        eye_center_indices=eye_centers,
        pupil_indices=find_first_points("{}_pupil"),
        eye_outline_indices=list(map(list, zip(*outline_pairs, strict=True))) if all(outline_pairs) else [],
        mouth_indices=find_first_points("mouth_{}"),
        crop_side=crop_side,
        crop_center=crop_center,
    )


def _enclose_template(template: Points) -> tuple[float, complex]:
    """Return the side and the center of the standard crop, enlarged and shifted vertically to contain `template`.

    Trained weights depend on this rule.
    """
    top, bottom = template.imag.min() - _MIN_CROP_MARGIN, template.imag.max() + _MIN_CROP_MARGIN
    side = max(SIDE_IN_PUPIL_DISTANCES, bottom - top, 2 * (np.abs(template.real).max() + _MIN_CROP_MARGIN))
    return float(side), complex(0, min(max(STANDARD_CROP_CENTER.imag, bottom - side / 2), top + side / 2))


DEFAULT_SCHEMA = LandmarkSchema.from_template(_TYPICAL_FACE, "default")
FIVE_POINT_SCHEMA = LandmarkSchema.from_template(
    {name: ROLE_POSITIONS[name] for name in ("right_eye", "left_eye", "nose_tip", "mouth_right", "mouth_left")},
    "five-point",
)
"""The schema of the low-resolution models. Each eye landmark is the eye's center, not its pupil."""

# Only for code that is specific to the default schema. Labels, networks and faces carry their own.
NAMES = DEFAULT_SCHEMA.names
LANDMARK_INDEX = {name: index for index, name in enumerate(NAMES)}
FACE_TEMPLATE = DEFAULT_SCHEMA.template
MIRROR_INDICES = DEFAULT_SCHEMA.mirror_indices
PUPIL_INDICES = DEFAULT_SCHEMA.pupil_indices
EYE_OUTLINE_INDICES = DEFAULT_SCHEMA.eye_outline_indices
MOUTH_INDICES = DEFAULT_SCHEMA.mouth_indices
