"""TfIdfVectorizer: counts the n-grams of a pool. Words are first mapped to vocabulary indices."""

from __future__ import annotations

import dataclasses

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._patterns import simple_tokens
from ortcore_cpu._table import native, operator
from ortcore_cpu._types import STRING
from ortcore_providers import ElementType, Node, RewriteContext, TensorType, Value, rewrite

_INT64 = ElementType.INT64

native("ortcore_cpu.TokenNumbers", types=STRING)


def _over_numbers(node: Node, numbers: Value) -> tuple[Node, list[str]]:
    """Return the vectorizer that reads positions in a vocabulary, and that vocabulary."""
    attributes = dict(node.attributes)
    positions: dict[str, int] = {}
    words = attributes.pop("pool_strings", ())
    attributes["pool_int64s"] = tuple(positions.setdefault(word, len(positions)) for word in words)
    return dataclasses.replace(node, inputs=(numbers,), attributes=attributes), list(positions)


@operator("TfIdfVectorizer", types=STRING | {ElementType.INT32, _INT64})
def lower(node: Node, emit: Emitter) -> None:
    x = node.reads[0]
    if x.element_type is ElementType.STRING:
        node, vocabulary = _over_numbers(node, emit.temporary(_INT64))
        emit.step("WordNumbers", [x], node.inputs, {"vocabulary": vocabulary})
    emit.step(node.op_type, [emit.cast(node.reads[0], _INT64)], node.outputs, node.attributes)


@rewrite("TfIdfVectorizer")
def number_tokens(node: Node, context: RewriteContext) -> list[Node] | None:
    """TfIdfVectorizer(Flatten(Tokenizer(x))) -> the same over numbers, so no token is a string.

    The Flatten may be absent.
    """
    flatten = context.private_producer(node.inputs[0], "Flatten")
    tokenizer = context.private_producer((flatten or node).inputs[0], "com.microsoft.Tokenizer")
    if tokenizer is None or (settings := simple_tokens(tokenizer.attributes)) is None:
        return None

    def numbers_for(source: Node) -> tuple[Value]:
        words = source.writes[0]
        return (context.new_value(Value(words.name, TensorType(_INT64, words.shape))),)

    tokens = numbers_for(tokenizer)
    rest = []
    if flatten is not None:
        rest.append(dataclasses.replace(flatten, inputs=tokens, outputs=numbers_for(flatten)))
    counter, vocabulary = _over_numbers(node, rest[0].writes[0] if rest else tokens[0])
    settings["vocabulary"] = vocabulary
    return [Node("TokenNumbers", tokenizer.inputs, tokens, settings, "ortcore_cpu"), *rest, counter]
