"""The native TensorRT backends."""
