"""The training loop: optimizer steps, with validation and a checkpoint at intervals."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark_train.data.generators.base import Batch, collate_samples
from pupilmark_train.data.hard_negatives import mine_hard_negatives
from pupilmark_train.data.image_store import DataSplit
from pupilmark_train.data.label_refinement import align_labels, create_labeler, distill_labels
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.allocator import disable_memory_trimming
from pupilmark_train.engine.checkpoint import RunDirectory
from pupilmark_train.engine.data_loader import generate_batches, get_default_worker_count
from pupilmark_train.engine.distributed import DistributedContext
from pupilmark_train.engine.initialization import load_initial_weights
from pupilmark_train.engine.optimizer import Optimizer
from pupilmark_train.engine.schedule import TrainingSchedule
from pupilmark_train.engine.training_step import CudaGraphStep, EagerStep, create_training_step
from pupilmark_train.recipe import Recipe
from pupilmark_train.tasks.factory import create_task
from pupilmark_train.weights import (
    SHIPPED_LANDMARK_WEIGHTS,
    TrainingProgress,
    Weights,
    load_weights,
)

_CHECKPOINT_INTERVAL_SECONDS = 60
_MIN_CHECKPOINT_COUNT = 4
# A longer step means that the process was suspended, which must not count toward --max-minutes.
_MAX_STEP_SECONDS = 10
_VALIDATION_BATCH_SIZE = 32


class Trainer:
    """Trains the network of `recipe` on `data`, and writes its weights and checkpoints to the directory `out`."""

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        output_directory: Path,
        max_minutes: float | None = None,
        distributed_context: DistributedContext | None = None,
        clock: Callable[[], float] = time.perf_counter,
        teacher: Weights | None = None,
    ) -> None:
        if teacher and not (recipe.traits.uses_search and teacher.header.recipe.traits.uses_search):
            raise PupilmarkError(
                f"{teacher.path}: a {teacher.header.recipe.task} network cannot be the teacher of a {recipe.task} "
                "recipe; both must have the landmarks task, as teacher, edge and fast do"
            )
        if teacher and teacher.network.schema.names != recipe.schema.names:
            raise PupilmarkError(
                f"{teacher.path}: has the landmark schema {teacher.network.schema.name}; expected the recipe's, "
                f"{recipe.schema.name}: train a teacher with the same --landmarks"
            )
        self._teacher = teacher
        self.recipe, self.data, self._clock = recipe, data, clock
        self.distributed_context = distributed_context or DistributedContext.create_single_process()
        self.directory = RunDirectory(output_directory, recipe, data, teacher.sha256 if teacher else "")
        self.schedule = TrainingSchedule(recipe.training, max_minutes * 60 if max_minutes else math.inf)
        self.device = self.distributed_context.device
        if recipe.training.batch_size % self.distributed_context.world_size:
            raise PupilmarkError(
                f"batch_size {recipe.training.batch_size} is not divisible by the process count; "
                f"set it to a multiple of {self.distributed_context.world_size}"
            )
        torch.manual_seed(recipe.training.seed)
        self.task = create_task(recipe)
        self.network = self.task.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = Optimizer(self.network, recipe.training)
        self.worker_count = get_default_worker_count(self.device)
        self.loading_seconds = 0.0
        """The part of this process's training time spent creating batches or waiting for them."""

    def run(self, init: Path | None = None, elapsed_seconds: float = 0.0, overwrite: bool = False) -> TrainingProgress:
        """Train to the end of the schedule, keep the weights with the lowest validation error, and return the progress.

        Args:
            init: The initial weights, as `load_weights` takes them. A resumed run ignores them.
            elapsed_seconds: The part of `max_minutes` that the caller has already spent.
            overwrite: Replace a run in the output directory, once the data has been read, instead of resuming it.

        Raises:
            PupilmarkError: If the directory has a different run, the data or `init` does not match the recipe, or the
                loss is not finite.
        """
        schedule, start_time = self.schedule, self._clock() - elapsed_seconds
        disable_memory_trimming()
        torch.backends.cudnn.benchmark = True
        resumed = not overwrite and self._resume()
        new_indices = None
        if init and not resumed and self.distributed_context.is_primary:
            new_indices = load_initial_weights(init, self.recipe, self.network)
        if self.distributed_context.broadcast_object(self.data.digest) != self.data.digest:
            raise PupilmarkError(
                f"process {self.distributed_context.rank} has different data from process 0; use the same --data"
            )
        spec, output_directory = self.recipe.training, self.directory.path
        # Use the output's file system, since the system's temporary directory is often in memory.
        temporary_directory = next(
            directory for directory in (output_directory, *output_directory.absolute().parents) if directory.is_dir()
        )
        training, validation = self.data.split(spec.validation_fraction, temporary_directory, self.task.cache_spec)
        training = self._refine_training_split(training)
        schedule.steps_per_epoch = math.ceil(len(training) / spec.batch_size)
        samples = self.task.create_sampler(validation).create_validation_samples(np.random.default_rng(0))
        starts = range(0, len(samples), _VALIDATION_BATCH_SIZE)
        batches = [collate_samples(samples[start : start + _VALIDATION_BATCH_SIZE], self.device) for start in starts]
        if not (init or resumed):
            self.task.prepare(training, np.random.default_rng(spec.seed))
        elif new_indices is not None:
            self.task.complete_initial_weights(training, new_indices, np.random.default_rng(spec.seed))
        if overwrite and self.distributed_context.is_primary:
            self.directory.delete_weights()
        self._save_checkpoint()  # weights without a checkpoint would block resuming

        sampler = self.task.create_sampler(training)
        step = create_training_step(self.task, self.optimizer, spec, self.distributed_context)
        sampler.prepare_samples()
        device_description = self.device.type + (
            f", in {self.distributed_context.world_size} processes" if self.distributed_context.world_size > 1 else ""
        )
        log.info(
            f"training {self.recipe.name} on {device_description}; validation is the {self.task.metric_description}"
        )
        if init and not resumed:  # training must improve on the initial weights to replace them
            log.info(f"before training: validation {self._validate_and_save(batches):.3f}")
        if schedule.completed_fraction < 1:
            schedule.setup_seconds += self._record_elapsed_time(start_time)
        disable_progress = None if self.distributed_context.is_primary else True
        with (
            closing(
                generate_batches(schedule.progress.step, sampler, spec, self.distributed_context, self.worker_count)
            ) as batch_iterator,
            tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}", disable=disable_progress) as progress_bar,
        ):
            while schedule.completed_fraction < 1:
                loss = self._train_until_checkpoint(step, batch_iterator, progress_bar)
                error, minutes = self._validate_and_save(batches), schedule.progress.seconds / 60
                log.info(f"{self._format_step()}, {minutes:.1f} min: loss {loss:.4g}, validation {error:.3f}")
        if self.distributed_context.is_primary:  # a small validation set can favor an early step by chance
            self._save_weights(self.directory.last_weights_path, *self._validate(batches))
        self._save_checkpoint()
        if schedule.has_stopped_early:
            log.info(f"stopped after epoch {schedule.epoch - 1}: no lower loss in {spec.patience_epochs} epochs")
        elif schedule.progress.step < schedule.step_count:
            log.warning(
                f"--max-minutes {schedule.max_seconds / 60:g} cut the schedule at {self._format_step()}, with the "
                "learning rate schedule compressed to fit; raise it to train for longer"
            )
        return schedule.progress

    def load_finished_progress(self) -> TrainingProgress | None:
        """Return the progress of a finished run in the output directory, or None. No image is read."""
        checkpoint = self.directory.load_checkpoint()
        if not checkpoint:
            return None
        header = checkpoint.header
        is_finished = header.is_complete or header.progress.seconds >= self.schedule.max_seconds
        return header.progress if is_finished else None

    def _format_step(self) -> str:
        return f"step {self.schedule.progress.step} of {self.schedule.step_count}"

    def _record_elapsed_time(self, start_time: float, max_seconds: float = math.inf) -> float:
        """Add the time since `start_time` to the progress, averaged over the processes so that all stop at one step."""
        (seconds,) = self.distributed_context.all_reduce_mean(min(self._clock() - start_time, max_seconds))
        self.schedule.progress.seconds += seconds
        return seconds

    def _refine_training_split(self, split: DataSplit) -> DataSplit:
        if self.task.cache_spec.scenes:
            split = replace(split, hard_negatives=mine_hard_negatives(split, self.device))
            log.info(
                f"{len(split.scenes)} images with a box for every face, {len(split.hard_negatives)} hard negatives"
            )
        if self.recipe.training.align_labels and self.recipe.landmarks:
            log.info(f"skipped align_labels, which applies to the default schema and not to {self.recipe.schema.name}")
        elif self.recipe.training.align_labels:
            reference = self._teacher or load_weights(SHIPPED_LANDMARK_WEIGHTS)
            split = align_labels(split, create_labeler(reference.network, self.device))
        return distill_labels(split, create_labeler(self._teacher.network, self.device)) if self._teacher else split

    def _train_until_checkpoint(
        self, step: EagerStep | CudaGraphStep, batch_iterator: Iterator[Batch], progress_bar: tqdm
    ) -> float:
        schedule, progress = self.schedule, self.schedule.progress
        checkpoint_seconds = progress.seconds + _CHECKPOINT_INTERVAL_SECONDS
        checkpoint_fraction = schedule.completed_fraction + 1 / _MIN_CHECKPOINT_COUNT
        losses = []
        self.network.train()
        while progress.seconds < checkpoint_seconds and schedule.completed_fraction < min(checkpoint_fraction, 1):
            start_time = self._clock()
            batch = next(batch_iterator)
            self.loading_seconds += self._clock() - start_time
            loss = step.run(batch, self.optimizer.compute_rate_factor(schedule.completed_fraction, schedule.epoch))
            (mean_loss,) = self.distributed_context.all_reduce_mean(loss.item())
            self._record_elapsed_time(start_time, _MAX_STEP_SECONDS)
            if not math.isfinite(mean_loss):
                raise PupilmarkError(f"the loss became {mean_loss} at step {progress.step}; lower the learning_rate")
            losses.append(mean_loss)
            schedule.record_step(mean_loss)
            progress_bar.set_postfix_str(f"{self._format_step()}, loss {mean_loss:.4g}", refresh=False)
            progress_bar.update(100 * schedule.completed_fraction - progress_bar.n)
        return float(np.mean(losses))

    @torch.no_grad()
    def _validate(self, batches: list[Batch]) -> tuple[float, dict[str, Tensor]]:
        """Return the mean validation error, and the state dict to deploy."""
        self.network.eval()
        outputs = [self.network(batch["pixels"]) for batch in batches]
        errors = [self.task.compute_validation_errors(*pair) for pair in zip(outputs, batches, strict=True)]
        return torch.cat(errors).mean().item(), self.task.calibrate_weights(outputs, batches)

    def _validate_and_save(self, batches: list[Batch]) -> float:
        start_time, best_error = self._clock(), self.schedule.progress.validation_error
        error, state = self._validate(batches)
        if self.distributed_context.is_primary and (best_error is None or error <= best_error):
            self.schedule.progress.validation_error = error
            self._save_weights(self.directory.weights_path, error, state)
        if self.schedule.progress.step:
            self._record_elapsed_time(start_time, _CHECKPOINT_INTERVAL_SECONDS)
        self._save_checkpoint()
        return error

    def _save_weights(self, path: Path, error: float, state: dict[str, Tensor]) -> None:
        progress = self.schedule.progress
        self.directory.save_weights(path, state, TrainingProgress(progress.step, progress.seconds, error))

    def _save_checkpoint(self) -> None:
        if self.distributed_context.is_primary:
            self.directory.save_checkpoint(self.network.state_dict(), self.optimizer.state_dict(), self.schedule)

    def _resume(self) -> bool:
        checkpoint = self.distributed_context.broadcast_object(
            self.directory.load_checkpoint() if self.distributed_context.is_primary else None
        )
        if checkpoint:
            self.network.load_state_dict(checkpoint.network_state)
            self.optimizer.load_state_dict(checkpoint.optimizer_state)
            header, schedule = checkpoint.header, self.schedule
            schedule.progress, schedule.early_stopping = header.progress, header.early_stopping
            schedule.setup_seconds = header.setup_seconds
            log.info(f"resuming from step {header.progress.step}")
        return bool(checkpoint)
