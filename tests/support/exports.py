"""Checks of the models that `to_onnx` writes."""

import onnx
from onnx import TensorProto


def opset_of(proto, domain=""):
    return next((entry.version for entry in proto.opset_import if entry.domain == domain), None)


def check_valid(proto):
    """ONNX's checker, which otherwise insists on shapes for the inputs and outputs."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.shape_inference.infer_shapes(copy, check_type=True)
    for info in (*copy.graph.input, *copy.graph.output):
        if info.type.tensor_type.elem_type != TensorProto.UNDEFINED:
            info.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(copy)
