"""One optimizer step on one batch, executed eagerly or replayed as a CUDA graph."""

import torch
from torch import Tensor, nn

from pupilmark_train.data.generators.base import Batch
from pupilmark_train.engine.distributed import DistributedContext
from pupilmark_train.engine.optimizer import Optimizer
from pupilmark_train.recipe import TrainingSpec
from pupilmark_train.tasks.base import Task

_WARM_UP_STEP_COUNT = 3


class EagerStep:
    def __init__(self, objective: nn.Module, optimizer: Optimizer, device: torch.device, use_bfloat16: bool) -> None:
        self._objective, self._optimizer = objective, optimizer
        self._device_type, self._use_bfloat16 = device.type, use_bfloat16

    def run(self, batch: Batch, rate_factor: float) -> Tensor:
        """Update the weights at `rate_factor` times the peak learning rate, and return the loss."""
        with torch.autocast(self._device_type, torch.bfloat16, self._use_bfloat16, cache_enabled=False):
            loss = self._objective(batch)
        self._optimizer.step(loss, rate_factor)
        return loss.detach()


class CudaGraphStep:
    """Replays the whole step as one launch. These networks are so small that launches take longer than kernels."""

    def __init__(self, step: EagerStep, network: nn.Module) -> None:
        self._step, self._parameters = step, [parameter.detach() for parameter in network.parameters()]
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._rate_factor = torch.zeros((), device=self._parameters[0].device)
        self._batch: Batch = {}
        self._step_count = 0

    def run(self, batch: Batch, rate_factor: float) -> Tensor:
        self._step_count += 1
        if self._step_count <= _WARM_UP_STEP_COUNT:  # cuDNN's algorithm search cannot be captured
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._step.run(batch, rate_factor)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss
        if not self._batch:
            self._capture(batch)
        for name, tensor in batch.items():
            self._batch[name].copy_(tensor)
        self._rate_factor.fill_(rate_factor)
        self._graph.replay()
        return self._loss

    def _capture(self, batch: Batch) -> None:
        self._batch = {name: tensor.clone() for name, tensor in batch.items()}
        with torch.cuda.graph(self._graph):
            # The learning rate is a constant of the graph. Updates are linear in it, so a step at the peak rate
            # is scaled afterwards.
            previous = [parameter.clone() for parameter in self._parameters]
            self._loss = self._step.run(self._batch, 1.0)
            for parameter, start in zip(self._parameters, previous, strict=True):
                torch.lerp(start, parameter, self._rate_factor, out=parameter)


class _Objective(nn.Module):
    """Exposes the loss as `forward`, which DistributedDataParallel hooks. A network's own `forward` is inference."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network, self._loss = task.network, task.compute_loss

    def forward(self, batch: Batch) -> Tensor:
        return self._loss(batch)


def create_training_step(
    task: Task, optimizer: Optimizer, spec: TrainingSpec, distributed_context: DistributedContext
) -> EagerStep | CudaGraphStep:
    """Return a CUDA-graph step where the task, the optimizer and the device allow it, and otherwise an eager one."""
    use_bfloat16 = task.mixed_precision and _has_fast_bfloat16(distributed_context.device)
    step = EagerStep(
        distributed_context.wrap_module(_Objective(task)), optimizer, distributed_context.device, use_bfloat16
    )
    is_capturable = task.supports_cuda_graph and spec.optimizer != "adadelta"
    if is_capturable and distributed_context.device.type == "cuda" and distributed_context.world_size == 1:
        return CudaGraphStep(step, task.network)
    return step


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # A private function of torch. If a release drops it, CPU training continues in FP32.
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return bool(is_supported and is_supported())
