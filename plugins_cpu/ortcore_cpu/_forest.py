"""Reads the attributes of the three tree-ensemble operators into one validated form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ortcore_providers import Array, Constant, Node

# Numbered as TreeEnsemble's modes are, which the native step shares.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
EQUAL, _MEMBER = _MODES.index("BRANCH_EQ"), len(_MODES)
_LEAF = 255
_CHUNK = 1 << 14  # Rows to work on at once, so that no 64-bit table of a whole forest is made.
_MAX_FEATURE = 2**31 - 1


@dataclass(frozen=True)
class Forest:
    """Decision trees as flat tables. Making one raises ValueError if they are inconsistent.

    A link is a branch's index, or the bitwise complement (~) of a leaf's index.
    """

    roots: Array
    branches: Array
    """A row for each: feature, mode, whether NaN goes to the true side, true link, false link."""
    thresholds: Array
    leaf_count: int
    leaves: Array
    """The leaf that casts each vote, in ascending order."""
    targets: Array
    weights: Array
    target_count: int

    def __post_init__(self) -> None:
        for links in (self.roots, self.branches[:, 3:]):
            _check_range("node", links, -self.leaf_count, len(self.branches))
        if self.target_count < 1:
            raise ValueError(f"it has {self.target_count} targets, but needs one or more")
        _check_range("feature", self.branches[:, 0], 0, _MAX_FEATURE)
        _check_range("mode", self.branches[:, 1], 0, len(_MODES))
        _check_range("target", self.targets, 0, min(self.target_count, 2**31))
        _check_lengths(self.thresholds, self.branches)
        _check_lengths(self.leaves, self.targets, self.weights)
        _check_acyclic(self.branches[:, 3:])


def _check_range(name: str, values: Array, low: int, high: int) -> None:
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not low <= value < high:
            raise ValueError(f"it refers to {name} {value}, which is out of range")


def _check_lengths(*lists: Array) -> None:
    if len(set(map(len, lists))) > 1:
        raise ValueError("its lists of nodes, or of leaves, differ in length")


def _check_acyclic(children: Array) -> None:
    numbers = np.arange(len(children), dtype=np.int32)[:, None]
    if not ((children >= 0) & (children <= numbers)).any():
        return
    # Remove the branches that nothing links to, level by level. Only a cycle leaves any.
    parents = np.zeros(len(children), np.int32)
    np.add.at(parents, children[children >= 0], 1)
    level = np.flatnonzero(parents == 0)
    while level.size:
        links = children[level]
        links, counts = np.unique(links[links >= 0], return_counts=True)
        parents[links] -= counts
        level = links[parents[links] == 0]
    if parents.any():
        raise ValueError("its nodes are in a cycle")


def column(node: Node, name: str, dtype: Any = None) -> Array:
    """Return a list attribute, in whichever of its two forms the node has. Do not write to it."""
    given = node.attributes.get(f"{name}_as_tensor") or node.attributes.get(name)
    if isinstance(given, Constant):
        given = given.numpy()
    elif not given:
        given = np.zeros(0, np.int8)
    return np.asarray(given, dtype).ravel()


def _nan_sides(node: Node, count: int) -> Array:
    given = column(node, "nodes_missing_value_tracks_true")
    return given != 0 if given.size else np.zeros(count, bool)


def _new_branches(features: Array, modes: Array, nan_sides: Array) -> Array:
    """Return the table of branches, with its links still to be filled in."""
    _check_lengths(features, modes, nan_sides)
    _check_range("feature", features, 0, _MAX_FEATURE)
    branches = np.empty((len(features), 5), np.int32)
    branches[:, 0], branches[:, 1], branches[:, 2] = features, modes, nan_sides
    return branches


def distinct(values: Array) -> Array:
    """As `np.unique`, which would import `numpy.ma` and so slow a process's first load."""
    ascending = np.sort(values)
    return ascending[_starts_of_runs(ascending)]


def _starts_of_runs(values: Array) -> Array:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]])[: len(values)])


class _Links:
    """Finds a node's link from its tree's id and its own."""

    def __init__(self, trees: Array, nodes: Array, is_branch: Array) -> None:
        self._trees, self._nodes = trees, nodes
        self._links = np.cumsum(is_branch, dtype=np.int32) - 1
        self._links[~is_branch] = ~np.arange(np.count_nonzero(~is_branch), dtype=np.int32)
        # A tree's root is the first of its nodes.
        starts = _starts_of_runs(trees)
        starts = starts[np.argsort(trees[starts], kind="stable")]
        self._starts = starts[_starts_of_runs(trees[starts])]
        self._tree_ids = trees[self._starts]
        self.roots = self._links[np.sort(self._starts)]

    def follow(self, trees: Array, nodes: Array) -> Array:
        _check_lengths(trees, nodes)
        links = np.empty(len(trees), np.int32)
        for rows in _chunks(len(trees)):
            links[rows] = self._links[self._places(trees[rows], nodes[rows])]
        return links

    def _places(self, trees: Array, nodes: Array) -> Any:
        if self._starts.size:
            # Most converters list a tree's nodes in the order of their ids, which start at 0.
            starts = self._starts[np.searchsorted(self._tree_ids, trees, "right") - 1]
            places = (starts + nodes).clip(0, len(self._nodes) - 1)
            if ((self._trees[places] == trees) & (self._nodes[places] == nodes)).all():
                return places
        keys, order = self._index
        places, found = _find(keys, self._keys_of(trees, nodes))
        if not found.all():
            pair = int(trees[found.argmin()]), int(nodes[found.argmin()])
            raise ValueError(f"it refers to the (tree, node) {pair}, which it lacks")
        return order[places]

    @cached_property
    def _node_ids(self) -> Array:
        return distinct(self._nodes)

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """The keys of all nodes in ascending order, and the place of each one's node."""
        keys = np.empty(len(self._trees), np.int64)
        for rows in _chunks(len(keys)):
            keys[rows] = self._keys_of(self._trees[rows], self._nodes[rows])
        order = np.argsort(keys, kind="stable").astype(np.int32)
        keys.sort()
        return keys, order

    def _keys_of(self, trees: Array, nodes: Array) -> Array:
        tree_ranks, has_tree = _find(self._tree_ids, trees)
        node_ranks, has_node = _find(self._node_ids, nodes)
        return np.where(has_tree & has_node, tree_ranks * len(self._node_ids) + node_ranks, -1)


def _find(ascending: Array, wanted: Array) -> tuple[Array, Array]:
    """Return the last place of each wanted value, and whether it is there at all."""
    places = np.searchsorted(ascending, wanted, "right") - 1
    return places, ascending[places] == wanted if ascending.size else places >= 0


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, count, _CHUNK)]


def _mode_numbers(node: Node) -> Array:
    modes = node.attributes.get("nodes_modes", ())
    numbers = {"LEAF": _LEAF} | {name: number for number, name in enumerate(_MODES)}
    try:
        return np.frombuffer(bytes(map(numbers.__getitem__, modes)), np.uint8)
    except KeyError as error:
        raise ValueError(f"it has the unknown node mode {error}") from None


def read_by_ids(node: Node, prefix: str, target_count: int) -> Forest:
    """Read a regressor (`prefix` "target") or a classifier ("class"), whose nodes have ids."""
    modes = _mode_numbers(node)
    is_branch = modes != _LEAF
    trees, ids = column(node, "nodes_treeids"), column(node, "nodes_nodeids")
    _check_lengths(modes, trees, ids)
    links = _Links(trees, ids, is_branch)
    branches = _new_branches(
        column(node, "nodes_featureids")[is_branch],
        modes[is_branch],
        _nan_sides(node, len(modes))[is_branch],
    )
    for index, name in ((3, "nodes_truenodeids"), (4, "nodes_falsenodeids")):
        branches[:, index] = links.follow(trees[is_branch], column(node, name)[is_branch])
    leaves = ~links.follow(column(node, f"{prefix}_treeids"), column(node, f"{prefix}_nodeids"))
    roots = links.roots
    del links
    targets, weights = column(node, f"{prefix}_ids"), column(node, f"{prefix}_weights")
    _check_lengths(leaves, targets, weights)
    if leaves.min(initial=0) < 0 or (leaves[1:] < leaves[:-1]).any():
        # Some converters give branches votes too, which no row ever collects.
        votes = np.argsort(leaves, kind="stable")[np.count_nonzero(leaves < 0) :]
        leaves, targets, weights = leaves[votes], targets[votes], weights[votes]
    if target_count == 1 and (leaves[1:] == leaves[:-1]).any():
        # skl2onnx's `decision_leaf` repeats a vote for each class, as onnxruntime takes the first.
        votes = _starts_of_runs(leaves)
        leaves, targets, weights = leaves[votes], targets[votes], weights[votes]
    return Forest(
        roots=roots,
        branches=branches,
        thresholds=column(node, "nodes_values")[is_branch],
        leaf_count=len(modes) - len(branches),
        leaves=leaves,
        targets=targets,
        weights=weights,
        target_count=target_count,
    )


def read_by_position(node: Node) -> Forest:
    """Read a TreeEnsemble."""
    modes = column(node, "nodes_modes")
    _check_range("mode", modes, 0, _MEMBER + 1)
    branches = _new_branches(column(node, "nodes_featureids"), modes, _nan_sides(node, len(modes)))
    for index, side in ((3, "true"), (4, "false")):
        ids, is_leaf = column(node, f"nodes_{side}nodeids"), column(node, f"nodes_{side}leafs")
        _check_lengths(branches, ids, is_leaf)
        _check_range("node", ids, 0, 2**31)
        branches[:, index] = np.where(is_leaf, ~ids, ids)
    thresholds = column(node, "nodes_splits")
    _check_lengths(branches, thresholds)
    if (modes == _MEMBER).any():
        members = column(node, "membership_values", thresholds.dtype)
        branches, thresholds = _without_membership(branches, thresholds, members)
    targets = column(node, "leaf_targetids")
    return Forest(
        roots=column(node, "tree_roots"),
        branches=branches,
        thresholds=thresholds,
        leaf_count=len(targets),
        leaves=np.arange(len(targets), dtype=np.int32),
        targets=targets,
        weights=column(node, "leaf_weights"),
        target_count=node.attributes.get("n_targets", int(targets.max(initial=0)) + 1),
    )


def _without_membership(branches: Array, thresholds: Array, members: Array) -> tuple[Array, Array]:
    """Turn each test for membership into a chain of tests for equality. NaN ends each set."""
    tests = np.flatnonzero(branches[:, 1] == _MEMBER)
    members = np.concatenate([members, np.full(len(tests), np.nan, members.dtype)])
    ends = np.flatnonzero(np.isnan(members))[: len(tests)]
    starts = np.concatenate([[0], ends[:-1] + 1])
    added = np.maximum(ends - starts - 1, 0)  # A test itself takes its set's first member.
    is_later = ~np.isnan(members[: ends[-1]])
    is_later[starts[starts < ends]] = False
    branches[tests, 1] = EQUAL
    count = len(branches)
    branches = np.concatenate([branches, np.repeat(branches[tests], added, 0)])
    thresholds = np.concatenate([thresholds, members[: ends[-1]][is_later]])
    thresholds[tests] = members[starts]
    # Each test of a chain fails over to the next, and the last to where the whole test did.
    chained, stops = tests[added > 0], count + np.cumsum(added)[added > 0]
    branches[count:, 2] = False  # The first test has dealt with NaN.
    branches[count:, 4] = np.arange(count + 1, len(branches) + 1, dtype=np.int32)
    branches[stops - 1, 4] = branches[chained, 4]
    branches[chained, 4] = stops - added[added > 0]
    return branches, thresholds
