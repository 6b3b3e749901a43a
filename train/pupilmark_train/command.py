"""The `pupilmark train` command."""

import logging
import time
from pathlib import Path

import click
import cv2
import torch

from pupilmark.cli.options import PATH_TYPE, POSITIVE_FLOAT, overwrite_option
from pupilmark.errors import PupilmarkError
from pupilmark.landmarker import MAX_THREADS
from pupilmark.log import log
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_dataset.commands.options import landmarks_option
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.distributed import init_distributed
from pupilmark_train.engine.trainer import Trainer
from pupilmark_train.recipe_selection import select_recipe
from pupilmark_train.weights import CHECKPOINT_FILE, load_weights, resolve_weights_path


@click.command()
@click.argument("recipe")
@click.option(
    "--data", multiple=True, required=True, type=PATH_TYPE, help="Directory of labeled images. May be repeated."
)
@click.option("--background", multiple=True, type=PATH_TYPE, help="Directory of images with no faces. May be repeated.")
@click.option("--out", required=True, type=PATH_TYPE, help="Output directory. The same command resumes a run in it.")
@click.option(
    "--init", type=PATH_TYPE, help="Initial weights: a file, a run directory, or a name such as edge or fast."
)
@click.option(
    "--teacher", type=PATH_TYPE, help="Distill from these weights, such as edge or a run of the teacher recipe."
)
@landmarks_option
@click.option("--max-minutes", type=POSITIVE_FLOAT, help="Time limit of the run, including data loading.")
@click.option(
    "--workers",
    type=click.IntRange(0, 256),
    help="Data loader processes.  [default: the spare cores with a GPU, otherwise 0]",
)
@click.option(
    "--threads", type=click.IntRange(1, MAX_THREADS), help="CPU threads of the network.  [default: one per core]"
)
@click.option("--seed", type=click.IntRange(0), help="Override the recipe's seed.")
@click.option("--batch-size", type=click.IntRange(2, 4096), help="Override the recipe's batch_size.")
@click.option("--data-echo", type=click.IntRange(1, 16), help="Uses of each augmented sample, to keep a GPU busy.")
@overwrite_option
def train(
    recipe: str,
    data: tuple[Path, ...],
    background: tuple[Path, ...],
    out: Path,
    init: Path | None,
    teacher: Path | None,
    landmarks: str | None,
    max_minutes: float | None,
    workers: int | None,
    threads: int | None,
    seed: int | None,
    batch_size: int | None,
    data_echo: int | None,
    overwrite: bool,
) -> None:
    """Train the network that RECIPE describes.

    RECIPE is a TOML file or a built-in name: edge, fast, teacher, fine-tune, search, eye, paper, lowres, m1, m2,
    m2-prime, m3, m4, m4-prime, m1-distr or m4-distr.
    """
    start_time = time.perf_counter()
    if threads:
        torch.set_num_threads(threads)
        cv2.setNumThreads(threads)
    overrides = {"seed": seed, "batch_size": batch_size, "data_echo": data_echo}
    for path in filter(None, (teacher, init if overwrite else None)):
        if resolve_weights_path(path).resolve().parent == out.resolve():
            raise PupilmarkError(f"{path}: is an input, and would be overwritten; choose another --out")
    with init_distributed() as distributed_context, OutputPolicy("train") as policy:
        if distributed_context.is_primary:
            policy.claim_directory(out, lambda _: True)  # the trainer checks the files that it writes
        else:
            log.setLevel(logging.ERROR)
        checkpoint_path = None if overwrite else out / CHECKPOINT_FILE
        selected_recipe = distributed_context.broadcast_object(
            select_recipe(recipe, init, checkpoint_path, landmarks) if distributed_context.is_primary else None
        )
        assert selected_recipe
        selected_recipe = selected_recipe.with_training(
            **{key: value for key, value in overrides.items() if value is not None}
        )
        teacher_weights = load_weights(teacher) if teacher else None
        training_data = TrainingData.read(data, background, selected_recipe.schema)
        if not selected_recipe.schema.spec.mean_shape:
            selected_recipe = selected_recipe.with_schema(training_data.schema)
        trainer = Trainer(
            selected_recipe,
            training_data,
            out,
            max_minutes,
            distributed_context,
            teacher=teacher_weights,
        )
        trainer.worker_count = trainer.worker_count if workers is None else workers
        progress = trainer.run(init, time.perf_counter() - start_time, overwrite)
    if distributed_context.is_primary:
        click.echo(
            f"{trainer.directory.weights_path}: validation {progress.validation_error:.3f} "
            f"({trainer.task.metric_description})"
        )
