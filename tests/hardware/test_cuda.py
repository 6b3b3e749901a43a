"""Tests for any NVIDIA GPU that PyTorch can use, with or without TensorRT (`make test-cuda`)."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pupilmark.backends import cuda
from pupilmark.backends.base import create_padded_batches
from pupilmark.backends.trt import runner as tensorrt_runner
from pupilmark.model import OUTPUT_NAMES, Model
from pupilmark.verification.drift import measure_drift
from pupilmark.verification.sample_inputs import generate_extreme_inputs, generate_sample_inputs
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.trainer import Trainer
from pupilmark_train.recipe import list_built_in_recipes
from pupilmark_train.weights import load_weights
from support.recipes import shorten_recipe

pytestmark = pytest.mark.gpu
SHIPPED_WEIGHTS = {"landmarks": "edge", "search": "search", "eye": "eye"}


def to_batch_tensor(inputs):
    return torch.from_numpy(next(create_padded_batches(inputs, len(inputs)))[0])


@pytest.mark.parametrize("name", list_built_in_recipes())
def test_weights_trained_on_the_gpu_load_on_the_cpu(name, labeled_directory, close_up_directory, tmp_path):
    recipe = shorten_recipe(name)
    trainer = Trainer(
        recipe, TrainingData.read([labeled_directory, *([close_up_directory] if recipe.eye else [])], []), tmp_path
    )
    initial_parameters = [tensor.detach().cpu() for tensor in trainer.network.parameters()]
    assert trainer.device.type == "cuda"
    assert trainer.run().step == 3
    assert not torch.equal(
        initial_parameters[0], next(load_weights(tmp_path / "last.safetensors").network.parameters())
    )


@pytest.mark.parametrize("role", OUTPUT_NAMES)
@torch.no_grad()
def test_fp16_convolutions_match_the_cpu(role):
    network = load_weights(Path(SHIPPED_WEIGHTS[role])).network
    inputs = list(generate_sample_inputs(network.input_spec, 64))
    expected = [output.numpy() for output in network(to_batch_tensor(inputs))]
    # The detector keeps its input and its head in FP32, as the exported graphs do.
    network.detector.forward = torch.autocast("cuda", torch.float16)(network.detector.forward)
    actual = network.cuda()(to_batch_tensor(inputs + generate_extreme_inputs(network.input_spec)).cuda())
    drift = measure_drift(role, expected, [output.cpu().numpy() for output in actual])
    print(role, drift)
    assert drift.mean_percent > 0
    assert drift.get_tolerance_ratio(max_drift=0.2) <= 1


class TorchEngine:
    """A fake of TensorRT's runtime, engine and context that runs real kernels on the runner's stream and memory."""

    def __init__(self, network, example):
        self.network, self.tensors = network, {}
        tensors = zip(["pixels", *OUTPUT_NAMES["landmarks"]], [example, *network(example)], strict=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
        self.get_tensor_shape, self.launch_count = self.shapes.get, 0
        self.Runtime = self.deserialize_cuda_engine = self.create_execution_context = lambda *_: self

    def set_tensor_address(self, name, address):
        typestr = "|u1" if name == "pixels" else "<f4"
        layout = {"shape": self.shapes[name], "typestr": typestr, "data": (address, False), "version": 2}
        self.tensors[name] = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")

    def execute_async_v3(self, stream):
        self.launch_count += 1
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            for name, output in zip(OUTPUT_NAMES["landmarks"], self.network(self.tensors["pixels"]), strict=True):
                self.tensors[name].copy_(output)
        return True


def test_cuda_is_reported_as_available():
    assert cuda.get_unavailable_reason() is None


def test_device_name_matches_pytorch():
    assert torch.cuda.get_device_name() in cuda.get_device_name()


@torch.no_grad()
def test_runner_replays_a_cuda_graph_on_a_real_driver(monkeypatch):
    network = load_weights(Path("edge")).network
    inputs = list(generate_sample_inputs(network.input_spec, 24))
    expected = [output.numpy() for output in network(to_batch_tensor(inputs))]
    engine = TorchEngine(network.cuda(), to_batch_tensor(inputs[:1]).cuda())
    monkeypatch.setattr(tensorrt_runner, "get_logger", lambda trt: None)
    with closing(
        tensorrt_runner.TensorRtRunner(engine, Model.open().load_graph("landmarks", "tensorrt"), b"")
    ) as runner:
        actual = runner.run_batched(inputs)
    assert engine.launch_count == 2  # the first run and the capture; every frame is a replay
    assert np.abs(actual[0] - expected[0]).max() < 0.1
