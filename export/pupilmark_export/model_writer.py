"""Writes a model directory, and leaves it unchanged if any file cannot be written."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import msgspec

from pupilmark import model
from pupilmark.backends.engine_check import encode_reference
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.model import Graph
from pupilmark.utils.atomic_write import atomic_path
from pupilmark.utils.versioned_json import encode_indented_json
from pupilmark_export.graph_description import describe_preprocessing
from pupilmark_export.report import ExportReport
from pupilmark_train.weights import Weights

MODEL_FILES = {
    model.MANIFEST_FILE,
    *(
        model.get_graph_file_name(role, variant)
        for role in get_args(NetworkRole)
        for variant in get_args(model.GraphVariant)
    ),
    *map(model.get_reference_file_name, get_args(NetworkRole)),
}


def write_model(
    output_directory: Path,
    graphs: Sequence[Graph],
    weights: Mapping[NetworkRole, Weights],
    report: ExportReport,
    calibration: dict[str, Any] | None,
) -> None:
    """Write `graphs`, their reference outputs and the manifest, and delete stale files of a previous model."""
    networks: dict[NetworkRole, model.NetworkEntry] = {}
    references: dict[str, bytes] = {}
    for graph in graphs:
        header = weights[graph.role].header
        origin = {
            "recipe": header.recipe.name,
            "weights_sha256": weights[graph.role].sha256,
            "training": header.progress,
        }
        graph_report = msgspec.to_builtins(report.graphs[graph.path.name])
        graph_report |= {"hardware": report.hardware}
        network = networks.setdefault(graph.role, model.NetworkEntry(graph.input_shape, origin, {}))
        network.variants[graph.variant] = model.VariantEntry(graph.crc32, graph.precision, graph_report)
        if graph.variant == "tensorrt":
            reference = references[model.get_reference_file_name(graph.role)] = encode_reference(graph)
            network.variants[graph.variant].reference_crc32 = zlib.crc32(reference)
    kind, schema = weights["landmarks"].network.input_spec.kind, weights["landmarks"].network.schema
    assert kind != "search" and kind != "eye"
    preprocessing = describe_preprocessing(kind, schema, has_eye_network="eye" in networks)
    manifest = model.Manifest(
        model.FORMAT_VERSION, report.target, schema.names, preprocessing, calibration, networks, kind, schema.spec
    )

    files = {model.MANIFEST_FILE: encode_indented_json(manifest)} | {graph.path.name: graph.content for graph in graphs}
    files |= references
    # Every file is written before any is renamed, and the manifest is renamed last. The directory itself is not
    # replaced, since it may be a mount point or the working directory of a process.
    with ExitStack() as staging:
        for name, content in files.items():
            staging.enter_context(atomic_path(output_directory / name)).write_bytes(content)
    for name in MODEL_FILES - set(files):
        (output_directory / name).unlink(missing_ok=True)
