"""Cast and CastLike. Strings and the types of eight bits or fewer go through NumPy."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import ANY, BOOL, HALVES, INTEGERS, NUMBERS, largest_float
from ortcore_providers import Array, ElementType, Node

_NATIVE = NUMBERS | HALVES | BOOL
_COMPLEX = {ElementType.COMPLEX64, ElementType.COMPLEX128}
_NARROW_INTEGERS = {ElementType.INT4, ElementType.UINT4, ElementType.INT2, ElementType.UINT2}
_ROUND_MODES = ("up", "down", "nearest")


def _guard(node: Node) -> str | None:
    if node.writes[0].element_type in _COMPLEX:
        return "nothing can be cast to a complex type"
    mode = node.attributes.get("round_mode", "up")
    return None if mode in _ROUND_MODES else f"round_mode is {mode!r}, not one of {_ROUND_MODES}"


@operator("Cast", "CastLike", types=ANY - _COMPLEX, guard=_guard)
def cast(node: Node, emit: Emitter) -> None:
    x, target = node.reads[0], node.writes[0].element_type
    assert target is not None
    if x.element_type is target:
        emit.step("Identity", [x], node.outputs, view=True)
    elif x.element_type in _NATIVE and target in _NATIVE:
        emit.step("Cast", [x], node.outputs, {"to": target})
    else:
        kernel = functools.partial(
            _convert,
            target=target,
            saturate=bool(node.attributes.get("saturate", 1)),
            round_mode=node.attributes.get("round_mode", "up"),
        )
        emit.numpy(kernel, [x], node.outputs)


native("ortcore.RoundToFloat16")


@operator("ortcore.ConvertFloats")
def convert_floats(node: Node, emit: Emitter) -> None:
    """Convert between float32 and a 16-bit float, in a tensor, a sequence or an optional."""
    if (target := node.writes[0].element_type) is not None:
        emit.step("Cast", node.inputs, node.outputs, {"to": target})
    else:
        emit.numpy(_as_arrays, node.inputs, node.outputs)


def _as_arrays(content: Any) -> Any:
    """Return arrays, which the step converts to its output's type. It passes tensors through."""
    if content is None or isinstance(content, np.ndarray):
        return content
    return [tensor.numpy() for tensor in content]


def _convert(x: Array, target: ElementType, saturate: bool, round_mode: str) -> Array:
    source = ElementType.of(x.dtype)
    from_integer = source in INTEGERS | BOOL | _NARROW_INTEGERS
    if target is ElementType.STRING:
        values = x.astype(np.int8) if source in BOOL | _NARROW_INTEGERS else x
        texts = [str(value) if from_integer else _format(value) for value in values.flat]
        return np.array(texts, object).reshape(x.shape)
    to_integer = target in INTEGERS | _NARROW_INTEGERS
    if source is ElementType.STRING:
        if to_integer:
            bits = np.array([_parse_integer(text) % 2**64 for text in x.flat], np.uint64)
            return bits.astype(np.int64).astype(target.dtype).reshape(x.shape)
        x = np.array([float(text) for text in x.flat]).reshape(x.shape)
    if to_integer and from_integer:
        return x.astype(np.int64).astype(target.dtype)
    real = x.astype(np.float64)
    if to_integer:
        return (
            np.clip(np.nan_to_num(real), -(2.0**62), 2.0**62).astype(np.int64).astype(target.dtype)
        )
    if target is ElementType.FLOAT8E8M0:
        return _to_power_of_two(real, saturate, round_mode)
    if target not in _NATIVE and (saturate or target.bits < 8):
        largest = largest_float(target)
        real = np.clip(real, -largest, largest)
    return np.asarray(real).astype(target.dtype)


def _format(value: Any) -> str:
    """Write a float as onnxruntime does, with at most eight digits. ONNX fixes no form."""
    number = float(value)
    if math.isfinite(number):
        return f"{number:.8g}"
    return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


def _to_power_of_two(real: Array, saturate: bool, round_mode: str) -> Array:
    fraction, exponent = np.frexp(np.abs(real))  # The fraction is in [0.5, 1).
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = np.where(real == 0, -1, np.where(np.isinf(real), 255, exponent + rounds_up + 126))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.where(np.isnan(real), 255, code).astype(np.uint8).view(ElementType.FLOAT8E8M0.dtype)
