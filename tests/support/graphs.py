"""Models written as text, their graph views, and oracles that run them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from ortcore._loading import LoadOptions, load_model


def parse(text, opset=21, **weights):
    """A model from `(inputs) => (outputs) {nodes}` in ONNX's syntax, with these initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    proto = onnx.parser.parse_model(f"{header} graph {text}")
    for name, weight in weights.items():
        array = np.float32(weight) if isinstance(weight, float) else np.asarray(weight)
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return proto


def load(source):
    return load_model(source, LoadOptions())


def operators(graph):
    return Counter(node.operator for node in graph.walk())


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def run_onnxruntime(proto, feed):
    """The outputs, with onnxruntime's own rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)
