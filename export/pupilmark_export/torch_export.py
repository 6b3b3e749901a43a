"""Exports a PyTorch network to ONNX with `torch.onnx.export`."""

import copy
import logging
import warnings

import onnx_ir as ir
import torch

from pupilmark.model import OUTPUT_NAMES
from pupilmark_train.models.base import Network
from pupilmark_train.models.spatial import SpatialModel

_MIN_TORCH_OPSET = 18


def export_torch_network(network: Network, batch_size: int = 1, *, optimize: bool = False) -> ir.Model:
    """Return the ONNX model of `network` for a fixed `batch_size`, before any pupilmark pass.

    The SpatialModel is exported as the paper's grouped convolution. `optimize` enables torch's graph optimizer.
    """
    network = copy.deepcopy(network).eval()
    for module in network.modules():
        if isinstance(module, SpatialModel):
            module.use_grouped_convolution = True
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own internal calls
        program = torch.onnx.export(
            network,
            (torch.zeros(network.input_spec.get_batch_shape(batch_size), dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=list(OUTPUT_NAMES[network.input_spec.traits.role]),
            opset_version=_MIN_TORCH_OPSET,
            dynamo=True,
            optimize=optimize,
            verbose=False,
        )
    assert program is not None
    return program.model
