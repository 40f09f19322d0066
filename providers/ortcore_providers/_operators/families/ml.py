"""The operators of `ai.onnx.ml`, which the converters for classical models write."""

from __future__ import annotations

import functools
import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._graph.value_types import MapType, SequenceType, TensorType
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, Size, Symbol, size_at

FAMILY = Family("ai.onnx.ml.")
_rule = functools.partial(FAMILY.rule, partial=True)
_FLOAT, _INT64, _STRING = ElementType.FLOAT, ElementType.INT64, ElementType.STRING
_LIST_TYPES = {"strings": _STRING, "int64s": _INT64, "ints": _INT64, "floats": _FLOAT}


def _listed(node: Node, prefix: str) -> tuple[ElementType, int] | None:
    """Return the type and length of a list that a node gives in one of several typed attributes."""
    if (tensor := node.attributes.get(f"{prefix}_tensor")) is not None:
        return tensor.element_type, tensor.size
    for suffix, element_type in _LIST_TYPES.items():
        if values := node.attributes.get(f"{prefix}_{suffix}"):
            return element_type, len(values)
    return None


def _label_type(node: Node) -> ElementType:
    return (_listed(node, "classlabels") or (_INT64, 0))[0]


def _count(node: Node, prefix: str) -> Size:
    return (_listed(node, prefix) or (None, Symbol()))[1]


def _rows(node: Node, x: Shape) -> Size:
    """A vector is one row."""
    if x is not UNKNOWN and node.op_type.startswith("TreeEnsemble"):
        require(len(x) <= 2, "the input must have one or two axes")
    return 1 if x is not UNKNOWN and len(x) < 2 else size_at(x, 0)


def _encoded_type(node: Node) -> list[ElementType]:
    keys, values = _listed(node, "keys"), _listed(node, "values")
    if keys is None or values is None or keys[1] != values[1]:
        raise ValueError("it needs lists of keys and values, of one length")
    require(keys[0] is node.reads[0].element_type, f"its keys are {keys[0]}, unlike its input")
    default = node.attributes.get("default_tensor")
    fits = default is None or (default.element_type, default.size) == (values[0], 1)
    require(fits, f"default_tensor must be a single {values[0]}")
    return [values[0]]


def _category_type(node: Node) -> list[ElementType]:
    return [_INT64 if node.reads[0].element_type is _STRING else _STRING]


@_rule("Binarizer Imputer")
@_rule("Normalizer Scaler", types=[_FLOAT])
@_rule("LabelEncoder", types=_encoded_type)
@_rule("CategoryMapper", types=_category_type)
def elementwise(node: Node, x: Shape) -> Resolved:
    return [x], None


@_rule("ArrayFeatureExtractor")
def extract(node: Node, x: Shape, indices: Shape) -> Resolved:
    count = Symbol() if indices is UNKNOWN else math.prod(indices)
    return [(*(x[:-1] or (1,)), count)], None


@_rule("OneHotEncoder", types=[_FLOAT])
def one_hot(node: Node, x: Shape) -> Resolved:
    require(_listed(node, "cats"), "it needs cats_int64s or cats_strings")
    return [(*x, _count(node, "cats"))], None


@_rule("FeatureVectorizer", types=[_FLOAT])
def join(node: Node, x: Shape, *_: Shape) -> Resolved:
    return [(_rows(node, x), sum(node.attributes["inputdimensions"]))], None


def _cast_type(node: Node) -> list[ElementType]:
    types = {"TO_FLOAT": _FLOAT, "TO_INT64": _INT64, "TO_STRING": _STRING}
    require(node.attributes["cast_to"] in types, f"cast_to must be one of {', '.join(types)}")
    return [types[node.attributes["cast_to"]]]


@_rule("CastMap", types=_cast_type)
@_rule("DictVectorizer", types=lambda node: [node.reads[0].type.value.element_type])
def from_map(node: Node, x: Shape) -> Resolved:
    return [(1, Symbol())], None


@_rule("ZipMap", types=lambda node: [SequenceType(MapType(_label_type(node), TensorType(_FLOAT)))])
def to_maps(node: Node, x: Shape) -> Resolved:
    return [UNKNOWN], None


@_rule("LinearRegressor SVMRegressor TreeEnsembleRegressor", types=[_FLOAT])
@_rule("TreeEnsemble")
def regress(node: Node, x: Shape) -> Resolved:
    targets = node.attributes.get("n_targets", node.attributes.get("targets"))
    return [(_rows(node, x), targets or Symbol())], None


@_rule(
    "LinearClassifier SVMClassifier TreeEnsembleClassifier",
    types=lambda node: [_label_type(node), _FLOAT],
)
def classify(node: Node, x: Shape) -> Resolved:
    # An SVM may score each pair of classes, and a linear model may have one score for two.
    rows, by_class = _rows(node, x), node.op_type == "TreeEnsembleClassifier"
    return [(rows,), (rows, _count(node, "classlabels") if by_class else Symbol())], None
