"""The entry point of `python -m pupilmark` and `torchrun -m pupilmark`."""

from pupilmark.cli.app import main

if __name__ == "__main__":
    main(prog_name="pupilmark")
