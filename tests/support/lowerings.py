"""Runs one node through its lowering, on a device that has only the primitives."""

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ortcore
from ortcore._loading import load_model
from ortcore_providers import OPSET, PRIMITIVES
from ortcore_providers._lowerings.index import lower
from tests.support.cpu import FLOATS, assert_close
from tests.support.models import model, node, tensor
from tests.support.providers import simulated


def primitives_session(proto, operators="primitives"):
    """A session that fails, where another would fall back."""
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ortcore.InferenceSession(proto, options, providers=[simulated(operators)])


def one_node(op_type, *inputs, outputs=1, constant=(), domain="", shapes="fixed", **attributes):
    """A model of one node, and its feed. None omits an input; those in `constant` are stored.

    `shapes` is "fixed", "symbolic" (for inputs of at least two axes), or "unknown" for no rank.
    """
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feed = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    weights = {names[i]: feed.pop(names[i]) for i in constant if i < len(names) and names[i]}

    def declared(name, x):
        symbolic = [f"{name}_{axis}" for axis in range(x.ndim)] if x.ndim > 1 else x.shape
        shape = {"fixed": x.shape, "symbolic": symbolic, "unknown": None}[shapes]
        return tensor(name, shape, helper.np_dtype_to_tensor_dtype(x.dtype))

    written = [f"y{i}" for i in range(outputs)]
    nodes = [node(op_type, names, written, name="tested", domain=domain, **attributes)]
    results = [helper.make_empty_tensor_value_info(name) for name in written]
    given = [declared(*item) for item in feed.items()]
    return model(nodes, given, results, OPSET, [(domain, 1)] if domain else (), **weights), feed


def leaves(nodes):
    """Lower all the way, checking that each node has ONNX's default attributes and ends well."""
    for each in nodes:
        if not each.domain and onnx.defs.has(each.op_type):
            attributes = onnx.defs.get_schema(each.op_type).attributes.items()
            defaults = {name for name, found in attributes if found.default_value.name}
            assert defaults <= each.attributes.keys(), f"{each} needs {defaults}"
        if each.subgraphs:
            yield from leaves([inner for body in each.subgraphs for inner in body.nodes])
        elif each.operator in PRIMITIVES:
            yield each
        else:
            parts = lower(each)
            assert isinstance(parts, tuple), f"{each} is not lowered: {parts}"
            yield from leaves(parts)


def why_not_lowered(op_type, *inputs, **settings):
    """The reason for which the lowering declines. The arguments are those of `one_node`."""
    proto, _ = one_node(op_type, *inputs, **settings)
    reason = lower(load_model(proto.SerializeToString()).graph.nodes[-1])
    assert isinstance(reason, str)
    return reason


def run_lowered(op_type, *inputs, **settings):
    """The list of outputs. The arguments are those of `one_node`."""
    proto, feed = one_node(op_type, *inputs, **settings)
    assert list(leaves(load_model(proto.SerializeToString()).graph.nodes))
    with primitives_session(proto) as session:
        return session.run(None, feed)


def check_lowered(op_type, *inputs, want=None, ulps=8, shapes=("fixed", "symbolic"), **settings):
    """Compare a lowering with `want` (an array or a list), or with onnx.reference in float64.

    Without `want`, a floating-point output must have the type of the first such input.
    """
    floats = [x.dtype for x in inputs if hasattr(x, "dtype") and x.dtype in FLOATS]
    dtype = None
    if want is None:
        wide = [
            x.astype(np.float64) if hasattr(x, "dtype") and x.dtype in floats else x for x in inputs
        ]
        proto, feed = one_node(op_type, *wide, **settings)
        with np.errstate(all="ignore"):
            want, dtype = ReferenceEvaluator(proto).run(None, feed), floats[0] if floats else None
    for each in shapes:
        results = run_lowered(op_type, *inputs, shapes=each, **settings)
        for got, expected in zip(results, want if isinstance(want, list) else [want], strict=True):
            is_wide = np.asarray(expected).dtype == np.float64
            assert_close(got, expected, dtype if is_wide else None, ulps)
