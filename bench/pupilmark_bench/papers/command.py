"""`pupilmark experiment` and `pupilmark figures`."""

import re
from pathlib import Path

import click

from pupilmark.cli.options import PATH_TYPE, POSITIVE_FLOAT, overwrite_option, print_report
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.schema import DEFAULT_SCHEMA
from pupilmark.imaging.image_io import read_image
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_analysis.plotting import save_figure
from pupilmark_bench.evaluation.accuracy import match_detections, score_matches
from pupilmark_bench.evaluation.accuracy_page import plot_error_curves
from pupilmark_bench.html_report import write_page
from pupilmark_bench.papers import ablations, low_resolution, whole_frame
from pupilmark_bench.papers.figures import plot_network_figures
from pupilmark_bench.papers.study import Study, create_fp32_detector, create_fp32_runner
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_faces, select_test_labels
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.weights import SHIPPED_LANDMARK_WEIGHTS, load_weights

_EXPERIMENTS = {
    "paper": whole_frame.run_experiment,
    "ablations": ablations.run_experiment,
    "lowres": low_resolution.run_experiment,
}
_ERROR_CURVES_TITLE = "Figure 6: error curves"


def _read_test_sets(directories: tuple[Path, ...]) -> dict[str, list[FaceAnnotation]]:
    names = [directory.resolve().name for directory in directories]
    names = names if len(set(names)) == len(names) else list(map(str, directories))
    return {name: select_test_labels(read_faces(directory)) for name, directory in zip(names, directories, strict=True)}


@click.command()
@click.argument("name", type=click.Choice(list(_EXPERIMENTS), case_sensitive=False))
@click.option(
    "--data", multiple=True, required=True, type=PATH_TYPE, help="Labeled directory to train on. May be repeated."
)
@click.option(
    "--test", multiple=True, required=True, type=PATH_TYPE, help="Labeled directory to score on. May be repeated."
)
@click.option("--out", required=True, type=PATH_TYPE, help="Directory for the runs and the report. A rerun resumes.")
@click.option("--minutes", type=POSITIVE_FLOAT, help="Time limit of each run.  [default: no limit; 10 for ablations]")
@click.option("--epochs", type=click.IntRange(1), help="Epochs of each paper or lowres run.  [default: the recipe's]")
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=3,
    show_default=True,
    help="Seeds for each lowres model that a claim compares.",
)
@overwrite_option
def experiment(
    name: str,
    data: tuple[Path, ...],
    test: tuple[Path, ...],
    out: Path,
    minutes: float | None,
    epochs: int | None,
    seeds: int,
    overwrite: bool,
) -> None:
    """Train and score the models of an experiment, and write its tables and figures as NAME.json and NAME.html."""
    if epochs and name == "ablations":
        raise click.UsageError("the ablations train for equal time; pass --minutes instead of --epochs")
    with OutputPolicy("experiment", [*data, *test], overwrite=overwrite) as policy:
        policy.claim_files(out / f"{name}.json", out / f"{name}.html")
        study = Study(TrainingData.read(data, []), _read_test_sets(test), out)
        training_images = {face.image.resolve() for face in study.data.faces}
        if shared_image := next(
            (face.image for face in study.test_faces if face.image.resolve() in training_images), None
        ):
            raise PupilmarkError(
                f"{shared_image}: in both --data and --test; pass test faces that are not used for training"
            )
        _EXPERIMENTS[name](study, minutes, epochs, seeds)
        report = study.create_report()
        print_report(report, out / f"{name}.json")
        write_page(out / f"{name}.html", f"Experiment: {name}, on {report.hardware}", [*report.tables, *study.images])
    click.echo(f"\nwrote {out / name}.json and .html")


@click.command()
@click.argument("weights", required=False, type=PATH_TYPE)
@click.option("--out", required=True, type=PATH_TYPE, help="Directory for the PNG files.")
@click.option("--image", type=PATH_TYPE, help="Input image.  [default: a public-domain portrait]")
@click.option(
    "--landmark",
    default="mouth_left",
    show_default=True,
    metavar="NAME",
    help="The landmark that the figures show.",
)
@click.option("--test", multiple=True, type=PATH_TYPE, help="Labeled directory for the error curves. May be repeated.")
@overwrite_option
def figures(
    weights: Path | None, out: Path, image: Path | None, landmark: str, test: tuple[Path, ...], overwrite: bool
) -> None:
    """Plot a prior, a neighborhood, a false peak and error curves, or masks, from WEIGHTS or the shipped weights."""
    loaded = load_weights(weights or SHIPPED_LANDMARK_WEIGHTS, "landmarks")
    figures_by_title = plot_network_figures(loaded, read_image(image) if image else None, landmark)
    if test and loaded.network.schema is not DEFAULT_SCHEMA:
        raise click.UsageError("error curves are for 17-point models; score this one with `pupilmark eval`")
    if not figures_by_title and not test:
        raise PupilmarkError(f"{loaded.path}: has neither a SpatialModel nor masks to draw; pass weights with one")
    titles = [*figures_by_title, _ERROR_CURVES_TITLE] if test else list(figures_by_title)
    paths = {title: out / (re.sub(r"\W+", "-", title.lower()) + ".png") for title in titles}
    with OutputPolicy("figures", [loaded.path, image or PORTRAITS[0].path, *test], overwrite=overwrite) as policy:
        policy.claim_files(*paths.values())
        if test:
            detect = create_fp32_detector(create_fp32_runner(loaded))
            sets = {
                name: score_matches(match_detections(detect, faces), 10)
                for name, faces in _read_test_sets(test).items()
            }
            figures_by_title[_ERROR_CURVES_TITLE] = plot_error_curves(sets)
        for title, figure in figures_by_title.items():
            save_figure(paths[title], figure)
            click.echo(paths[title])
