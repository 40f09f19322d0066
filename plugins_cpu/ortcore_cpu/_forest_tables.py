"""Packs a forest into the tables that the native step walks.

docs/internals/classical-models.md explains them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._forest import EQUAL, Forest
from ortcore_cpu._lowering import Emitter
from ortcore_providers import Array, ElementType, Value

_VOTE = np.dtype([("weight", np.float64), ("target", np.int32), ("is_last", np.int32)])
_PAIR_WORDS = 8


def pack_forest(
    emit: Emitter, forest: Forest, features: Array, x_type: ElementType, adds: bool
) -> tuple[Value, Value]:
    """Return the tables of nodes and of votes. `features` are those that are read, in order.

    Vote 0 changes no score, and is for the leaves that have no other.
    """
    # A classifier lists every class in every leaf, and most of those votes are zero.
    kept = forest.weights != 0 if adds and not forest.weights.all() else slice(None)
    leaves = forest.leaves[kept]
    is_first = np.ones(1 + len(leaves), bool)  # With an entry for the end.
    is_first[1:-1] = leaves[1:] != leaves[:-1]
    first_votes = np.zeros(forest.leaf_count, np.int32)
    first_votes[leaves[is_first[:-1]]] = np.arange(1, len(is_first), dtype=np.int32)[is_first[:-1]]
    # The larger table comes first, since a cache holds each one twice while it writes it.
    nodes = _pack_nodes(emit, forest, features, first_votes, x_type)
    return nodes, _pack_votes(emit, forest.weights[kept], forest.targets[kept], is_first, adds)


def _pack_votes(
    emit: Emitter, weights: Array, targets: Array, is_first: Array, adds: bool
) -> Value:
    def pack(sources: Sequence[Array], target: Array) -> None:
        votes = target.view(_VOTE)
        votes[0] = 0 if adds else np.nan, 0, True
        # The vote before a leaf's first one is another leaf's last.
        votes["weight"][1:], votes["target"][1:], votes["is_last"] = sources

    sources = [*map(emit.constant, (weights, targets, is_first))]
    layout = f"votes that are {'added' if adds else 'compared'}"
    return emit.packed(sources, layout, len(is_first) * _VOTE.itemsize, pack)


def _pack_nodes(
    emit: Emitter, forest: Forest, features: Array, first_votes: Array, x_type: ElementType
) -> Value:
    branches, thresholds = _with_own_tests_for_nan(forest.branches, forest.thresholds)
    are_double = thresholds.dtype != np.float32
    thresholds = thresholds.astype(np.float64, copy=False) if are_double else thresholds
    arrays = (forest.roots.astype(np.int32), branches, features, first_votes, thresholds)
    settings = {"type": x_type, "double_thresholds": are_double}

    def pack(sources: Sequence[Array], target: Array) -> None:
        _native.call_helper("pack_forest", [*sources, target], settings)

    pairs = len(branches) + (len(forest.roots) + 1) // 2
    nbytes = pairs * _PAIR_WORDS * x_type.dtype.itemsize
    return emit.packed([*map(emit.constant, arrays)], f"tree nodes for {x_type}", nbytes, pack)


def _with_own_tests_for_nan(branches: Array, thresholds: Array) -> tuple[Array, Array]:
    """Split each test for "equal or NaN" in two, since a node tests one range of values."""
    tests = np.flatnonzero((branches[:, 1] == EQUAL) & (branches[:, 2] != 0))
    if not tests.size:
        return branches, thresholds
    count = len(branches)
    branches = np.concatenate([branches, branches[tests]])
    branches[tests, 4] = np.arange(count, len(branches))
    return branches, np.concatenate([thresholds, np.full(len(tests), np.nan)])
