"""Completes EPContext nodes, which stand for compiled programs, with their types and content."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ortcore._loading.files.external import ExternalData
from ortcore._loading.model import OUR_SOURCE, OUTPUT_TYPES
from ortcore._loading.parsing.records import Attribute, RawNode
from ortcore.errors import InvalidGraph
from ortcore_providers import Constant, ElementType, Tensor, ValueType

_CONTENT = "ep_cache_context"


def complete(
    node: RawNode, declared: Mapping[str, ValueType | None], external: ExternalData
) -> None:
    """Add the outputs' declared types, and replace the name of a side file with its content.

    The content of one of ortcore's own nodes becomes a `Constant`. Any other stays a string, so
    that the runtime which gets the node has no file to look for.
    """
    given = {name: value for name, (_, value) in node.attributes.items()}
    is_ours = str(given.get("source")).startswith(OUR_SOURCE)
    types = tuple(declared.get(name) for name in node.outputs)
    node.attributes.pop(OUTPUT_TYPES, None)
    if all(types):
        node.attributes[OUTPUT_TYPES] = Attribute("TYPE_PROTOS", types)
    elif is_ours:
        raise InvalidGraph(f"{node} has an output whose type the model does not declare.")
    if not isinstance(text := given.get(_CONTENT), str) or not text:
        return
    if given.get("embed_mode", 1):
        if is_ours:
            content = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
            node.attributes[_CONTENT] = Attribute("TENSOR", Constant.from_numpy(content))
        return
    source = external.source(str(node), text)
    external.count_use(str(node), source, source.size)
    node.attributes["embed_mode"] = Attribute("INT", 1)
    if is_ours:
        shape = (source.size,)
        constant = Constant(
            ElementType.UINT8,
            shape,
            lambda: Tensor(source.buffer(0, source.size, 1), ElementType.UINT8, shape),
        )
        node.attributes[_CONTENT] = Attribute("TENSOR", constant)
    else:
        text = source.read(0, source.size).decode(errors="surrogateescape")
        node.attributes[_CONTENT] = Attribute("STRING", text)
