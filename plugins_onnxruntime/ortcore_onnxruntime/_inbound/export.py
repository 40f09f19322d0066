"""Turning a graph into an onnxruntime session, at an opset that it reads and of any size."""

from __future__ import annotations

import contextlib
import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ortcore_onnxruntime._inbound.runtime import Target, call, native
from ortcore_providers import (
    OPSET,
    Constant,
    ElementType,
    Graph,
    InvalidArgument,
    Node,
    OrtError,
    TensorType,
    Value,
    to_onnx,
)

if TYPE_CHECKING:
    import onnx

# For a model that is too new for onnxruntime. Its providers add kernels some releases after it
# accepts an opset, so the newest one that it reads has gaps that this one does not.
_WELL_SUPPORTED_OPSET = 21


class Started(NamedTuple):
    session: Any
    """The native session."""
    inputs: list[str]
    outputs: list[str]
    """The names of the graph's inputs and outputs in the session, in order."""


def start(target: Target, graph: Graph, settings: Any) -> Started:
    """Create a native session for `graph`. Call this through `call`."""
    weights: dict[str, Constant] = {}
    model = _write(graph, weights)
    external = [each for each in model.graph.initializer if each.external_data]
    if external:
        values = [_native_value(weights[each.external_data[0].value]) for each in external]
        settings.add_external_initializers([each.name for each in external], values)
    return Started(
        target.start(model.SerializeToString(), settings),
        [each.name for each in model.graph.input],
        [each.name for each in model.graph.output],
    )


def one_node_graph(opset: int = _WELL_SUPPORTED_OPSET) -> Graph:
    """Return a graph that says nothing about a provider except whether it starts."""
    x, y = (Value(name, TensorType(ElementType.FLOAT, (1,))) for name in "xy")
    return Graph((Node("Relu", (x,), (y,)),), (x,), (y,), opsets={"": opset})


def _native_value(weight: Constant) -> Any:
    """Describe a weight to onnxruntime, which copies it while the session starts."""
    content = weight.read().buffer.numpy()[: weight.nbytes]
    if (bits := weight.element_type.bits) < 8:
        # The array gives the shape, so it has a byte for each element. Only its start is read.
        content = np.pad(content, (0, weight.size - weight.nbytes))
    array = content.view(f"u{max(bits // 8, 1)}").reshape(weight.shape)
    value = native().OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(weight.element_type))
    # The native call expects the Python package's wrapper, which also keeps the array alive.
    return SimpleNamespace(_ortvalue=value, array=array)


def _write(graph: Graph, weights: dict[str, Constant]) -> onnx.ModelProto:
    newest = _newest_opset()
    if graph.opsets and graph.opsets.get("", 0) <= newest:
        return to_onnx(graph, external=weights)
    for opset in range(_WELL_SUPPORTED_OPSET, newest):
        with contextlib.suppress(InvalidArgument):
            return to_onnx(graph, opset, external=weights)
    return to_onnx(graph, newest, external=weights)


@functools.cache
def _newest_opset() -> int:
    """Return the newest opset that the installed onnxruntime loads."""
    target = Target()
    for opset in range(OPSET, _WELL_SUPPORTED_OPSET, -1):
        with contextlib.suppress(OrtError):
            model = to_onnx(one_node_graph(opset)).SerializeToString()
            call("load a model", target.load, model, target.settings())
            return opset
    return _WELL_SUPPORTED_OPSET
