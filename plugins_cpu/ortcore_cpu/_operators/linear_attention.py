"""Linear attention, and the causal convolution, gates and normalisation that surround it."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import apply
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    DerivedConstant,
    ElementType,
    Node,
    RewriteContext,
    rewrite,
)

_CAUSAL_CONV = "CausalConvWithState", "com.microsoft.CausalConvWithState"
_UPDATES_STATE = {1: 3}  # In both operators, output 1 is the new value of input 3.
_DECAY, _BETA = 4, 5
_GATES = {"linear": (), "gated": (_DECAY,), "delta": (_BETA,), "gated_delta": (_DECAY, _BETA)}
# The attributes that only onnxruntime's CUDA kernels implement, with their neutral values.
_CUDA_ONLY = {
    "input_channel_offset": 0,
    "input_channels": 0,
    "ndim": 1,
    "state_channels_last": -1,
    "state_length": 0,
    "state_update_capacity": 0,
    "state_window": 0,
}


def _plain_state(node: Node) -> str | None:
    for name, neutral in _CUDA_ONLY.items():
        if (given := node.attributes.get(name, neutral)) != neutral:
            return f"{name} is {given}, and the CPU kernel takes only {neutral}"
    return None


def _attention_guard(node: Node) -> str | None:
    rule = node.attributes.get("update_rule", "gated_delta")
    if rule not in _GATES:
        return f"update_rule is {rule!r} where one of {', '.join(_GATES)} was expected"
    for index, name in (_DECAY, "decay"), (_BETA, "beta"):
        if index in _GATES[rule] and node.input(index) is None:
            return f"the update_rule {rule!r} needs the input {name}"
        # ONNX forbids a gate that the rule does not use, and onnxruntime ignores it.
        if index not in _GATES[rule] and node.input(index) and not node.domain:
            return f"the update_rule {rule!r} takes no {name}"
    return _plain_state(node)


@operator(
    "LinearAttention",
    "com.microsoft.LinearAttention",
    types=FLOAT32,
    widen=True,
    guard=_attention_guard,
)
def lower_attention(node: Node, emit: Emitter) -> None:
    given = node.attributes
    used = (*range(_DECAY), *_GATES[given.get("update_rule", "gated_delta")])
    inputs = [node.input(index) if index in used else None for index in range(_BETA + 1)]
    attributes = {**given, "v_num_heads": given.get("v_num_heads") or given["kv_num_heads"]}
    emit.step("LinearAttention", inputs, node.outputs, attributes, in_place=_UPDATES_STATE)


@operator(*_CAUSAL_CONV, types=FLOAT32, widen=True, guard=_plain_state)
def lower_convolution(node: Node, emit: Emitter) -> None:
    x, weight, *others = node.inputs
    # The kernel is vectorised across the channels, so it wants those last.
    if weight and weight.constant is not None:
        shape = weight.constant.shape[::-1]
        reversed_axes = DerivedConstant(
            ElementType.FLOAT, shape, np.transpose, [weight], "reversed"
        )
        weight = reversed_axes.named(weight.name)
    else:
        weight = apply(emit, "Transpose", [weight], ElementType.FLOAT)
    attributes = {"activation": "none", **node.attributes}
    inputs = [x, weight, *others]
    emit.step("CausalConvWithState", inputs, node.outputs, attributes, in_place=_UPDATES_STATE)


@rewrite(*_CAUSAL_CONV)
def absorb_transpose(node: Node, context: RewriteContext) -> Node | None:
    """CausalConvWithState(Transpose(x)) reads x itself, which is already channels-last."""
    source = context.private_producer(node.inputs[0], "Transpose")
    if source is None or source.attributes.get("perm") != (0, 2, 1):
        return None
    if node.attributes.get("channels_last") or node.attributes.get("transposed"):
        return None
    inputs, attributes = (*source.inputs, *node.inputs[1:]), {**node.attributes, "transposed": 1}
    return dataclasses.replace(node, inputs=inputs, attributes=attributes)


native("com.microsoft.GatedRMSNorm", types=FLOAT32, widen=True)
