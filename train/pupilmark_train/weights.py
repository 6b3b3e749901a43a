"""`weights.safetensors`: a network's tensors, with its recipe and a format version. Nothing here is pickled."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pupilmark.errors import PupilmarkError, wrap_errors
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.utils.atomic_write import write_atomically
from pupilmark.utils.name_resolution import resolve_name_or_path
from pupilmark.utils.versioned_json import decode_versioned
from pupilmark_train.models.base import Network
from pupilmark_train.models.factory import create_network
from pupilmark_train.recipe import Recipe

FORMAT_VERSION = 1
WEIGHTS_FILE, LAST_WEIGHTS_FILE, CHECKPOINT_FILE = "weights.safetensors", "last.safetensors", "checkpoint.safetensors"
_METADATA_KEY = "pupilmark"
_SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"
SHIPPED_LANDMARK_WEIGHTS = _SHIPPED_DIRECTORY / "edge.safetensors"
SHIPPED_SEARCH_WEIGHTS = _SHIPPED_DIRECTORY / "search.safetensors"
SHIPPED_EYE_WEIGHTS = _SHIPPED_DIRECTORY / "eye.safetensors"


class TrainingProgress(msgspec.Struct):
    step: int = 0
    seconds: float = 0.0
    validation_error: float | None = None


class EarlyStoppingState(msgspec.Struct):
    """The state of early stopping, which ends a run whose training loss no longer decreases."""

    best_loss: float | None = msgspec.field(default=None, name="lowest_loss")
    epochs_without_improvement: int = msgspec.field(default=0, name="epochs_since")
    epoch_loss_sum: float = msgspec.field(default=0.0, name="loss_so_far")
    """Summed over the steps of this epoch."""

    def end_epoch(self) -> None:
        improved = self.best_loss is None or self.epoch_loss_sum < self.best_loss
        self.best_loss, self.epochs_without_improvement = (
            (self.epoch_loss_sum, 0) if improved else (self.best_loss, self.epochs_without_improvement + 1)
        )
        self.epoch_loss_sum = 0.0


class WeightsHeader(msgspec.Struct):
    format_version: int
    recipe: Recipe
    progress: TrainingProgress
    data_digest: str = ""
    """In a checkpoint: identifies the training data, so that a run resumes only on the same data."""
    early_stopping: EarlyStoppingState = msgspec.field(default_factory=EarlyStoppingState, name="plateau")
    is_complete: bool = False
    """In a checkpoint: the recipe's own schedule has ended."""
    split_digest: str = ""
    """In a checkpoint; see `TrainingData.split_digest`. Empty if it was not recorded."""
    setup_seconds: float = 0.0
    """In a checkpoint: the part of `progress.seconds` spent reading and preparing the data."""
    teacher_sha256: str = ""


@dataclass(frozen=True)
class Weights:
    path: Path
    header: WeightsHeader
    network: Network
    sha256: str


def save_tensors(path: Path, tensors: dict[str, Tensor], header: WeightsHeader) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(tensors, {_METADATA_KEY: msgspec.json.encode(header).decode()}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], WeightsHeader]:
    advice = "pass the weights.safetensors that `pupilmark train` wrote"
    with wrap_errors(path, "cannot be read as weights", advice=advice):
        try:
            file = safe_open(path, "pt")
        except SafetensorError:
            raise PupilmarkError(
                f"{path}: cannot be read as weights (it is not a complete safetensors file, and neither ONNX graphs "
                f"nor PyTorch checkpoints are accepted); {advice}"
            ) from None
    with file:
        metadata = file.metadata() or {}
        if _METADATA_KEY not in metadata:
            raise PupilmarkError(f"{path}: a safetensors file with no pupilmark recipe in it; {advice}")
        header = decode_versioned(path, metadata[_METADATA_KEY].encode(), WeightsHeader, FORMAT_VERSION)
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, header


def resolve_weights_path(name_or_path: Path) -> Path:
    """Return the weights file for a shipped network's name, a run directory, or a file path."""
    shipped = {path.stem: path for path in _SHIPPED_DIRECTORY.glob("*.safetensors")}
    path = resolve_name_or_path(name_or_path, shipped, lambda path: path.is_file() or (path / WEIGHTS_FILE).is_file())
    return path / WEIGHTS_FILE if path.is_dir() else path


def load_weights(path: Path, role: NetworkRole | None = None) -> Weights:
    """Load a network in evaluation mode.

    Args:
        path: A weights file, a run directory, or the name of a shipped network.
        role: If given, the role that the network must have.

    Raises:
        PupilmarkError: If the file is not valid weights, has another role, or contains NaN or infinite values.
    """
    path = resolve_weights_path(path)
    tensors, header = load_tensors(path)
    if role and header.recipe.traits.role != role:
        raise PupilmarkError(f"{path}: weights of the {header.recipe.task} task; expected the {role} network's")
    network = create_network(header.recipe)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
        raise PupilmarkError(f"{path}: its tensors do not match its recipe; pass weights.safetensors, not a checkpoint")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise PupilmarkError(f"{path}: contains NaN or infinite weights; train again with a lower learning_rate")
    network.load_state_dict(tensors)
    return Weights(path, header, network.eval(), hashlib.sha256(path.read_bytes()).hexdigest())
