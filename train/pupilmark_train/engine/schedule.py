"""Tracks the progress of a run, and ends it by step count, time limit or early stopping."""

import math
from dataclasses import dataclass, field

from pupilmark_train.recipe import TrainingSpec
from pupilmark_train.weights import EarlyStoppingState, TrainingProgress


@dataclass
class TrainingSchedule:
    spec: TrainingSpec
    max_seconds: float = math.inf
    steps_per_epoch: int = 1
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    early_stopping: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    setup_seconds: float = 0.0
    """The part of `progress.seconds` spent reading and preparing the data."""

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1."""
        return self.progress.step // self.steps_per_epoch + 1

    @property
    def step_count(self) -> int:
        """The length of the recipe's own schedule."""
        return self.spec.steps or (self.spec.epochs or 1) * self.steps_per_epoch

    @property
    def has_stopped_early(self) -> bool:
        return self.early_stopping.epochs_without_improvement >= (self.spec.patience_epochs or math.inf)

    @property
    def completed_fraction(self) -> float:
        """From 0 to 1: the larger of the fraction of the steps and the fraction of the time."""
        if not self.progress.step:  # one step is taken even if the setup has used all the time
            return 0.0
        available_seconds = self.max_seconds - self.setup_seconds
        time_fraction = (
            (self.progress.seconds - self.setup_seconds) / available_seconds if available_seconds > 0 else 1.0
        )
        return min(1.0, max(self.progress.step / self.step_count, time_fraction, self.has_stopped_early))

    @property
    def is_complete(self) -> bool:
        """Whether the recipe's own schedule has ended, so that a longer time limit would add no step."""
        return self.completed_fraction >= 1 and self.progress.seconds < self.max_seconds

    def record_step(self, loss: float) -> None:
        self.progress.step += 1
        self.early_stopping.epoch_loss_sum += loss
        if self.progress.step % self.steps_per_epoch == 0:
            self.early_stopping.end_epoch()
