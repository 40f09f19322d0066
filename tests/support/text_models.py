"""Models that are written in ONNX's text syntax."""

import onnx

_HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1, "com.microsoft": 1]>'


def parse(text, **weights):
    """A model whose initializers are the keyword arguments."""
    proto = onnx.parser.parse_model(_HEADER + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return proto
