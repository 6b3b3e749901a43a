"""Serialization and copying of onnx-ir models."""

import onnx_ir as ir


def serialize_model(model: ir.Model) -> bytes:
    return bytes(ir.to_proto(model).SerializeToString())


def copy_model(model: ir.Model) -> ir.Model:
    return ir.serde.deserialize_model(ir.to_proto(model))
