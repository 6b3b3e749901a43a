"""The error and the speed of a model with any landmark schema, such as ibug68, beside MediaPipe's and dlib's."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import click
import numpy as np

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError
from pupilmark.model import Model
from pupilmark.sources.factory import create_sources
from pupilmark.utils.tables import Cell, Table, format_tables
from pupilmark_bench.baselines.peer_accuracy import compute_peer_errors
from pupilmark_bench.baselines.subjects import EXTERNAL_PEERS, PeerAdapter
from pupilmark_bench.evaluation.accuracy import SCORE_COLUMNS, score_by_outer_corners
from pupilmark_bench.evaluation.evaluator import evaluate_model
from pupilmark_bench.performance import comparison
from pupilmark_bench.performance.configurations import list_setups
from pupilmark_bench.performance.latency import pin_to_cores
from pupilmark_bench.synthetic.clips import read_video_clip, render_swaying_clip
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_faces, select_test_labels

_MAX_MAPPING_FACES = 300


def compare_errors(model: Model, peers: Sequence[PeerAdapter], faces: Sequence[FaceAnnotation]) -> Table:
    """Score `model` and `peers` on the test faces. A peer's points are mapped to the schema on the training faces."""
    matches = evaluate_model(select_test_labels(list(faces)), model=model.directory, backend="cpu").matches
    test, training = [match.label for match in matches], [face for face in faces if not face.is_test]

    def create_row(name: str, errors: Array) -> list[Cell]:
        if not (scores := score_by_outer_corners(test, errors)):
            raise PupilmarkError(f"no test face labels both outer eye corners of {model.schema.name}; expected 300W")
        return [name, *scores.row]

    rows = [create_row(comparison.get_subject_name(model.schema.name), np.array([match.errors for match in matches]))]
    for peer in peers:
        errors, _ = compute_peer_errors(peer, training, test, _MAX_MAPPING_FACES)
        rows.append(create_row(peer.name + (f" ({peer.note})" if peer.note else ""), errors))
    title = f"{len(model.schema.names)} points, from the whole image; errors in % of the outer-corner distance"
    return Table(title, ["", *SCORE_COLUMNS], rows, digits=2)


def compare_latencies(model: Model, peers: Sequence[PeerAdapter], video: str | None, frame_count: int) -> list[Table]:
    clip = read_video_clip(create_sources([video])[0], resize=True) if video else render_swaying_clip()
    setups = list(list_setups({model.schema.name: model}, ["cpu"], [1]))
    return list(comparison.build_tables(*comparison.compare_speeds(setups, peers, [clip], frame_count)))


@click.command()
@click.argument("model")
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--peer-python", type=click.Path(path_type=Path), help="Interpreter with MediaPipe and dlib.")
@click.option("--source", help="Video to time on, at 640x480.  [default: a rendered clip]")
@click.option("--frames", type=click.IntRange(10), default=300, show_default=True, help="Timed frames per subject.")
def main(model: str, directory: Path, peer_python: Path | None, source: str | None, frames: int) -> None:
    """Compare MODEL with the peers, on the training and test faces in DIRECTORY."""
    try:
        with pin_to_cores(1), ExitStack() as stack:
            opened = Model.open(model)
            faces = read_faces(directory, opened.schema)
            peers = [
                stack.enter_context(closing(PeerAdapter(peer_python, tool))) for tool in EXTERNAL_PEERS if peer_python
            ]
            tables = [*compare_latencies(opened, peers, source, frames), compare_errors(opened, peers, faces)]
    except PupilmarkError as error:
        raise click.ClickException(str(error)) from error
    click.echo("\n".join(format_tables(tables)))


if __name__ == "__main__":
    main()
