"""The `pupilmark` command, and the subcommands that run on the device."""

from pupilmark.cli.app import main

__all__ = ["main"]
