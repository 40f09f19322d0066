"""Upgrades operators from before opset 7."""

from __future__ import annotations

from ortcore._loading.adapters.upgrader import Upgrader, adapter
from ortcore_providers import ElementType

_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


@adapter("Cast", "Tile", before=6)
@adapter("GlobalLpPool", "LpPool", "Pad", "Split", before=2)
@adapter("Upsample", before=7)
def unsupported(node: Upgrader) -> None:
    raise node.invalid("is from too old an opset. Convert the model to opset 7 or later")


@adapter(*_BINARY, before=7)
def explicit_broadcast(node: Upgrader) -> None:
    """The second operand was aligned with the first from `axis` on."""
    axis = node.attributes.pop("axis", None)
    if node.attributes.pop("broadcast") and axis is not None:
        _align_operands(node, axis)


@adapter("PRelu", before=7)
def slope_per_channel(node: Upgrader) -> None:
    slope = node.required(1).shape
    if slope is None or (
        len(slope) == 1 and slope != (1,) and len(node.required(0).shape or "..") > 1
    ):
        _align_operands(node, 1)


@adapter("BatchNormalization", "Dropout", "Gemm", "GRU", "LSTM", "RNN", before=7)
def redundant_flags(node: Upgrader) -> None:
    for name in ("broadcast", "is_test", "output_sequence"):
        node.attributes.pop(name, None)
    if node.attributes.get("direction") == "foward":  # GRU-1's schema misspells its default.
        node.attributes["direction"] = "forward"


@adapter("Concat", before=4)
def concat(node: Upgrader) -> None:
    node.attributes.setdefault("axis", 1)


@adapter("Reshape", before=5)
def reshape(node: Upgrader) -> None:
    node.attributes.setdefault("shape", ())
    node.move_to_input("shape", 1, ElementType.INT64)


def _align_operands(node: Upgrader, axis: int) -> None:
    a, b = node.required(0).shape, node.required(1).shape
    if a is None or b is None:
        raise node.invalid(
            "broadcasts as before opset 7, which needs ranks that the model does not declare. "
            "Convert the model to opset 7 or later"
        )
    if not -len(a) <= axis <= len(a):
        raise node.invalid(f"has axis {axis}, out of range for rank {len(a)}")
    if axes := list(range(len(b), len(a[axis:]))):
        node.inputs[1] = node.add("Unsqueeze", node.inputs[1], axes)
