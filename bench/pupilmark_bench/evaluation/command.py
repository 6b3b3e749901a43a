"""`pupilmark eval`. It does not need torch."""

from pathlib import Path
from typing import Any

import click

from pupilmark.cli.model_options import backend_options
from pupilmark.cli.options import PATH_TYPE, html_option, json_option, overwrite_option, print_report
from pupilmark.landmarker import MAX_FACES
from pupilmark.model import Model
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_bench.evaluation.accuracy import LandmarkAccuracy
from pupilmark_bench.evaluation.evaluator import evaluate_model, read_evaluation_labels
from pupilmark_bench.evaluation.model_comparison import compare_models
from pupilmark_bench.evaluation.paired_errors import measure_paired_errors


@click.command("eval")
@click.argument("directories", nargs=-1, required=True, type=PATH_TYPE, metavar="DIRECTORY...")
@click.option(
    "--model",
    "names",
    multiple=True,
    metavar="DIR|NAME",
    help="A model directory, or a shipped model's name. Repeat it to compare with the first.  [default: default]",
)
@backend_options
@click.option(
    "--max-faces",
    type=click.IntRange(1, MAX_FACES),
    help="Faces to detect per image; the one nearest to the label is scored.  [default: 10; 1 for BioID]",
)
@json_option
@html_option
@overwrite_option
def evaluate(
    directories: tuple[Path, ...],
    names: tuple[str, ...],
    json_path: Path | None,
    html_path: Path | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Score a model on the labeled faces, or the eye close-ups, in each DIRECTORY, or compare several models on them.

    If there are both training and test labels, only the test labels are scored.
    """
    if html_path:  # Matplotlib is slow to import. The binary lacks it, and must fail before the evaluation starts.
        from pupilmark_bench.evaluation.accuracy_page import build_accuracy_blocks, build_comparison_blocks
        from pupilmark_bench.html_report import write_page

    models = [Model.open(name) for name in names or [None]]
    directory_names = ", ".join(directory.resolve().name for directory in directories)
    title = f"{' and '.join(names) or 'The default model'} on {directory_names}"
    with OutputPolicy("eval", [*directories, *(model.directory for model in models)], overwrite=overwrite) as policy:
        policy.claim_files(json_path, html_path)
        if len(models) > 1:
            paired = measure_paired_errors(directories, models, **options)
            comparison = compare_models(names, paired)
            click.echo(f"{title}\n")
            print_report(comparison, json_path)
            if html_path:
                write_page(html_path, title, build_comparison_blocks(comparison, paired.errors))
            return
        labels = read_evaluation_labels(directories, models[0].schema)
        report, matches = evaluate_model(labels, model=models[0].directory, **options)
        click.echo(f"{title}\n")
        print_report(report, json_path)
        if html_path:
            blocks = (
                build_accuracy_blocks(report, matches)
                if isinstance(report, LandmarkAccuracy)
                else report.build_tables()
            )
            write_page(html_path, title, blocks)
