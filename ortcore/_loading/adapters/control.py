"""Upgrades old Loop and Scan signatures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ortcore._loading.adapters.upgrader import Outputs, Upgrader, adapter
from ortcore._loading.builder import Builder
from ortcore._loading.control_flow import Body
from ortcore_providers import TensorType, Value


@adapter("Loop")
def scalar_counters(node: Upgrader) -> None:
    """Make the iteration number and condition scalars. Some exporters give them shape [1]."""
    body: Body = node.attributes["body"]

    def fill(builder: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        inner, values = node.within(builder), list(inputs)
        for index, declared in enumerate(body.declared[:2]):
            if isinstance(declared, TensorType) and len(declared.shape or ()) == 1:
                values[index] = inner.add("Reshape", values[index], [1])
        outputs = body.fill(builder, values)
        return [_scalar(inner, condition) for condition in outputs[:1]] + list(outputs[1:])

    node.attributes["body"] = replace(body, fill=fill)
    node.inputs[:2] = [value and _scalar(node, value) for value in node.inputs[:2]]


def _scalar(node: Upgrader, value: Value) -> Value:
    return value if value.shape == () else node.add("Reshape", value, [])


@adapter("Scan", before=9)
def batched_scan(node: Upgrader) -> Outputs:
    """Every operand had a leading batch axis, so an outer Scan now iterates over the batch."""
    lengths, *operands = node.inputs
    attributes = dict(node.attributes)
    attributes["scan_input_directions"] = attributes.pop("directions", ())
    carried = len(operands) - attributes["num_scan_inputs"]
    if not 0 <= carried < len(operands):
        raise node.invalid(f"scans {attributes['num_scan_inputs']} of {len(operands)} inputs")

    def fill(builder: Builder, row: Sequence[Value]) -> Sequence[Value]:
        inner = node.within(builder)
        if lengths is None:
            return inner.add_many(len(node.outputs), "Scan", *row, **attributes)
        zero, length = inner.constant([0]), inner.add("Reshape", row[-1], [1])
        cut = [inner.add("Slice", value, zero, length) for value in row[carried:-1]]
        results = inner.add_many(len(node.outputs), "Scan", *row[:carried], *cut, **attributes)
        missing = inner.add("Sub", inner.add("Shape", row[carried], end=1), length)
        pads = inner.add("Concat", zero, missing, axis=0)
        padded = [inner.add("Pad", value, pads, None, zero) for value in results[carried:]]
        return results[:carried] + padded

    inputs = operands if lengths is None else [*operands, lengths]
    body = Body("batch", [node.new_name("row") for _ in inputs], [None] * len(inputs), fill)
    return node.become("Scan", *inputs, body=body, num_scan_inputs=len(inputs))
