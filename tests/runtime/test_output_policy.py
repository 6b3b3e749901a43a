"""The rules of the policy itself. `test_command_outputs.py` checks that each command applies them."""

import os
import shutil

import pytest

from pupilmark import PupilmarkError
from pupilmark.utils.output_policy import OutputDirectory, OutputPolicy, is_unmodified_output


@pytest.fixture
def source_path(tmp_path):
    (tmp_path / "a.mp4").write_text("recording")
    return tmp_path / "a.mp4"


@pytest.fixture
def output_path(source_path):
    write_output(source_path.with_suffix(".csv"), [source_path], text="first")
    return source_path.with_suffix(".csv")


def write_output(path, sources, command="run", text="second", **options):
    with OutputPolicy(command, sources, **options) as policy:
        policy.claim_files(path)
        path.write_text(text)


def assert_refused(path, sources, message, **options):
    initial_contents = {entry: entry.read_bytes() for entry in path.parent.iterdir() if entry.is_file()}
    with pytest.raises(PupilmarkError, match=message):
        write_output(path, sources, **options)
    assert {entry: entry.read_bytes() for entry in path.parent.iterdir() if entry.is_file()} == initial_contents


def test_rerun_replaces_its_own_output(source_path, output_path):
    write_output(output_path, [source_path])
    assert output_path.read_text() == "second"


def test_rerun_with_additional_sources_replaces_output(source_path, output_path):
    write_output(output_path, [source_path, source_path.with_name("b.mp4")])
    assert output_path.read_text() == "second"


def test_rerun_in_a_copied_directory_replaces_output(source_path, output_path, tmp_path_factory):
    copy = shutil.copytree(source_path.parent, tmp_path_factory.mktemp("copy") / "project")
    write_output(copy / output_path.name, [copy / source_path.name])
    assert (copy / output_path.name).read_text() == "second"


def test_file_without_receipt_is_refused(source_path):
    source_path.with_name("labels.csv").write_text("labels")
    assert_refused(source_path.with_name("labels.csv"), [source_path], "--overwrite")


def test_output_of_another_source_is_refused(source_path, output_path):
    assert_refused(output_path, [shutil.copy(source_path, source_path.with_name("b.mp4"))], "other inputs.*--overwrite")


def test_output_of_another_command_is_refused(source_path, output_path):
    assert_refused(output_path, [source_path], "`pupilmark run`.*--overwrite", command="trace")


def test_edited_output_is_refused(source_path, output_path):
    output_path.write_text("firsT")
    assert_refused(output_path, [source_path], "modified.*--overwrite")
    assert not is_unmodified_output(output_path)


def test_output_of_a_replaced_recording_is_refused(source_path):
    write_output(source_path.with_suffix(".csv"), [source_path], compare_contents=True)
    source_path.write_text("recordinG")
    assert_refused(source_path.with_suffix(".csv"), [source_path], "other inputs", compare_contents=True)


def test_live_recording_is_refused(tmp_path):
    write_output(tmp_path / "session.csv", [None])
    assert_refused(tmp_path / "session.csv", [None], "--overwrite")


def test_overwrite_replaces_file_without_receipt(source_path):
    source_path.with_name("labels.csv").write_text("labels")
    write_output(source_path.with_name("labels.csv"), [source_path], overwrite=True)
    assert is_unmodified_output(source_path.with_name("labels.csv"))


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_overwrite_never_replaces_an_input(source_path, link):
    link(source_path, source_path.with_name("link.csv"))
    assert_refused(source_path.with_name("link.csv"), [source_path], "is an input", overwrite=True)


def test_overwrite_never_replaces_a_file_of_an_input_directory(source_path):
    assert_refused(source_path, [source_path.parent], "is an input", overwrite=True)


def test_own_report_in_an_input_directory_is_replaced(tmp_path):
    for text in ("first", "second"):
        write_output(tmp_path / "report.json", [tmp_path], text=text)
    assert (tmp_path / "report.json").read_text() == "second"


def test_empty_file_is_replaced(source_path):
    source_path.with_suffix(".csv").touch()
    write_output(source_path.with_suffix(".csv"), [source_path])
    assert source_path.with_suffix(".csv").read_text() == "second"


def test_claimed_file_is_locked_even_against_overwrite(source_path, output_path):
    with OutputPolicy("run", [source_path]) as policy:
        policy.claim_files(output_path)
        assert_refused(output_path, [source_path], "another pupilmark process", overwrite=True)


def test_one_path_for_two_outputs_is_refused(tmp_path):
    with OutputPolicy("run") as policy, pytest.raises(PupilmarkError, match="two outputs"):
        policy.claim_files(tmp_path / "a.png", tmp_path / "a.png")


def test_unused_claims_leave_no_files(tmp_path):
    with OutputPolicy("export") as policy:
        policy.claim_files(tmp_path / "new/reports/a.json")
        policy.claim_directory(tmp_path / "new/model", lambda directory: False)
    assert not list(tmp_path.iterdir())


def test_directory_with_other_content_is_refused(source_path):
    with OutputPolicy("export") as policy, pytest.raises(PupilmarkError, match="--overwrite"):
        policy.claim_directory(source_path.parent, lambda directory: False)


def test_reserved_stems_do_not_depend_on_the_order_of_creation(tmp_path):
    directory = OutputDirectory(tmp_path)
    stems = [directory.reserve_stem("a") for _ in range(2)]
    assert [directory.create_file("a", ".jpg", stem).name for stem in reversed(stems)] == ["a-2.jpg", "a.jpg"]


def test_concurrent_output_directories_get_different_names(tmp_path):
    first, second = OutputDirectory(tmp_path), OutputDirectory(tmp_path)
    names = [directory.create_file("camera", ".mp4").name for directory in (first, second, first)]
    assert names == ["camera.mp4", "camera-2.mp4", "camera-3.mp4"]
