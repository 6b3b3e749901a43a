"""A recipe: everything that defines a model and how it is trained, read from TOML."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.network_kinds import KIND_TRAITS, KindTraits, NetworkKind
from pupilmark.geometry.schema import ROLE_POSITIONS, LandmarkSchema, SchemaSpec
from pupilmark.utils.name_resolution import resolve_name_or_path
from pupilmark_dataset.labels import DATASETS
from pupilmark_dataset.readers.delimited_text import read_text
from pupilmark_dataset.schema_files import load_schema

_BUILT_IN_DIRECTORY = Path(__file__).parent / "recipes"
# The default `max_neighbors` above each point count. About 200 edges take a quarter of the INT8 graph's time.
_MAX_NEIGHBORS_BY_POINT_COUNT = {70: 2, 24: 3}

Channels = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Depth = Annotated[int, msgspec.Meta(ge=0, le=16)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Side = Annotated[int, msgspec.Meta(ge=32, le=1024)]
UnitFraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class BlockSpec(_Section, frozen=True):
    channels: Channels
    stride: Literal[1, 2, 4]


class LevelSpec(_Section, frozen=True):
    """One resolution of the layers after the pyramid. Each level after the first halves the one before."""

    channels: Channels
    down_blocks: Annotated[int, msgspec.Meta(ge=1, le=16)]
    up_blocks: Depth


class DetectorSpec(_Section, frozen=True):
    input_size: Side
    pyramid_scales: Annotated[int, msgspec.Meta(ge=1, le=4)]
    shared_blocks: Annotated[tuple[BlockSpec, ...], msgspec.Meta(min_length=1, max_length=16)]
    levels: Annotated[tuple[LevelSpec, ...], msgspec.Meta(min_length=1, max_length=6)]
    input_width: Side | None = None
    """For an input that is not square; `input_size` is then its height."""

    def __post_init__(self) -> None:
        strides = [block.stride for block in self.shared_blocks]
        # A stride of 4 rounds an odd size down, after which the pyramid's scales would not align.
        exact_stride = max(
            (math.prod(strides[: index + 1]) for index, stride in enumerate(strides) if stride == 4), default=1
        )
        multiple = max(self.stride, exact_stride << (self.pyramid_scales - 1))
        for side in self.shape:
            if side % multiple:
                raise ValueError(f"the input has a side of {side}, but these strides need a multiple of {multiple}")

    @property
    def shape(self) -> tuple[int, int]:
        return self.input_size, self.input_width or self.input_size

    @property
    def stride(self) -> int:
        """Input pixels per heatmap cell."""
        return math.prod(block.stride for block in self.shared_blocks)

    @property
    def grid(self) -> tuple[int, int]:
        """The heatmaps' height and width."""
        return self.shape[0] // self.stride, self.shape[1] // self.stride


class SpatialSpec(_Section, frozen=True):
    radius: Annotated[float, msgspec.Meta(ge=0)]
    """In interpupillary distances, on the face template."""
    global_landmarks: Annotated[tuple[str, ...], msgspec.Meta(min_length=2)]
    max_order: Annotated[int, msgspec.Meta(ge=1, le=32)]
    max_neighbors: Count | UnsetType = UNSET
    """Each landmark keeps at most this many sources: its nearest global landmark, and then the nearest others."""

    def adapt_to_schema(self, source: LandmarkSchema, schema: LandmarkSchema) -> "SpatialSpec":
        """Replace each global landmark of `source` that `schema` lacks with the nearest unused point of `schema`."""
        names = [name for name in self.global_landmarks if name in schema.names]
        for name in self.global_landmarks:
            if name not in schema.names:
                position = ROLE_POSITIONS.get(name) or source.template[source.names.index(name)]
                candidates = [schema.names[index] for index in np.abs(schema.template - position).argsort()]
                names += [candidate for candidate in candidates if candidate not in names][:1]
        limits = [limit for count, limit in _MAX_NEIGHBORS_BY_POINT_COUNT.items() if len(schema.names) > count]
        return replace(
            self, global_landmarks=tuple(names), max_neighbors=self.max_neighbors or min(limits, default=UNSET)
        )


class FrameSpec(_Section, frozen=True):
    """The loss of equation 7 and the augmentation of section 4.2 in the paper."""

    adaptive_wing: tuple[Positive, Positive, Positive, Positive]
    """Alpha, omega, epsilon and theta."""
    coordinate_weight: UnitFraction
    zoom: tuple[Positive, Positive]
    translation: UnitFraction
    rotation_degrees: Annotated[float, msgspec.Meta(ge=0, le=180)]


class LowresSpec(_Section, frozen=True):
    """A row of table 1 in Wang et al. (2016)."""

    branches: Annotated[int, msgspec.Meta(ge=1, le=8)] = 1
    masks: Annotated[int, msgspec.Meta(ge=0, le=8)] = 0
    head: Literal["plain", "extra-layer", "twice"] = "plain"
    distribution: bool = False
    dropout: tuple[UnitFraction, UnitFraction] = (0.25, 0.5)
    """After the convolutions, and after each dense layer."""
    varied_copies: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0
    """Augmented copies of each face, with varied boxes, lighting and sizes.

    0 gives one unaugmented copy, as in Wang et al.
    """


class EyeSpec(_Section, frozen=True):
    rendered: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
    edits: Annotated[int, msgspec.Meta(ge=0, le=100)]
    """Edited copies of each labeled close-up, with varied pupil sizes, glints and lowered eyelids."""
    extended_outputs: bool = False
    """Also predict the eye's roll, whether an eye is visible, and the confidence of the iris diameter."""


class TrainingSpec(_Section, frozen=True, kw_only=True):
    steps: Count | None = None
    epochs: Count | None = None
    """An epoch draws as many samples as there are training faces."""
    batch_size: Annotated[int, msgspec.Meta(ge=2, le=4096)]
    optimizer: Literal["muon", "adam", "adadelta"] = msgspec.field(default="muon", name="optimiser")
    learning_rate: Positive
    weight_decay: Annotated[float, msgspec.Meta(ge=0)] = 0
    tenth_at_epochs: tuple[Count, ...] | None = None
    """Epochs at which a constant learning rate is divided by 10. If None, it warms up and decays linearly to 0."""
    patience_epochs: Count | None = None
    """Stop after this many epochs without a lower training loss."""
    validation_fraction: Annotated[float, msgspec.Meta(gt=0, lt=1)] = msgspec.field(
        default=0.05, name="validation_share"
    )
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    data_echo: Annotated[int, msgspec.Meta(ge=1, le=16)] = 1
    """How many times each augmented sample is used, for a GPU that trains faster than the cores augment."""
    align_labels: bool = False
    """Subtract each public dataset's constant offset from pupilmark's point definitions, and train on all points."""

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of steps and epochs")


_TRANSFERABLE_KEYS = ("detector.input_size", "detector.input_width", "lowres.dropout", "lowres.varied_copies")
# The required and the optional sections of each task.
_SECTIONS_BY_TASK = {
    "landmarks": ({"detector"}, {"spatial"}),
    "frame": ({"detector", "frame"}, {"spatial"}),
    "lowres": ({"lowres"}, set()),
    "search": ({"detector"}, set()),
    "eye": ({"detector", "eye"}, set()),
}


class Recipe(_Section, frozen=True):
    name: str
    task: NetworkKind
    training: TrainingSpec
    detector: DetectorSpec | None = None
    spatial: SpatialSpec | None = None
    frame: FrameSpec | None = None
    lowres: LowresSpec | None = None
    eye: EyeSpec | None = None
    dataset_weights: dict[str, Positive] = {}
    """Relative sampling probability of each dataset. The weight of an unlisted one is its fraction of the faces."""
    landmarks: SchemaSpec | UnsetType = UNSET
    """A recipe file names the schema, and a stored recipe contains it. Unset for the schema of the task."""

    def __post_init__(self) -> None:
        for name in self.dataset_weights:
            if name not in DATASETS:
                raise ValueError(f"dataset_weights has {name!r}; expected one of {', '.join(DATASETS)}")
        if not self.traits.uses_search and (self.dataset_weights or self.training.align_labels):
            raise ValueError(f"a {self.task} recipe takes neither dataset_weights nor align_labels")
        required, optional = _SECTIONS_BY_TASK[self.task]
        present = {name for name in ("detector", "spatial", "frame", "lowres", "eye") if getattr(self, name)}
        for name in required ^ (present - optional):
            raise ValueError(f"a {self.task} recipe {'needs a' if name in required else 'takes no'} [{name}] section")
        if self.lowres and self.training.optimizer == "muon":
            raise ValueError('a lowres recipe needs optimiser = "adam" or "adadelta"')
        if self.detector and self.detector.input_width and not self.traits.takes_full_image:
            raise ValueError("only a frame recipe takes an input_width")
        if self.landmarks is not UNSET and self.task not in ("landmarks", "frame"):
            raise ValueError(f"a {self.task} recipe takes no landmarks; only a landmarks or a frame recipe does")
        if self.spatial:
            # `with_schema` replaces a role that the schema lacks with its nearest point.
            names = [*self.schema.names, *(ROLE_POSITIONS if self.landmarks else [])]
            for name in self.spatial.global_landmarks:
                if name not in names:
                    raise ValueError(f"{name!r} is not a landmark; choose from {', '.join(self.schema.names)}")

    @property
    def schema(self) -> LandmarkSchema:
        return LandmarkSchema.from_spec(self.landmarks) if self.landmarks else self.traits.schema

    def with_schema(self, schema: LandmarkSchema) -> "Recipe":
        """Return this recipe for the landmarks of `schema`. Call it again once `schema` has a mean shape."""
        if not schema.spec.mean_shape:
            return replace(self, landmarks=schema.spec)
        spatial = self.spatial and self.spatial.adapt_to_schema(self.schema, schema)
        return replace(self, landmarks=UNSET if schema is self.traits.schema else schema.spec, spatial=spatial)

    @property
    def traits(self) -> KindTraits:
        return KIND_TRAITS[self.task]

    def list_network_differences(self, other: "Recipe") -> list[str]:
        """Return the keys that prevent one recipe's convolutions from loading into the other's, with both values."""
        first, second = self._get_network_keys(), other._get_network_keys()
        keys = ["task"] if self.task != other.task else sorted(first | second)
        return [
            key if isinstance(first.get(key), tuple) else f"{key} ({first.get(key)} against {second.get(key)})"
            for key in keys
            if first.get(key) != second.get(key)
        ]

    def _get_network_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"task": self.task}
        for name in ("detector", "lowres"):
            if section := getattr(self, name):
                keys |= {f"{name}.{key}": value for key, value in msgspec.structs.asdict(section).items()}
        return {key: value for key, value in keys.items() if key not in _TRANSFERABLE_KEYS}

    def with_training(self, **changes: Any) -> "Recipe":
        return replace(self, training=replace(self.training, **changes))


def list_built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN_DIRECTORY.glob("*.toml"))}


def resolve_recipe_path(name_or_path: str) -> Path:
    path = resolve_name_or_path(name_or_path, list_built_in_recipes(), Path.is_file)
    if not path.is_file():
        names = ", ".join(list_built_in_recipes())
        raise PupilmarkError(f"{name_or_path}: no such recipe; choose from {names}, or pass a TOML file")
    return path


def load_recipe(
    name_or_path: str, landmarks: str | None = None, default_schema: LandmarkSchema | None = None
) -> Recipe:
    """Load a built-in recipe or a TOML file. Raise PupilmarkError if it is missing or invalid.

    `landmarks` overrides the recipe's key of that name. Without either, the recipe gets `default_schema`, if given.
    """
    path = resolve_recipe_path(name_or_path)
    with wrap_errors(path, "is not a valid recipe", msgspec.MsgspecError):
        document = msgspec.toml.decode(read_text(path))
        recipe_landmarks = document.pop("landmarks", None)
        if not isinstance(recipe_landmarks, str | None):
            raise msgspec.ValidationError(f"landmarks is {recipe_landmarks!r}; expected a schema's name or path")
        schema = default_schema
        if landmarks is not None:
            schema = load_schema(landmarks)
        elif recipe_landmarks is not None:
            schema = load_schema(recipe_landmarks, path.parent)
        if schema is None:
            return msgspec.convert(document, Recipe)
        return msgspec.convert(document | {"landmarks": msgspec.to_builtins(schema.spec)}, Recipe).with_schema(schema)
