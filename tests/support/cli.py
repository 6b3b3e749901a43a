"""Runs the `pupilmark` command, in a subprocess or in the test's process."""

import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from pupilmark.cli import main
from pupilmark.log import log

COMMAND = str(Path(sys.executable).with_name("pupilmark"))


def run_pupilmark(*arguments, status=0, command=COMMAND, **options):
    """Run `command` in a subprocess and assert its exit `status`. `options` go to `subprocess.run`."""
    result = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def invoke_pupilmark(*arguments, status=0, cwd="."):
    """Like `run_pupilmark`, but in this process, which saves the interpreter's start-up and the imports."""
    previous_directory, handlers, level, propagate = Path.cwd(), log.handlers[:], log.level, log.propagate
    os.chdir(cwd)
    try:
        result = CliRunner().invoke(main, list(map(str, arguments)), prog_name="pupilmark", catch_exceptions=False)
    finally:
        os.chdir(previous_directory)
        # The command reconfigures the logger, which would hide later tests' records from `caplog`.
        log.handlers[:], log.propagate = handlers, propagate
        log.setLevel(level)
    assert result.exit_code == status, result.stderr
    return result


def get_error_line(result):
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return line
