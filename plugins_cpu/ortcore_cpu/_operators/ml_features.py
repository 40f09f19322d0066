"""The operators of `ai.onnx.ml` that prepare features and present results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import native, numpy_kernel, operator
from ortcore_cpu._types import FLOAT32, FLOATS, STRING
from ortcore_providers import (
    Array,
    Constant,
    ElementType,
    InvalidArgument,
    Node,
    RewriteContext,
    Value,
    rewrite,
)

_FEATURES = FLOATS | {ElementType.INT32, ElementType.INT64}

native("ai.onnx.ml.ArrayFeatureExtractor", types=_FEATURES | STRING)
native("ai.onnx.ml.Binarizer", "ai.onnx.ml.Imputer", types=_FEATURES)


def as_floats(x: Value, emit: Emitter) -> Value:
    return x if x.element_type is ElementType.FLOAT else emit.cast(x, ElementType.DOUBLE)


@operator("ai.onnx.ml.Scaler", "ai.onnx.ml.Normalizer")
def lower_scaling(node: Node, emit: Emitter) -> None:
    attributes = {"offset": 0, "scale": 1, **node.attributes}
    emit.step(node.op_type, [as_floats(node.reads[0], emit)], node.outputs, attributes)


@operator("ai.onnx.ml.FeatureVectorizer")
def lower_feature_vectorizer(node: Node, emit: Emitter) -> None:
    inputs = [emit.cast(x, ElementType.FLOAT) for x in node.reads]
    emit.step(node.op_type, inputs, node.outputs, node.attributes)


@numpy_kernel("ai.onnx.ml.CastMap")
def cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    convert: Callable[[Any], Any] = float
    if cast_to == "TO_STRING":
        convert = lambda value: value if isinstance(value, str) else f"{value:f}"  # noqa: E731
    if map_form == "DENSE":
        return np.array([[convert(x[key]) for key in sorted(x)]])
    if min(x, default=0) < 0:
        raise ValueError(f"the key {min(x)} is negative")
    row = np.full((1, max_map), "0.f", object) if cast_to == "TO_STRING" else np.zeros((1, max_map))
    for key in filter(lambda key: key < max_map, x):
        row[0, key] = convert(x[key])
    return row


def listed(node: Node, *prefixes: str) -> list[Any]:
    """Return the list in whichever of the node's typed attributes starts with one of these."""
    for name, given in node.attributes.items():
        if name.startswith(prefixes) and (isinstance(given, Constant) or given):
            return given.numpy().ravel().tolist() if isinstance(given, Constant) else list(given)
    return []


def class_labels(node: Node) -> Array:
    labels = listed(node, "classlabels_")
    return np.array(labels, object if labels and isinstance(labels[0], str) else np.int64)


def _typed(keys: list[Any]) -> dict[str, list[Any]]:
    """Return a list as the attribute that a step reads keys of its type from."""
    names = {str: "strings", float: "reals"}
    return {names.get(type(keys[0]), "integers"): keys} if keys else {}


def _positions(node: Node, emit: Emitter, keys: list[Any]) -> Value:
    """Return the last position in `keys` of each element of the node's input, or -1."""
    x, positions = node.reads[0], emit.temporary(ElementType.INT64)
    is_text = x.element_type is ElementType.STRING
    if keys and isinstance(keys[0], str) != is_text:
        raise InvalidArgument(f"{node} looks up {x.element_type} among keys such as {keys[0]!r}.")
    if is_text:
        emit.step("WordNumbers", [x], [positions], {"vocabulary": keys})
    else:
        emit.step("KeyNumbers", [x], [positions], _typed(keys))
    return positions


def _look_up(node: Node, emit: Emitter, keys: list[Any], values: list[Any], default: Any) -> None:
    if len(keys) != len(values):
        raise InvalidArgument(f"{node} has {len(keys)} keys but {len(values)} values.")
    dtype = (node.writes[0].element_type or ElementType.STRING).dtype
    table = emit.constant(np.array([*values, default], dtype))  # -1 picks the default.
    emit.step("Gather", [table, _positions(node, emit, keys)], node.outputs, {"axis": 0})


@operator("ai.onnx.ml.LabelEncoder")
def lower_label_encoder(node: Node, emit: Emitter) -> None:
    dtype = (node.writes[0].element_type or ElementType.STRING).dtype
    defaults = {"O": ("default_string", "_Unused"), "f": ("default_float", -0.0)}
    name, usual = defaults.get(dtype.kind, ("default_int64", -1))
    (default,) = listed(node, "default_tensor") or [node.attributes.get(name, usual)]
    _look_up(node, emit, listed(node, "keys_"), listed(node, "values_"), default)


@operator("ai.onnx.ml.CategoryMapper")
def lower_category_mapper(node: Node, emit: Emitter) -> None:
    strings, integers = listed(node, "cats_strings"), listed(node, "cats_int64s")
    if node.reads[0].element_type is ElementType.STRING:
        _look_up(node, emit, strings, integers, node.attributes["default_int64"])
    else:
        _look_up(node, emit, integers, strings, node.attributes["default_string"])


@operator("ai.onnx.ml.OneHotEncoder")
def lower_one_hot(node: Node, emit: Emitter) -> None:
    categories = listed(node, "cats_")
    inputs = [node.reads[0], _positions(node, emit, categories)]
    attributes = {"categories": len(categories), "zeros": node.attributes["zeros"]}
    emit.step(node.op_type, inputs, node.outputs, attributes)


@rewrite("ai.onnx.ml.OneHotEncoder")
def encode_floats(node: Node, context: RewriteContext) -> Node | None:
    """OneHotEncoder(Cast(x, to=INT64)) -> OneHotEncoder(x), for floats.

    skl2onnx writes this Cast. ONNX leaves open what it makes of NaN, which must not be category 0.
    """
    cast = context.producer(node.inputs[0], "Cast")
    if cast is None or cast.writes[0].element_type is not ElementType.INT64:
        return None
    is_float = cast.reads[0].element_type in FLOATS
    return dataclasses.replace(node, inputs=cast.inputs) if is_float else None


@operator("ai.onnx.ml.DictVectorizer")
def lower_dict_vectorizer(node: Node, emit: Emitter) -> None:
    vocabulary, to = listed(node, "string_vocabulary", "int64_vocabulary"), node.writes[0]
    columns = {key: column for column, key in enumerate(dict.fromkeys(vocabulary))}
    row = to if len(columns) == len(vocabulary) else emit.temporary(to.element_type)
    emit.step(node.op_type, node.inputs, [row], {**_typed([*columns]), "to": to.element_type})
    if row is not to:
        repeated = emit.constant(np.array([columns[key] for key in vocabulary], np.int64))
        emit.step("Gather", [row, repeated], [to], {"axis": 1})


@operator("ai.onnx.ml.ZipMap", types=FLOAT32)
def lower_zip_map(node: Node, emit: Emitter) -> None:
    emit.step(node.op_type, node.inputs, node.outputs, _typed(listed(node, "classlabels_")))
