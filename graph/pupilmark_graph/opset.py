"""The ONNX opset and IR version of every exported graph: the highest that TensorRT 8.6 reads."""

OPSET = 17
IR_VERSION = 8
