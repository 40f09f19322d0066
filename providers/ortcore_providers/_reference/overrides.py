"""The operators that onnx.reference lacks, gets wrong, or fails on although they are valid.

Each takes the node and then its operands, and returns one result or a tuple.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._reference import (
    conversions,
    cubic_sampling,
    fused_layers,
    pooling,
    recurrent,
    tensorflow_resize,
    transposed_convolution,
)


def find_override(node: Node) -> Callable[..., Any] | None:
    result = node.writes[0].element_type if node.writes else None
    if node.operator in ("Cast", "CastLike"):
        if result is ElementType.STRING:
            return conversions.to_text
        if result is ElementType.BOOL and node.reads[0].element_type is ElementType.STRING:
            return lambda node, x, like=None: x.astype(np.float64) != 0
    if node.operator == "QuantizeLinear" and "int" in str(result):
        return conversions.quantize
    sampling = node.attributes.get("mode"), node.attributes.get("padding_mode")
    if node.operator == "GridSample" and sampling == ("cubic", "border"):
        return cubic_sampling.run
    coordinates = node.attributes.get("coordinate_transformation_mode")
    # onnx.reference weighs the other neighbour by zero, which spreads a NaN to it.
    is_nearest = node.attributes.get("mode") == "nearest" and coordinates != "tf_crop_and_resize"
    if node.operator == "Resize" and (is_nearest or coordinates == "tf_half_pixel_for_nn"):
        return tensorflow_resize.run
    return _OVERRIDES.get(node.operator)


def unsupported(node: Node) -> str | None:
    """Say why onnx.reference would accept a node, and then fail or ignore a part of it."""
    if node.operator == "ImageDecoder" and importlib.util.find_spec("PIL") is None:
        return "it needs Pillow: pip install pillow"
    if node.operator == "ai.onnx.ml.TreeEnsemble" and node.attributes["post_transform"]:
        return "onnx.reference ignores its post_transform"
    if node.operator == "ai.onnx.ml.SVMClassifier" and _class_count(node) == 2:
        return "onnx.reference can give the wrong label of two"
    if node.operator == "ai.onnx.ml.TreeEnsembleClassifier" and _is_one_margin(node):
        return "onnx.reference mistakes a binary classifier's margin for a probability"
    if node.operator == "TfIdfVectorizer" and len(set(node.attributes.get("weights", ()))) > 1:
        columns = node.attributes["ngram_indexes"]
        if tuple(columns) != tuple(range(len(columns))):
            return "onnx.reference takes its weights by column, not by n-gram"
    return None


def _class_count(node: Node) -> int:
    return sum(len(each) for name, each in node.attributes.items() if "classlabels" in name)


def _is_one_margin(node: Node) -> bool:
    """Whether trees vote for one class of two, with weights that cannot be probabilities."""
    given = node.attributes
    if _class_count(node) != 2 or len(set(given.get("class_ids", ()))) != 1:
        return False
    tensor = given.get("class_weights_as_tensor")
    weights = given.get("class_weights", ()) if tensor is None else tensor.numpy()
    return given["post_transform"] == "NONE" and bool(np.min(weights, initial=0) < 0)


def _optional_get_element(node: Node, optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


def _position(position: Array, length: int, last: int) -> int:
    index = int(position.item())
    if not -length <= index <= last:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


def _sequence_insert(node: Node, items: list[Any], x: Array, position: Array | None = None) -> Any:
    index = len(items) if position is None else _position(position, len(items), len(items))
    return [*items[:index], x, *items[index:]]


def _sequence_at(node: Node, items: list[Any], position: Array) -> Any:
    return items[_position(position, len(items), len(items) - 1)]


def _sequence_erase(node: Node, items: list[Any], position: Array | None = None) -> Any:
    index = _position(np.array(-1) if position is None else position, len(items), len(items) - 1)
    return items[:index] + items[index + 1 :]


def _split_to_sequence(node: Node, x: Array, split: Array | None = None) -> Any:
    axis = node.attributes["axis"]
    size = x.shape[axis]
    if split is None or split.ndim == 0:
        step = 1 if split is None else int(split)
        if step < 1:
            raise ValueError(f"split is {step}, not a positive size")
        sizes = [min(step, size - start) for start in range(0, size, step)]
    else:
        sizes = split.tolist()
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise ValueError(f"a size of {size} cannot be split as {sizes}")
    parts = np.split(x, np.cumsum(sizes, dtype=np.int64), axis)[:-1]
    keep = split is not None or node.attributes["keepdims"]
    return parts if keep else [part.squeeze(axis) for part in parts]


def _normalize_strings(node: Node, x: Array) -> Any:
    if x.ndim not in (1, 2) or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the shape must be [C] or [1, C]")
    fold = str if node.attributes["is_case_sensitive"] else str.lower
    change = {"LOWER": str.lower, "UPPER": str.upper}.get(
        node.attributes["case_change_action"], str
    )
    stopwords = set(map(fold, node.attributes.get("stopwords", ())))
    words = [change(word) for word in x.flat if fold(word) not in stopwords] or [""]
    return np.array(words, object).reshape(*x.shape[:-1], -1)


def _split_strings(node: Node, x: Array) -> Any:
    delimiter, limit = node.attributes.get("delimiter"), node.attributes.get("maxsplit", -1)
    texts = list(x.flat) if delimiter else [text.strip() for text in x.flat]
    rows: list[list[str]]
    rows = [text.split(delimiter or None, limit) if text else [] for text in texts]
    width = max(map(len, rows), default=0)
    table = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return table.reshape(*x.shape, width), np.reshape([len(row) for row in rows], x.shape)


def _top_k(node: Node, x: Array, k: Array) -> Any:
    axis, count = node.attributes["axis"], int(k.item())
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    # Ranks can be negated whatever the type, and a stable sort gives ties to the lower index.
    sortable = x.astype(np.float32) if x.dtype.kind == "V" else x
    ranks = np.unique(sortable, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if node.attributes["largest"] else ranks, axis, kind="stable")
    indices = order.take(np.arange(count), axis)
    return np.take_along_axis(x, indices, axis), indices


def _one_hot(node: Node, indices: Array, depth: Array, values: Array) -> Any:
    if (classes := int(depth.item())) < 1:
        raise ValueError(f"the depth is {classes}, not a positive number")
    off, on = values
    places, columns = indices.astype(np.int64)[..., None], np.arange(classes)
    hot = (places == columns) | (places == columns - classes)
    return np.where(np.moveaxis(hot, -1, node.attributes["axis"]), on, off)


def _normalize_rows(node: Node, x: Array) -> Any:
    x = x.astype(np.float64)
    if node.attributes["norm"] == "MAX":
        norms = x.max(-1, keepdims=True)
    else:
        norms = np.linalg.norm(x, {"L1": 1, "L2": 2}[node.attributes["norm"]], -1, keepdims=True)
    return x / np.where(norms == 0, 1, norms)


def _scale(node: Node, x: Array) -> Any:
    offset, scale = (np.array(node.attributes[name], np.float32) for name in ("offset", "scale"))
    return (x - offset) * scale


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "AveragePool": pooling.average_pool,
    "ConvTranspose": transposed_convolution.run,
    "Erf": lambda node, x: fused_layers.erf(x),
    "GRU": recurrent.run,
    "Gelu": fused_layers.gelu,
    "GlobalAveragePool": lambda node, x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "Identity": lambda node, x: x,
    "LSTM": recurrent.run,
    "LpPool": pooling.lp_pool,
    "MaxPool": pooling.max_pool,
    "OneHot": _one_hot,
    "Optional": lambda node, x=None: x,
    "OptionalGetElement": _optional_get_element,
    "OptionalHasElement": lambda node, x=None: np.array(x is not None),
    "RNN": recurrent.run,
    "SequenceAt": _sequence_at,
    "SequenceErase": _sequence_erase,
    "SequenceInsert": _sequence_insert,
    "SimplifiedLayerNormalization": fused_layers.simplified_norm,
    "Softsign": lambda node, x: x / (1 + np.abs(x)),
    "SplitToSequence": _split_to_sequence,
    "StringNormalizer": _normalize_strings,
    "StringSplit": _split_strings,
    "TopK": _top_k,
    "ai.onnx.ml.Normalizer": _normalize_rows,
    "ai.onnx.ml.Scaler": _scale,
    "com.microsoft.BiasGelu": fused_layers.gelu,
    "com.microsoft.FastGelu": fused_layers.gelu,
    "com.microsoft.Gelu": fused_layers.gelu,
    "com.microsoft.QuickGelu": fused_layers.quick_gelu,
    "com.microsoft.SkipLayerNormalization": fused_layers.skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": fused_layers.skip_norm,
    "ortcore.ConvertFloats": lambda node, x: x,  # Every result is given its declared type.
    "ortcore.RoundToFloat16": conversions.round_to_float16,
}
