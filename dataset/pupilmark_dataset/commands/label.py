"""The `pupilmark label` command."""

from pathlib import Path

import click

from pupilmark.cli.options import PATH_TYPE, POSITIVE_FLOAT, overwrite_option
from pupilmark.errors import PupilmarkError
from pupilmark.landmarker import Landmarker
from pupilmark.log import log
from pupilmark.model import Model
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_dataset.labeling.inputs import collect_inputs
from pupilmark_dataset.labeling.source_labeler import SourceLabeler
from pupilmark_dataset.labeling.writer import LABELS_FILE, DatasetWriter

_MAX_FACES = 100


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--out", required=True, type=PATH_TYPE, help=f"Output directory for {LABELS_FILE} and its images.")
@click.option("--model", default="default", show_default=True, metavar="DIR|NAME", help="Model that predicts labels.")
@click.option("--interval", type=POSITIVE_FLOAT, default=0.5, show_default=True, help="Seconds between labeled frames.")
@click.option(
    "--min-score", type=click.FloatRange(0, 1), default=0.8, show_default=True, help="Skip faces with a lower score."
)
@overwrite_option
def label(sources: tuple[str, ...], out: Path, model: str, interval: float, min_score: float, overwrite: bool) -> None:
    """Model-label the faces in images or video, for `pupilmark train --data`.

    In a directory that has labels, only the labeled faces are used, and their missing landmarks are added.
    An unreadable source is reported and skipped, and the exit status is then 1.
    """
    for directory in filter(Path.is_dir, map(Path, sources)):
        if out.resolve().is_relative_to(directory.resolve()):
            raise PupilmarkError(f"{out}: inside the source directory {directory}; choose an --out outside it")
    schema = Model.open(model).schema
    inputs = collect_inputs(sources, schema)
    with (
        OutputPolicy("label", inputs.paths, overwrite=overwrite) as policy,
        Landmarker(model, max_faces=_MAX_FACES, min_score=min_score) as landmarker,
    ):
        policy.claim_files(out / LABELS_FILE)
        input_spec = landmarker.networks.landmarks.input_spec
        if not input_spec.traits.uses_search:
            raise PupilmarkError(
                f"--model {model}: a {input_spec.kind} model; expected a landmarks model, such as default or fast"
            )
        labeler, writer = SourceLabeler(landmarker, interval), DatasetWriter(out)
        for face in labeler.complete_faces(inputs.faces):
            writer.add_face(writer.link_image(face.image), face.person, face.points)
        for source, frame, faces in labeler.label_sources(inputs.sources):
            image_name = writer.store_frame(source, frame)
            for points in faces:
                # One person per source keeps the frames of a video on one side of the validation split.
                writer.add_face(image_name, Path(source.name).stem, points)
        if not writer.face_count:
            raise PupilmarkError(
                f"no face was labeled; pass readable training images with faces, or lower --min-score from {min_score}"
            )
        writer.write_table(schema)
    click.echo(f"model-labeled {writer.face_count} faces in {writer.image_count} images: {out}")
    if labeler.failed_source_count:
        log.warning(f"{labeler.failed_source_count} of the sources failed; the others were labeled")
        raise SystemExit(1)
