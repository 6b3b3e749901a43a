"""The binary's launcher, with a shell script as the packed program, and the systemd and logrotate files."""

import gzip
import shutil
import subprocess
import sys

import pytest

from support.cli import get_error_line, run_pupilmark
from support.paths import ROOT
from support.requirements import skip_unless

PACKAGING = ROOT / "packaging"


def pack_program(directory, version):
    program = directory / f"program-{version}"
    (program / "internal files").mkdir(parents=True)
    (program / "internal files/library.so").touch()
    (program / "pupilmark").write_text(
        f'#!/bin/sh\nread -r line\nprintf "%s|" {version} "$line" "$PATH" "$@"\nexit 3\n'
    )
    (program / "pupilmark").chmod(0o755)
    run_pupilmark(PACKAGING / "pack_binary.py", program, directory / "one file", command=sys.executable)
    return directory / "one file"


@pytest.fixture
def binary(tmp_path):
    return pack_program(tmp_path, "v1")


def run_binary(binary, *arguments, status=3, **environment):
    environment = {"PATH": "", "HOME": str(binary.parent / "my home"), "TMPDIR": str(binary.parent)} | environment
    return run_pupilmark(*arguments, command=binary, status=status, input="piped\n", env=environment)


def list_extracted_libraries(binary):
    return list(binary.parent.glob("my home/.cache/pupilmark/binary/*.*/internal files/library.so"))


def test_launcher_passes_arguments_input_environment_and_status(binary):
    for _ in ("extracts", "reuses"):
        result = run_binary(binary, "a b", "", "*")
        assert (result.stdout, result.stderr) == ("v1|piped||a b||*|", "")


def test_second_start_does_not_read_the_archive(binary):
    run_binary(binary)
    binary.write_bytes(binary.read_bytes()[:-100])
    assert run_binary(binary).stdout.startswith("v1|")


def test_deleted_file_is_extracted_again(binary):
    run_binary(binary)
    list_extracted_libraries(binary)[0].unlink()
    run_binary(binary)
    assert len(list_extracted_libraries(binary)) == 1


def test_new_binary_does_not_run_the_cached_old_one(binary, tmp_path):
    run_binary(binary)
    assert run_binary(pack_program(tmp_path, "v2")).stdout.startswith("v2|")


def test_truncated_binary_fails_without_caching(binary, tmp_path):
    binary.write_bytes(binary.read_bytes()[:-100])
    assert "cannot be extracted" in get_error_line(run_binary(binary, status=1))
    assert not list(tmp_path.glob("my home/.cache/pupilmark/binary/*"))


def test_concurrent_first_starts_all_run(binary):
    runs = [subprocess.Popen([binary], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) for _ in range(6)]
    assert [run.communicate()[0][:3] for run in runs] == [b"v1|"] * 6


@pytest.mark.parametrize("home", ["", "/dev/null"])
def test_unusable_cache_falls_back_to_the_temporary_directory(binary, home):
    result = run_binary(binary, HOME=home)
    assert result.stdout.startswith("v1|")
    assert f"using {binary.parent}/pupilmark-binary-" in result.stderr


def test_service_unit_is_valid(tmp_path):
    skip_unless(shutil.which("systemd-analyze"), "needs systemd")
    unit = (PACKAGING / "pupilmark.service").read_text()
    (tmp_path / "pupilmark.service").write_text(unit.replace("/usr/local/bin/pupilmark", sys.executable))
    assert (
        "pupilmark.service"
        not in run_pupilmark("verify", tmp_path / "pupilmark.service", command="systemd-analyze").stderr
    )


def test_service_restarts_with_the_camera_daemon():
    unit = (PACKAGING / "pupilmark.service").read_text()
    assert {"PartOf=nvargus-daemon.service", "Restart=always"} <= set(unit.splitlines())


def test_log_is_rotated_while_the_service_holds_it_open(tmp_path):
    logrotate = shutil.which("logrotate") or shutil.which("/usr/sbin/logrotate")
    skip_unless(logrotate, "needs logrotate")
    assert "append:/var/log/pupilmark.jsonl" in (PACKAGING / "pupilmark.service").read_text()
    configuration = tmp_path / "logrotate.conf"
    configuration.write_text((PACKAGING / "pupilmark.logrotate").read_text().replace("/var/log", str(tmp_path)))
    configuration.chmod(0o644)
    with (tmp_path / "pupilmark.jsonl").open("ab", buffering=0) as log:
        log.write(b"before\n")
        run_pupilmark("--force", "--state", tmp_path / "state", configuration, command=logrotate)
        log.write(b"after\n")
    assert gzip.decompress((tmp_path / "pupilmark.jsonl.1.gz").read_bytes()) == b"before\n"
    assert (tmp_path / "pupilmark.jsonl").read_bytes() == b"after\n"
