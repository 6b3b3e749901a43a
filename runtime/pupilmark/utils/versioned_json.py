"""JSON documents that carry a `format_version`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pupilmark.errors import PupilmarkError, wrap_errors

Document = TypeVar("Document")
Migration = Callable[[dict[str, Any]], dict[str, Any]]
"""Converts a decoded document from one format version to the next."""


class _Versioned(msgspec.Struct):
    format_version: int


def decode_versioned(
    path: Path,
    content: bytes,
    document_type: type[Document],
    version: int,
    migrations: Mapping[int, Migration] | None = None,
) -> Document:
    """Decode `content`, which was read from `path`, as `document_type` at format `version`.

    `migrations[n]` converts version n to version n + 1. Raises PupilmarkError if `content` is invalid or its version is
    unsupported.
    """
    migrations, oldest_version = migrations or {}, version
    while oldest_version - 1 in migrations:
        oldest_version -= 1
    with wrap_errors(path, "is damaged or not pupilmark's", msgspec.DecodeError, UnicodeDecodeError, KeyError):
        text = content.decode("utf-8-sig")
        stored_version = msgspec.json.decode(text, type=_Versioned).format_version
        if stored_version == version:
            return msgspec.json.decode(text, type=document_type)
        if not oldest_version <= stored_version < version:
            supported = f"{oldest_version} to {version}" if oldest_version < version else version
            advice = "upgrade pupilmark" if stored_version > version else "create the file again with this pupilmark"
            raise PupilmarkError(f"{path}: format version {stored_version}; expected {supported}: {advice}")
        document = msgspec.json.decode(text)
        for source_version in range(stored_version, version):
            document = migrations[source_version](document)
        return msgspec.json.decode(msgspec.json.encode(document | {"format_version": version}), type=document_type)


def encode_indented_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"
