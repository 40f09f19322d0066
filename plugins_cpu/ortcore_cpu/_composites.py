"""Composite operators, which run as a few others. They are expanded first, so fusions apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import ortcore_providers
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import Stored, decline, operator
from ortcore_cpu._types import FLOATS, Types
from ortcore_providers import ElementType, Node, NodeBuilder, Rewrite, RewriteContext, rewrite

Expansion: TypeAlias = Callable[[Node, NodeBuilder], None]

_EXPANSIONS: dict[str, Expansion] = {}
# A node is expanded once to claim it, and again to compile it.
_LOWERED: WeakKeyDictionary[Node, Sequence[Node] | str] = WeakKeyDictionary()


def composite(
    *names: str, types: Types = FLOATS, stored: Stored | None = None
) -> Callable[[Expansion], Expansion]:
    """Register `expand(node, build)`, which adds the nodes that do the operator's work.

    It may raise ValueError, with the reason, to decline the node. `stored` is as for `operator`.
    """

    def register(expand: Expansion) -> Expansion:
        _EXPANSIONS.update(dict.fromkeys(names, expand))
        operator(*names, types=types, guard=_guard, widen=True, stored=stored)(_lower)
        return expand

    return register


def shared(names: str, types: Types = FLOATS, stored: Stored | None = None) -> None:
    """Register com.microsoft operators, separated by spaces, that run as their shared lowerings."""
    operators = (f"com.microsoft.{name}" for name in names.split())
    composite(*operators, types=types, stored=stored)(add_lowering)


def add_lowering(node: Node, build: NodeBuilder) -> None:
    """Expand `node` as any other provider would be offered it."""
    if (parts := _LOWERED.get(node)) is None:
        parts = _LOWERED[node] = ortcore_providers.lower(node) or "it has no lowering"
    if isinstance(parts, str):
        raise ValueError(parts)
    build.nodes += parts


def is_composite(node: Node) -> bool:
    return node.operator in _EXPANSIONS


def rewrites() -> list[Rewrite]:
    """Return the rule that expands the composite operators imported so far, if there are any."""
    return [rewrite(*_EXPANSIONS)(_expand_early)] if _EXPANSIONS else []


def _expand(node: Node, build: NodeBuilder) -> list[Node]:
    if not node.outputs or node.outputs[0] is None:
        raise ValueError("its first output is omitted")
    _EXPANSIONS[node.operator](node, build)
    return build.nodes


def _guard(node: Node) -> str | None:
    try:
        return next(filter(None, map(decline, _expand(node, NodeBuilder(node)))), None)
    except ValueError as reason:
        return str(reason)


def _lower(node: Node, emit: Emitter) -> None:
    for part in _expand(node, NodeBuilder(node)):
        emit.lower(part)


def _expand_early(node: Node, context: RewriteContext) -> list[Node] | None:
    # Narrower floats stay whole here, and are expanded once they have been widened. Quantised
    # operators become QDQ groups.
    expands = node.writes[0].element_type in (
        ElementType.FLOAT,
        ElementType.INT8,
        ElementType.UINT8,
    )
    return _expand(node, context.builder(node)) if expands else None
