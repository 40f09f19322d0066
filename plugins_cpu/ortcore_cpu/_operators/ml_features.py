"""The operators of `ai.onnx.ml` that prepare features and present results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import numpy_kernel, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import Array, Constant, ElementType, InvalidArgument, Node, Value

_NAN = object()  # The key for every NaN, since no NaN equals another.


def as_floats(x: Value, emit: Emitter) -> Value:
    return x if x.element_type is ElementType.FLOAT else emit.cast(x, ElementType.DOUBLE)


def _per_feature(values: Sequence[float], x: Array, name: str) -> Array:
    features = x.shape[-1] if x.ndim else 1
    if len(values) not in (1, features):
        raise ValueError(f"{name} has {len(values)} values, but must have 1 or {features}")
    return np.array(values[0] if len(values) == 1 else values)


@numpy_kernel("ai.onnx.ml.ArrayFeatureExtractor")
def extract(x: Array, indices: Array) -> Array:
    if indices.size and indices.min() < 0:
        raise IndexError(f"index {indices.min()} is negative")
    return np.atleast_2d(x)[..., indices.reshape(-1)]


@numpy_kernel("ai.onnx.ml.Binarizer")
def binarize(x: Array, *, threshold: float) -> Array:
    return x > threshold


@operator("ai.onnx.ml.Scaler", "ai.onnx.ml.Normalizer")
def lower_scaling(node: Node, emit: Emitter) -> None:
    attributes = {"offset": 0, "scale": 1, **node.attributes}
    emit.step(node.op_type, [as_floats(node.reads[0], emit)], node.outputs, attributes)


@numpy_kernel("ai.onnx.ml.Imputer")
def impute(
    x: Array,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Array:
    if x.dtype.kind != "f":
        values = _per_feature(imputed_value_int64s, x, "imputed_value_int64s")
        return np.where(x == replaced_value_int64, values, x)
    missing = np.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return np.where(missing, _per_feature(imputed_value_floats, x, "imputed_value_floats"), x)


@numpy_kernel("ai.onnx.ml.FeatureVectorizer")
def join(*inputs: Array, inputdimensions: Sequence[int] = ()) -> Array:
    """Each input is cut or padded with zeros to its stated width."""
    blocks = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = (
            x.reshape(len(x), np.prod(x.shape[1:], dtype=int)) if x.ndim > 1 else x.reshape(1, -1)
        )
        blocks.append(np.zeros((len(rows), width), np.float32))
        blocks[-1][:, : rows.shape[1]] = rows[:, :width]
    return np.hstack(blocks)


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


def _lookup(node: Node, keys: list[Any], values: list[Any], default: Any) -> Callable[..., Array]:
    if len(keys) != len(values):
        raise InvalidArgument(f"{node} has {len(keys)} keys but {len(values)} values.")
    table = {key if key == key else _NAN: value for key, value in zip(keys, values, strict=True)}
    dtype = (node.writes[0].element_type or ElementType.STRING).dtype

    def look_up(x: Array) -> Array:
        found = [table.get(key if key == key else _NAN, default) for key in x.ravel().tolist()]
        return np.array(found, dtype).reshape(x.shape)

    return look_up


@operator("ai.onnx.ml.LabelEncoder", numpy=True)
def lower_label_encoder(node: Node, emit: Emitter) -> None:
    dtype = (node.writes[0].element_type or ElementType.STRING).dtype
    defaults = {"O": ("default_string", "_Unused"), "f": ("default_float", -0.0)}
    name, usual = defaults.get(dtype.kind, ("default_int64", -1))
    (default,) = listed(node, "default_tensor") or [node.attributes.get(name, usual)]
    kernel = _lookup(node, listed(node, "keys_"), listed(node, "values_"), default)
    emit.numpy(kernel, node.inputs, node.outputs)


@operator("ai.onnx.ml.CategoryMapper", numpy=True)
def lower_category_mapper(node: Node, emit: Emitter) -> None:
    strings, integers = listed(node, "cats_strings"), listed(node, "cats_int64s")
    if node.reads[0].element_type is ElementType.STRING:
        kernel = _lookup(node, strings, integers, node.attributes["default_int64"])
    else:
        kernel = _lookup(node, integers, strings, node.attributes["default_string"])
    emit.numpy(kernel, node.inputs, node.outputs)


@operator("ai.onnx.ml.OneHotEncoder", numpy=True)
def lower_one_hot(node: Node, emit: Emitter) -> None:
    categories = listed(node, "cats_")
    columns = {category: column for column, category in enumerate(categories)}
    allows_unknown = node.attributes["zeros"]

    def encode(x: Array) -> Array:
        keys = (x.astype(np.int64) if x.dtype.kind == "f" else x).ravel().tolist()
        found = np.array([columns.get(key, -1) for key in keys], np.int64)
        if not allows_unknown and (found < 0).any():
            raise ValueError(f"{keys[int(found.argmin())]!r} is not one of its categories")
        return np.asarray(found.reshape(*x.shape, 1) == np.arange(len(categories)))

    emit.numpy(encode, node.inputs, node.outputs)


@operator("ai.onnx.ml.DictVectorizer", numpy=True)
def lower_dict_vectorizer(node: Node, emit: Emitter) -> None:
    vocabulary = listed(node, "string_vocabulary", "int64_vocabulary")
    absent = "" if node.writes[0].element_type is ElementType.STRING else 0
    emit.numpy(lambda x: [[x.get(key, absent) for key in vocabulary]], node.inputs, node.outputs)


@operator("ai.onnx.ml.ZipMap", types=FLOAT32)
def lower_zip_map(node: Node, emit: Emitter) -> None:
    labels = listed(node, "classlabels_")
    kind = "strings" if labels and isinstance(labels[0], str) else "integers"
    emit.step(node.op_type, node.inputs, node.outputs, {kind: labels})
