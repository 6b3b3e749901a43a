"""Lowerings of the SpatialModel's message passing to ONNX operators, and the selection of one."""
