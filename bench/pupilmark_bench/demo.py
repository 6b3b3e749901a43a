"""`pupilmark demo`."""

from pathlib import Path

import click

from pupilmark.cli.options import PATH_TYPE, overwrite_option, print_report
from pupilmark.drawing import draw_faces
from pupilmark.errors import PupilmarkError
from pupilmark.imaging.image_io import read_image, write_image
from pupilmark.landmarker import Landmarker
from pupilmark.model import Model
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_bench.performance.benchmark import run_benchmark
from pupilmark_bench.performance.configurations import BenchmarkSetup
from pupilmark_export.calibration import FloatGraphs
from pupilmark_export.model_directory_claim import claim_model_directory
from pupilmark_export.pipeline import ExportOptions, export_model, load_graphs


@click.command()
@click.option(
    "--out", type=PATH_TYPE, default="pupilmark-demo", show_default=True, help="Directory for the model and image."
)
@overwrite_option
def demo(out: Path, overwrite: bool) -> None:
    """Compile the shipped weights to INT8 and verify them, then annotate a sample image and run the benchmark."""
    with OutputPolicy("demo", overwrite=overwrite) as policy:
        policy.claim_files(out / "landmarks.jpg")
        graphs = load_graphs()
        claim_model_directory(policy, out / "model", graphs)
        _run_demo(graphs, out)


def _run_demo(graphs: FloatGraphs, out: Path) -> None:
    click.secho("1. Export, calibrate and verify", bold=True)
    print_report(export_model(graphs, out / "model", ExportOptions()))

    click.secho(f"\n2. Run on {PORTRAITS[0].path.name}", bold=True)
    image = read_image(PORTRAITS[0].path)
    with Landmarker(out / "model") as landmarker:
        faces = landmarker.detect(image)
    if not faces:
        raise PupilmarkError(f"{PORTRAITS[0].path}: no face was detected; run `pupilmark doctor`")
    click.echo(f"face score {faces[0].score:.2f}")
    for name in ("right_pupil", "left_pupil", "nose_tip"):
        click.echo("{:<13}{:.1f}, {:.1f}".format(name, *faces[0][name]))
    write_image(out / "landmarks.jpg", draw_faces(image, faces))

    click.secho("\n3. Benchmark", bold=True)
    print_report(run_benchmark([BenchmarkSetup("demo", Model.open(out / "model"), "auto", threads=1)]))
    click.echo(f"\nThe model is in {out / 'model'}, and the annotated image is {out / 'landmarks.jpg'}")
