"""Builders of small ONNX models, and the measures that tests compare results by."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node


def tensor(name, shape=None, element_type=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def model(nodes, inputs, outputs, opset=21, domains=(), **weights):
    """A model whose initializers are the keyword arguments. `domains` are (name, version) pairs."""
    initializers = [numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    opsets = [helper.make_opsetid(*pair) for pair in [("", opset), *domains]]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def unary(op_type, element_type=TensorProto.FLOAT, shape=None, **attributes):
    """y = op(x)."""
    nodes = [node(op_type, ["x"], ["y"], **attributes)]
    return model(nodes, [tensor("x", shape, element_type)], [tensor("y", None, element_type)])


def weighted(op_type, w):
    """y = op(x, w), where w is stored in the model."""
    return model([node(op_type, ["x", "w"], ["y"])], [tensor("x")], [tensor("y")], w=w)


def save(proto, path, weights=None):
    """Write a model, with its initializers in the sibling file `weights` if that is given."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(copy, path, save_as_external_data=bool(weights), location=weights, size_threshold=0)
    return path


def ramp(*shape, dtype=np.float32):
    """1, 2, 3, ... in the given shape: small sums and products of these are exact."""
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def relative_error(got, want):
    assert got.shape == want.shape
    want = want.astype(np.float64)
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


def from_hub(repository, filename):
    """The path of a Hugging Face file. Skips the test if it can be neither found nor fetched."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(cached := try_to_load_from_cache(repository, filename), str):
        return cached
    try:
        return hf_hub_download(repository, filename)
    except LocalEntryNotFoundError:
        pytest.skip(f"{repository}/{filename} is not cached, and Hugging Face is out of reach")


def minilm_path():
    return from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_feed(lengths, seed=0):
    """Random tokens for a batch, each row padded to the longest of `lengths`."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(seed).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
