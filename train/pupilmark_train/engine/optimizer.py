"""The optimizers and the learning rate schedule of a recipe."""

import torch
from torch import Tensor, nn

from pupilmark_train.engine.muon import Muon
from pupilmark_train.models.detector import ConvBlock
from pupilmark_train.recipe import TrainingSpec

_WARM_UP_FRACTION = 0.02
# The priors are already fitted. A lower learning rate keeps them smooth, and therefore cheap to lower.
_SPATIAL_RATE_FACTOR = 0.1


class Optimizer:
    """Combines the optimizers that `spec` selects. `network` must be in channels-last layout."""

    def __init__(self, network: nn.Module, spec: TrainingSpec) -> None:
        self._parameters, self._spec = list(network.parameters()), spec
        self._kernels: list[Tensor] = []
        self._matrices: list[Tensor] = []
        rate, decay = spec.learning_rate, spec.weight_decay
        self._is_capturable = self._parameters[0].is_cuda  # in a CUDA graph
        self._optimizers: dict[str, torch.optim.Optimizer]
        if spec.optimizer == "adam":
            self._optimizers = {
                "adam": torch.optim.AdamW(
                    self._parameters, rate, weight_decay=decay, fused=True, capturable=self._is_capturable
                )
            }
        elif spec.optimizer == "adadelta":  # rho as in Keras, which Wang et al. (2016) used
            self._optimizers = {
                "adadelta": torch.optim.Adadelta(self._parameters, rate, 0.95, weight_decay=decay, foreach=True)
            }
        else:
            self._optimizers = self._create_muon_and_adam(network)
        self._peak_rates = {
            name: [group["lr"] for group in optimizer.param_groups] for name, optimizer in self._optimizers.items()
        }

    def _create_muon_and_adam(self, network: nn.Module) -> dict[str, torch.optim.Optimizer]:
        """Muon for the hidden convolutions' kernels, and AdamW for the rest."""
        self._kernels = [block.conv.weight for block in network.modules() if isinstance(block, ConvBlock)]
        # Muon takes matrices only. These views share the kernels' memory.
        self._matrices = [kernel.detach().permute(0, 2, 3, 1).view(len(kernel), -1) for kernel in self._kernels]
        kernel_ids = {id(kernel) for kernel in self._kernels}
        others = {name: value for name, value in network.named_parameters() if id(value) not in kernel_ids}
        spatial = [others.pop(name) for name in list(others) if name.startswith("spatial.")]
        rate, decay = self._spec.learning_rate, self._spec.weight_decay
        groups: list[dict] = [{"params": list(others.values())}, {"params": spatial, "lr": rate * _SPATIAL_RATE_FACTOR}]
        return {
            "muon": Muon(self._matrices, rate, decay),
            "adam": torch.optim.AdamW(groups, rate, weight_decay=0, fused=True, capturable=self._is_capturable),
        }

    def compute_rate_factor(self, progress: float, epoch: int) -> float:
        """Return the learning rate as a fraction of its peak, at `progress` from 0 to 1. `epoch` counts from 1."""
        if (milestones := self._spec.tenth_at_epochs) is not None:
            return 0.1 ** sum(epoch >= milestone for milestone in milestones)
        return min(0.05 + progress / _WARM_UP_FRACTION, 1 - progress)

    def step(self, loss: Tensor, rate_factor: float) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        if self._kernels:
            nn.utils.clip_grad_norm_(self._parameters, 5.0)
        for kernel, matrix in zip(self._kernels, self._matrices, strict=True):
            assert kernel.grad is not None
            matrix.grad = kernel.grad.permute(0, 2, 3, 1).reshape_as(matrix)
        for name, optimizer in self._optimizers.items():
            for group, peak in zip(optimizer.param_groups, self._peak_rates[name], strict=True):
                group["lr"] = peak * rate_factor
            optimizer.step()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}.{key}": tensor
            for name, optimizer in self._optimizers.items()
            for index, state in optimizer.state_dict()["state"].items()
            for key, tensor in state.items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states = {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}
        for path, tensor in tensors.items():
            name, index, key = path.split(".")
            states[name]["state"].setdefault(int(index), {})[key] = tensor
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(states[name])
