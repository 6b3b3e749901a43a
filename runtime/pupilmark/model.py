"""An exported model: a directory with `model.json` and one ONNX graph for each network and variant."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.network_kinds import KIND_TRAITS, KindTraits, NetworkKind, NetworkRole
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema, SchemaSpec
from pupilmark.utils.name_resolution import resolve_name_or_path
from pupilmark.utils.versioned_json import decode_versioned

FORMAT_VERSION = 1
MANIFEST_FILE = "model.json"
SHIPPED_MODELS_DIRECTORY = Path(__file__).parent / "models"

GraphVariant = Literal["cpu", "tensorrt"]
Precision = Literal["fp32", "fp16", "int8"]
OUTPUT_NAMES: dict[NetworkRole, tuple[str, ...]] = {
    "landmarks": ("landmarks", "confidence", "score"),
    "search": ("crops", "score"),
    "eye": ("ellipses", "openness", "chances"),
}

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class VariantEntry(msgspec.Struct, omit_defaults=True):
    crc32: int
    precision: Precision
    report: dict[str, Any]
    """The export's measurements. Inference does not read them."""
    reference_crc32: int | None = None
    """The checksum of the reference outputs that validate a GPU engine; None if the directory stores none."""


class NetworkEntry(msgspec.Struct):
    input_shape: tuple[_Positive, _Positive, _Positive, _Positive]
    origin: dict[str, Any]
    variants: dict[GraphVariant, VariantEntry] = msgspec.field(name="forms")


class Manifest(msgspec.Struct):
    """The content of `model.json`."""

    format_version: int
    target: str
    landmark_names: tuple[str, ...]
    preprocessing: dict[str, Any]
    calibration: dict[str, Any] | None
    networks: dict[NetworkRole, NetworkEntry]
    kind: Literal["landmarks", "frame", "lowres"] = "landmarks"
    """The kind of the landmark network."""
    schema: SchemaSpec | None = None
    """None in older files, whose schema is that of `kind`."""


@dataclass(frozen=True)
class Graph:
    """The content of one ONNX file, with the metadata that a backend needs to run it."""

    kind: NetworkKind
    variant: GraphVariant
    precision: Precision
    input_shape: tuple[int, int, int, int]
    content: bytes
    directory: Path = Path()
    reference_crc32: int | None = None
    schema: LandmarkSchema = DEFAULT_SCHEMA

    @property
    def role(self) -> NetworkRole:
        return KIND_TRAITS[self.kind].role

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(self.kind, *self.input_shape[2:])

    @property
    def path(self) -> Path:
        return self.directory / get_graph_file_name(self.role, self.variant)

    @property
    def crc32(self) -> int:
        return zlib.crc32(self.content)

    def read_reference(self) -> bytes | None:
        """Return the content of this graph's reference file; None if the model stores none."""
        if self.reference_crc32 is None:
            return None
        return _read_verified(self.directory / get_reference_file_name(self.role), self.reference_crc32)


def list_shipped_models() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED_MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILE}"))


def get_graph_file_name(role: NetworkRole, variant: GraphVariant) -> str:
    return f"{role}.{variant}.onnx"


def get_reference_file_name(role: NetworkRole) -> str:
    return f"{role}.reference.npz"


def _read_verified(path: Path, crc32: int) -> bytes:
    with wrap_errors(path, "cannot be read", advice="copy the complete model directory again"):
        content = path.read_bytes()
    if zlib.crc32(content) != crc32:
        kind = "graph" if path.suffix == ".onnx" else "file"
        raise PupilmarkError(
            f"{path}: not the {kind} that {MANIFEST_FILE} describes; copy the complete model directory again"
        )
    return content


def _has_manifest(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file()


@dataclass(frozen=True)
class Model:
    """A model directory and its validated manifest. Graphs are read on demand."""

    directory: Path
    manifest: Manifest
    schema: LandmarkSchema

    @classmethod
    def open(cls, name_or_directory: str | os.PathLike[str] | None = None) -> "Model":
        """Open a model directory or a shipped model by name; None opens the shipped default.

        Raises:
            PupilmarkError: `model.json` is missing, corrupt, inconsistent or of an unsupported format version.
        """
        shipped_paths = {name: SHIPPED_MODELS_DIRECTORY / name for name in list_shipped_models()}
        directory = resolve_name_or_path(
            name_or_directory or SHIPPED_MODELS_DIRECTORY / "default", shipped_paths, _has_manifest
        )
        if not _has_manifest(directory):
            problem = (
                "is a file"
                if directory.is_file()
                else f"has no {MANIFEST_FILE}"
                if directory.is_dir()
                else "does not exist"
            )
            advice = f"pass a directory that `pupilmark export` wrote, or the name {' or '.join(shipped_paths)}"
            raise PupilmarkError(f"{directory}: not a model (it {problem}); {advice}")
        with wrap_errors(directory / MANIFEST_FILE, "cannot be read"):
            manifest = decode_versioned(
                directory / MANIFEST_FILE, (directory / MANIFEST_FILE).read_bytes(), Manifest, FORMAT_VERSION
            )
        traits = KIND_TRAITS[manifest.kind]
        required_roles = {"landmarks", "search"} if traits.uses_search else {"landmarks"}
        schema = LandmarkSchema.from_spec(manifest.schema) if manifest.schema else traits.schema
        has_valid_schema = manifest.landmark_names == schema.names and schema.spec.mean_shape
        if not has_valid_schema or set(manifest.networks) - {"eye"} != required_roles:
            raise PupilmarkError(
                f"{directory / MANIFEST_FILE}: its landmark_names or networks do not match its schema or its kind "
                f"{manifest.kind!r}; export the model again"
            )
        return cls(directory, manifest, schema)

    @property
    def traits(self) -> KindTraits:
        """The traits of the landmark network's kind."""
        return KIND_TRAITS[self.manifest.kind]

    def has_network(self, role: NetworkRole) -> bool:
        return role in self.manifest.networks

    def has_variant(self, variant: GraphVariant) -> bool:
        return all(variant in network.variants for network in self.manifest.networks.values())

    def load_graph(self, role: NetworkRole, variant: GraphVariant) -> Graph:
        """Read the graph of one network and verify its checksum.

        Raises:
            PupilmarkError: the model lacks `role` or `variant`, or the file is unreadable or corrupt.
        """
        if not self.has_variant(variant):
            raise PupilmarkError(f"{self.directory}: has no {variant} graphs; export it with --target jetson or rtx")
        if role not in self.manifest.networks:
            raise PupilmarkError(
                f"{self.directory}: has no {role} network; use the default model, or export one with pupil landmarks"
            )
        network, kind = self.manifest.networks[role], self.manifest.kind if role == "landmarks" else role
        entry = network.variants[variant]
        content = _read_verified(self.directory / get_graph_file_name(role, variant), entry.crc32)
        return Graph(
            kind,
            variant,
            entry.precision,
            network.input_shape,
            content,
            self.directory,
            entry.reference_crc32,
            self.schema,
        )
