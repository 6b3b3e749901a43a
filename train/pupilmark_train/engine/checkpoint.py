"""The files of a training run: its best and last weights, and the checkpoint that it resumes from."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pupilmark.errors import PupilmarkError
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.schedule import TrainingSchedule
from pupilmark_train.recipe import Recipe
from pupilmark_train.weights import (
    CHECKPOINT_FILE,
    FORMAT_VERSION,
    LAST_WEIGHTS_FILE,
    WEIGHTS_FILE,
    TrainingProgress,
    WeightsHeader,
    load_tensors,
    save_tensors,
)

StateDict = dict[str, Tensor]
_NETWORK_PREFIX, _OPTIMIZER_PREFIX = "network.", "optimiser."  # stored in checkpoints
_OVERWRITE_ADVICE = "choose another --out, or pass --overwrite to replace that run"


class Checkpoint(NamedTuple):
    network_state: StateDict
    optimizer_state: StateDict
    header: WeightsHeader


class RunDirectory:
    """The output directory of one recipe, trained on one dataset with one teacher."""

    def __init__(self, path: Path, recipe: Recipe, data: TrainingData, teacher_sha256: str = "") -> None:
        self.path, self.checkpoint_path = path, path / CHECKPOINT_FILE
        self.weights_path, self.last_weights_path = path / WEIGHTS_FILE, path / LAST_WEIGHTS_FILE
        self._recipe, self._data, self._teacher_sha256 = recipe, data, teacher_sha256

    def save_weights(self, path: Path, state: StateDict, progress: TrainingProgress) -> None:
        save_tensors(
            path, state, WeightsHeader(FORMAT_VERSION, self._recipe, progress, teacher_sha256=self._teacher_sha256)
        )

    def delete_weights(self) -> None:
        for path in (self.weights_path, self.last_weights_path):
            path.unlink(missing_ok=True)

    def save_checkpoint(self, network_state: StateDict, optimizer_state: StateDict, schedule: TrainingSchedule) -> None:
        header = WeightsHeader(
            FORMAT_VERSION,
            self._recipe,
            schedule.progress,
            self._data.digest,
            schedule.early_stopping,
            schedule.is_complete,
            self._data.split_digest,
            schedule.setup_seconds,
            self._teacher_sha256,
        )
        tensors = _add_prefix(_NETWORK_PREFIX, network_state) | _add_prefix(_OPTIMIZER_PREFIX, optimizer_state)
        save_tensors(self.checkpoint_path, tensors, header)

    def load_checkpoint(self) -> Checkpoint | None:
        """Return None for a new run. Raise PupilmarkError if the directory has the files of a different one."""
        if not self.checkpoint_path.exists():
            for path in filter(Path.exists, (self.weights_path, self.last_weights_path)):
                raise PupilmarkError(f"{path}: exists without a checkpoint; {_OVERWRITE_ADVICE}")
            return None
        tensors, header = load_tensors(self.checkpoint_path)
        is_same_run = (header.recipe, header.data_digest) == (self._recipe, self._data.digest)
        if header.teacher_sha256 != self._teacher_sha256:
            raise PupilmarkError(f"{self.checkpoint_path}: from a run with another --teacher; {_OVERWRITE_ADVICE}")
        if not is_same_run or header.split_digest not in ("", self._data.split_digest):
            raise PupilmarkError(f"{self.checkpoint_path}: from another recipe or other data; {_OVERWRITE_ADVICE}")
        return Checkpoint(_select_prefix(_NETWORK_PREFIX, tensors), _select_prefix(_OPTIMIZER_PREFIX, tensors), header)


def _add_prefix(prefix: str, tensors: StateDict) -> StateDict:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _select_prefix(prefix: str, tensors: StateDict) -> StateDict:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
