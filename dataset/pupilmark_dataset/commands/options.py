"""Options that `data` and `train` share."""

import click

landmarks_option = click.option(
    "--landmarks", metavar="NAME|FILE", help="Landmark schema: default, ibug68, wflw98 or a TOML file."
)
