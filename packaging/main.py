"""The binary's entry point."""

from pupilmark.cli.app import main

main(prog_name="pupilmark")
