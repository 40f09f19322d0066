"""Operators on sequences, optionals and strings. Types never say the shapes within a container."""

from __future__ import annotations

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._graph.value_types import OptionalType, SequenceType, TensorType, ValueType
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, Symbol, may_equal

FAMILY = Family()
_INT64 = ElementType.INT64


def _content(node: Node) -> list[ValueType]:
    """The type of what the first input holds. A value that is not in a container holds itself."""
    given = node.reads[0].type
    is_container = node.op_type != "OptionalGetElement" or isinstance(given, OptionalType)
    if is_container and isinstance(given, OptionalType | SequenceType):
        given = given.element
    return [TensorType(given.element_type) if isinstance(given, TensorType) else given]


def _sequence(node: Node) -> list[ValueType]:
    given = node.reads[0].element_type if node.reads else node.attributes.get("dtype")
    return [SequenceType(TensorType(ElementType(given or ElementType.FLOAT)))]


def _optional(node: Node) -> list[ValueType]:
    content = node.reads[0].type if node.reads else node.attributes.get("type")
    if content is None:
        raise ValueError("it needs an input, or the attribute 'type'")
    return [OptionalType(content)]


def _holds_its_tensor(node: Node) -> None:
    (content,), tensor = _content(node), node.inputs[1]
    fits = tensor and tensor.element_type and content == TensorType(tensor.element_type)
    require(fits, f"a sequence of {content} cannot hold a {tensor and tensor.type}")


@FAMILY.rule("SequenceConstruct SequenceEmpty", types=_sequence, partial=True)
@FAMILY.rule("SequenceErase", types=lambda node: [node.reads[0].type], partial=True)
@FAMILY.rule(
    "SequenceInsert",
    types=lambda node: [node.reads[0].type],
    validate=_holds_its_tensor,
    partial=True,
)
@FAMILY.rule("ConcatFromSequence SequenceAt", types=_content, partial=True)
@FAMILY.rule("Optional", types=_optional, partial=True)
def any_shape(node: Node, *_: Shape | None) -> Resolved:
    return [UNKNOWN], None


@FAMILY.rule("SplitToSequence", types=_sequence, partial=True)
def split(node: Node, x: Shape, *_: Shape) -> Resolved:
    return [UNKNOWN], check.axis(node.attributes["axis"], len(x))


@FAMILY.rule("OptionalGetElement", types=_content, partial=True)
def get_element(node: Node, x: Shape) -> Resolved:
    return [x], None


@FAMILY.rule("SequenceLength", types=[_INT64], partial=True)
@FAMILY.rule("OptionalHasElement", types=[ElementType.BOOL], partial=True)
def one_number(node: Node, *_: Shape | None) -> Resolved:
    return [()], None


@FAMILY.rule("StringSplit", types=[0, _INT64], partial=True)
def split_strings(node: Node, x: Shape) -> Resolved:
    return [(*x, Symbol()), x], None


@FAMILY.rule("StringNormalizer", partial=True)
def normalize_strings(node: Node, x: Shape) -> Resolved:
    is_row = len(x) == 1 or (len(x) == 2 and may_equal(x[0], 1))
    require(is_row, "the input must have shape [C] or [1, C]")
    return [(*[1] * (len(x) - 1), Symbol())], None


@FAMILY.rule("TfIdfVectorizer", types=[ElementType.FLOAT])
def count_ngrams(node: Node, x: Shape) -> Resolved:
    columns = node.attributes["ngram_indexes"]
    require(min(columns, default=-1) >= 0, "ngram_indexes must not be empty or negative")
    require(len(x) in (1, 2), f"the input must have one or two axes, not {len(x)}")
    return [(*x[:-1], max(columns) + 1)], None
