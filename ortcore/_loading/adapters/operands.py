"""Turns old attributes into inputs, and gives operands their one canonical form."""

from __future__ import annotations

import numpy as np

from ortcore._loading.adapters.upgrader import Outputs, Upgrader, adapter
from ortcore_providers import Constant, ElementType

_INT64 = ElementType.INT64
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


@adapter(*(f"Reduce{name}" for name in _REDUCTIONS), before=18)
@adapter("ReduceSum", "Squeeze", before=13)
def optional_axes(node: Upgrader) -> None:
    if node.attributes.get("axes") == ():
        del node.attributes["axes"]
    node.move_to_input("axes", 1, _INT64)


@adapter(*(f"Reduce{name}" for name in _REDUCTIONS), "ReduceSum", "ArgMax", "ArgMin")
def keepdims(node: Upgrader) -> None:
    """ONNX's inference and onnxruntime both keep the axes only if it is exactly 1."""
    node.attributes["keepdims"] = int(node.attributes["keepdims"] == 1)


@adapter("Unsqueeze", before=13)
def unsqueeze(node: Upgrader) -> None:
    node.move_to_input("axes", 1, _INT64)


@adapter("Clip", before=11)
def clip(node: Upgrader) -> None:
    node.move_to_input("min", 1, node.element_type())
    node.move_to_input("max", 2, node.element_type())


@adapter("Pad", before=11)
def pad(node: Upgrader) -> None:
    node.move_to_input("pads", 1, _INT64)
    node.move_to_input("value", 2, node.element_type())


@adapter("Slice", before=10)
def slice_bounds(node: Upgrader) -> None:
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        node.move_to_input(name, index, _INT64)


@adapter("TopK", before=10)
def top_k(node: Upgrader) -> None:
    node.set_input(1, node.constant([node.attributes.pop("k")]))


@adapter("DFT", before=20)
def dft(node: Upgrader) -> None:
    node.move_to_input("axis", 2, _INT64)


@adapter("Split", before=13)
def split_sizes(node: Upgrader) -> None:
    if node.attributes.get("split") == ():
        del node.attributes["split"]
    node.move_to_input("split", 1, _INT64)


@adapter("Split")
def split_evenly(node: Upgrader) -> None:
    """A Split has either sizes or `num_outputs`, and that is the number of its outputs."""
    if len(node.inputs) > 1 and node.required(1).shape == (0,):
        del node.inputs[1]
    if len(node.inputs) == 1:
        count = node.attributes.setdefault("num_outputs", len(node.outputs))
        if count != len(node.outputs):
            raise node.invalid(f"has num_outputs={count}, but {len(node.outputs)} outputs")


@adapter("Dropout", before=10)
def dropout_mask(node: Upgrader) -> Outputs | None:
    """The mask had the type of the data."""
    if len(node.outputs) == 1:
        return None
    output, mask = node.add_many(2, "Dropout", *node.inputs)
    return [output, node.add("Cast", mask, to=int(node.element_type()))]


@adapter("Dropout", before=12)
def dropout_ratio(node: Upgrader) -> None:
    node.move_to_input("ratio", 1, ElementType.FLOAT)


@adapter("Scatter")
def scatter(node: Upgrader) -> None:
    node.op_type = "ScatterElements"


@adapter("ConstantOfShape")
def fill_value(node: Upgrader) -> None:
    """The default is only in the specification's prose, and exporters vary in the value's rank."""
    value = node.attributes.get("value")
    if value is not None and value.size != 1:
        raise node.invalid(f"has a value of shape {list(value.shape)}; expected one element")
    if value is None or value.shape != (1,):
        array = np.zeros(1, np.float32) if value is None else value.numpy().reshape(1)
        node.attributes["value"] = Constant.from_numpy(array)
