"""The `pupilmark data` command."""

from pathlib import Path

import click

from pupilmark.cli.options import PATH_TYPE, json_option, overwrite_option, print_report
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.imaging.image_io import write_image
from pupilmark.utils.output_policy import OutputDirectory, OutputPolicy
from pupilmark_dataset.commands.options import landmarks_option
from pupilmark_dataset.loading import read_labels
from pupilmark_dataset.mean_shape import fit_label_schema
from pupilmark_dataset.schema_files import load_schema
from pupilmark_dataset.splits import check_splits_are_disjoint
from pupilmark_dataset.summary import summarize_labels
from pupilmark_dataset.visualization import draw_label


@click.command()
@click.argument("directories", nargs=-1, required=True, type=PATH_TYPE, metavar="DIR...")
@click.option("--draw", type=PATH_TYPE, help="Output directory for images with their labels drawn.")
@click.option(
    "--count", type=click.IntRange(1), default=100, show_default=True, help="Number of evenly spaced labels to draw."
)
@landmarks_option
@json_option
@overwrite_option
def data(
    directories: tuple[Path, ...],
    draw: Path | None,
    count: int,
    landmarks: str | None,
    json_path: Path | None,
    overwrite: bool,
) -> None:
    """Summarize the labels in each DIR, as training and evaluation read them."""
    if draw and any(draw.resolve().is_relative_to(directory.resolve()) for directory in directories):
        raise PupilmarkError(f"{draw}: inside the dataset; choose a --draw directory outside it")
    draw_directory = OutputDirectory(draw) if draw else None
    with OutputPolicy("data", directories, overwrite=overwrite) as policy:
        policy.claim_files(json_path)
        schema = load_schema(landmarks or DEFAULT_SCHEMA.name)
        labels = [label for directory in directories for label in read_labels(directory, schema)]
        check_splits_are_disjoint(labels)
        labels = fit_label_schema(labels)
        print_report(summarize_labels(labels), json_path)
    if draw_directory:
        count = min(count, len(labels))
        for label in (labels[index * len(labels) // count] for index in range(count)):
            image = draw_label(label)
            write_image(draw_directory.create_file(label.image.stem, ".jpg"), image, mark_as_output=True)
        click.echo(f"\ndrew {count} of {len(labels)} in {draw}; the subject's right, on the image's left, is yellow")
