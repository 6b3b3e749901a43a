"""ONNX graph utilities that calibration and export share."""
