"""The package installed outside the checkout, and the one-file binary."""

import json
import re
import shutil
import subprocess
import sys

import msgspec
import pytest
from packaging.requirements import Requirement

from support.cli import get_error_line, run_pupilmark
from support.paths import LIVE_PORTRAIT, PORTRAIT, ROOT
from support.records import compute_error_percent, get_record_points, parse_records

device_commands = pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["doctor"], "self-test passed"),
        (["bench", "--frames", 10], "fps"),
        (["eval", ROOT / "tests/released/0.1.0/inputs/faces"], "median"),
    ],
    ids=["doctor", "bench", "eval"],
)


def install_package(requirement, directory):
    subprocess.run([sys.executable, "-m", "venv", directory / "env"], check=True)
    subprocess.run(
        [directory / "env/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", requirement], check=True
    )
    return directory / "env/bin/pupilmark"


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, ROOT], check=True, capture_output=True)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def package_url(request, wheel_path):
    return wheel_path.as_uri() if request.param == "wheel" else f"git+file://localhost{ROOT}"


@pytest.fixture(scope="module")
def plain_install(package_url, tmp_path_factory):
    """The `run_pupilmark` options for a new environment that has the package without extras."""
    directory = tmp_path_factory.mktemp("plain")
    return {"command": install_package(f"pupilmark @ {package_url}", directory), "cwd": directory}


@pytest.mark.install
def test_built_package_is_under_20_mb(wheel_path):
    assert wheel_path.stat().st_size < 20e6


@pytest.mark.install
def test_plain_install_has_no_torch(plain_install):
    assert not list(plain_install["cwd"].glob("env/lib/*/site-packages/torch"))


@pytest.mark.install
def test_plain_install_detects_a_face(plain_install, face):
    (record,) = parse_records(run_pupilmark("run", PORTRAIT, **plain_install).stdout)
    assert compute_error_percent(get_record_points(record), face.points) < 0.5


@pytest.mark.install
@device_commands
def test_plain_install_runs_device_command(plain_install, arguments, expected):
    assert expected in run_pupilmark(*arguments, **plain_install).stdout


@pytest.mark.install
def test_plain_install_names_the_extra_that_demo_needs(plain_install):
    assert 'pip install ".[all]"' in get_error_line(run_pupilmark("demo", status=1, **plain_install))


@pytest.mark.install
def test_install_with_all_extras_runs_the_demo(package_url, tmp_path):
    command = install_package(f"pupilmark[all] @ {package_url}", tmp_path)
    assert "drift" in run_pupilmark("demo", command=command, cwd=tmp_path).stdout


def list_requirement_names(extra, kernel):
    """Return the names that pip would install for `pupilmark[extra]`, on Python 3.10 and the Linux release `kernel`."""
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["project"]
    names = set()
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"].get(extra, [])):
        if not requirement.marker or requirement.marker.evaluate(
            {"platform_release": kernel, "python_version": "3.10"}
        ):
            names.add(requirement.name)
            if requirement.name == "pupilmark":
                names.update(*(list_requirement_names(other, kernel) for other in requirement.extras))
    return names


@pytest.mark.parametrize(("kernel", "expected"), [("5.15.148-tegra", False), ("6.8.0-45-generic", True)])
def test_plain_install_keeps_a_jetsons_own_onnxruntime(kernel, expected):
    assert ("onnxruntime" in list_requirement_names(None, kernel)) == expected


@pytest.mark.parametrize("extra", ["cpu", "all", "dev"], ids=["readme", "make-demo", "make-test"])
def test_extras_install_onnxruntime_on_a_jetson(extra):
    assert "onnxruntime" in list_requirement_names(extra, "5.15.148-tegra")


@pytest.mark.parametrize("command", ["trace", "data"])
def test_command_that_runs_no_network_imports_no_backend(command):
    imports = run_pupilmark("-X", "importtime", "-m", "pupilmark", command, "--help", command=sys.executable).stderr
    assert "pupilmark.cli.options" in imports
    assert "onnxruntime" not in imports
    assert set(re.findall(r"pupilmark\.backends\.(\w+)", imports)) <= {"base"}  # the abstract interface


@pytest.fixture(scope="module")
def isolated_binary(tmp_path_factory):
    """The `run_pupilmark` options for a copy of the binary, with an empty PATH and a new home directory."""
    directory = tmp_path_factory.mktemp("binary")
    command = shutil.copy(ROOT / "dist/pupilmark", directory)
    return {"command": command, "cwd": directory, "env": {"PATH": "", "HOME": str(directory)}}


@pytest.mark.binary
def test_binary_runs_on_an_image_and_a_video(isolated_binary, face, video_path):
    result = run_pupilmark("run", PORTRAIT, video_path, "--draw", "drawn", "--eye-crops", "eyes", **isolated_binary)
    records = parse_records(result.stdout)
    assert len(records) == 51
    assert compute_error_percent(get_record_points(records[0]), face.points) < 0.5


@pytest.mark.binary
def test_binary_gives_the_same_records_with_jobs(isolated_binary, video_path):
    serial, parallel = (
        run_pupilmark("run", video_path, PORTRAIT, "--jobs", job_count, **isolated_binary) for job_count in (1, 2)
    )
    assert parallel.stdout == serial.stdout != ""


@pytest.mark.binary
@device_commands
def test_binary_runs_device_command(isolated_binary, arguments, expected):
    assert expected in run_pupilmark(*arguments, **isolated_binary).stdout


@pytest.mark.binary
def test_binary_is_extracted_once(isolated_binary):
    for _ in range(2):
        run_pupilmark("--version", **isolated_binary)
    assert len(list(isolated_binary["cwd"].glob(".cache/pupilmark/binary/*.*"))) == 1


@pytest.mark.binary
def test_binary_reports_that_export_is_unavailable(isolated_binary):
    assert "binary" in get_error_line(run_pupilmark("export", status=1, **isolated_binary))


@pytest.mark.binary
def test_binary_runs_a_live_source_with_preview(isolated_binary):
    live = run_pupilmark(
        "run", LIVE_PORTRAIT, "--max-frames", 2, "--preview", "--preview-address", 0, command=isolated_binary["command"]
    )
    assert all(json.loads(line)["faces"] for line in live.stdout.splitlines())
