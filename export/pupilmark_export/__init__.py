"""Compiles weights to a verified model directory: ONNX export, graph passes, targets and verification."""
