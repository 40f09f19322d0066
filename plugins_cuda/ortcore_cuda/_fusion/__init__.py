"""The rewrites that turn a partition into few kernels."""

from __future__ import annotations

from collections.abc import Callable

from ortcore_cuda._fusion import channels_last, epilogues
from ortcore_cuda._fusion.chains import chain_rule
from ortcore_providers import STANDARD_REWRITES, Graph, Node, apply_rewrites


def fuse(graph: Graph, use_tf32: bool, accept: Callable[[Node], bool]) -> Graph:
    """In three passes, since each would take apart the patterns of those before it."""
    graph = apply_rewrites(graph, [*STANDARD_REWRITES, epilogues.fold_batch_norm], accept)
    layout = [*STANDARD_REWRITES, *channels_last.rules(use_tf32), *epilogues.RULES]
    graph = apply_rewrites(graph, layout, accept)
    return apply_rewrites(graph, [chain_rule(graph)], accept)
