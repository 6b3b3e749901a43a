import json
from pathlib import Path

import msgspec
import pytest

from pupilmark import PupilmarkError
from pupilmark.utils.versioned_json import decode_versioned


class Report(msgspec.Struct):
    format_version: int
    duration_ms: float


MIGRATIONS = {2: lambda old: {"duration_s": old["seconds"]}, 3: lambda old: {"duration_ms": 1000 * old["duration_s"]}}


def decode_report(**document):
    return decode_versioned(Path("report.json"), json.dumps(document).encode(), Report, 4, MIGRATIONS)


@pytest.mark.parametrize(
    ("version", "fields"), [(2, {"seconds": 2}), (3, {"duration_s": 2}), (4, {"duration_ms": 2e3})]
)
def test_migrations_apply_in_order_from_the_stored_version(version, fields):
    assert decode_report(format_version=version, **fields) == Report(4, 2000)


@pytest.mark.parametrize(("version", "advice"), [(1, "create the file again"), (5, "upgrade pupilmark")])
def test_unsupported_version_gets_the_matching_advice(version, advice):
    with pytest.raises(PupilmarkError, match=f"format version {version}; expected 2 to 4: {advice}"):
        decode_report(format_version=version)


def test_migration_of_a_document_with_a_missing_key_raises():
    with pytest.raises(PupilmarkError, match="is damaged"):
        decode_report(format_version=2)
