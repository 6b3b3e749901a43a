"""Runs a graph in plain ONNX Runtime with default options. Arguments: GRAPH INPUTS.npy OUTPUTS.npz."""

import sys

import numpy as np
import onnxruntime

graph_path, inputs_path, outputs_path = sys.argv[1:]
session = onnxruntime.InferenceSession(graph_path)
runs = [session.run(None, {"pixels": pixels[None, None]}) for pixels in np.load(inputs_path)]
np.savez(outputs_path, *(np.concatenate(parts) for parts in zip(*runs, strict=True)))
print(onnxruntime.__version__)
