"""The three tree-ensemble operators, read into one checked form."""

from __future__ import annotations

import graphlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore_providers import Array, Constant, Node

# Numbered as TreeEnsemble's modes are, which the native step shares.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_EQUAL, _MEMBER = _MODES.index("BRANCH_EQ"), len(_MODES)


@dataclass(frozen=True)
class Forest:
    """A link is a branch's number, or the complement (~) of a leaf's. Raises ValueError if bad."""

    roots: Array
    branches: Array
    """A row for each: feature, mode, whether NaN goes to the true side, true link, false link."""
    thresholds: Array
    leaf_starts: Array
    """Where each leaf's votes start, and where the last one's end."""
    targets: Array
    weights: Array
    target_count: int

    def __post_init__(self) -> None:
        links = np.concatenate([self.roots, self.branches[:, 3:].ravel()])
        for name, values, low, high in (
            ("node", links, 1 - len(self.leaf_starts), len(self.branches)),
            ("feature", self.branches[:, 0], 0, 2**31),
            ("mode", self.branches[:, 1], 0, len(_MODES)),
            ("target", self.targets, 0, self.target_count),
        ):
            if (bad := values[(values < low) | (values >= high)]).size:
                raise ValueError(f"it refers to {name} {bad[0]}, which is out of range")
        if len(self.thresholds) != len(self.branches) or len(self.targets) != len(self.weights):
            raise ValueError("its lists of nodes, or of leaves, differ in length")
        children = self.branches[:, 3:]
        if ((children >= 0) & (children <= np.arange(len(children))[:, None])).any():
            graphlib.TopologicalSorter(dict(enumerate(children.tolist()))).prepare()


def column(node: Node, name: str, dtype: Any = np.int64) -> Array:
    """Return a list attribute, in whichever of its two forms the node has."""
    given = node.attributes.get(f"{name}_as_tensor") or node.attributes.get(name, ())
    return np.array(given.numpy() if isinstance(given, Constant) else given, dtype).ravel()


def _nan_sides(node: Node, count: int) -> Array:
    given = column(node, "nodes_missing_value_tracks_true")
    return given != 0 if given.size else np.zeros(count, bool)


def read_by_ids(node: Node, prefix: str, target_count: int) -> Forest:
    """Read a regressor (`prefix` "target") or a classifier ("class"), whose nodes have ids."""
    trees = column(node, "nodes_treeids").tolist()
    modes = node.attributes.get("nodes_modes", ())
    if unknown := set(modes).difference(_MODES, ["LEAF"]):
        raise ValueError(f"it has the unknown node mode {min(unknown)!r}")
    codes = np.array([-1 if mode == "LEAF" else _MODES.index(mode) for mode in modes], np.int64)
    is_branch = codes >= 0
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, ~(np.cumsum(~is_branch) - 1))
    keys = zip(trees, column(node, "nodes_nodeids").tolist(), strict=True)
    links = dict(zip(keys, numbers.tolist(), strict=True))

    def follow(tree_ids: Array, node_ids: Array) -> Array:
        pairs = zip(tree_ids.tolist(), node_ids.tolist(), strict=True)
        try:
            return np.array([links[pair] for pair in pairs], np.int64)
        except KeyError as error:
            raise ValueError(f"it refers to the (tree, node) {error}, which it lacks") from None

    tree_of_branch = np.array(trees, np.int64)[is_branch]
    columns = [
        column(node, "nodes_featureids")[is_branch],
        codes[is_branch],
        _nan_sides(node, len(codes))[is_branch],
        follow(tree_of_branch, column(node, "nodes_truenodeids")[is_branch]),
        follow(tree_of_branch, column(node, "nodes_falsenodeids")[is_branch]),
    ]
    # Some converters give branches votes too, which no row ever collects.
    leaves = ~follow(column(node, f"{prefix}_treeids"), column(node, f"{prefix}_nodeids"))
    votes = np.flatnonzero(leaves >= 0)
    votes = votes[np.argsort(leaves[votes], kind="stable")]
    return Forest(
        roots=numbers[np.sort(np.unique(trees, return_index=True)[1])],
        branches=np.stack(columns, 1),
        thresholds=column(node, "nodes_values", np.float64)[is_branch],
        leaf_starts=np.searchsorted(leaves[votes], np.arange(np.count_nonzero(~is_branch) + 1)),
        targets=column(node, f"{prefix}_ids")[votes],
        weights=column(node, f"{prefix}_weights", np.float64)[votes],
        target_count=target_count,
    )


def read_by_position(node: Node) -> Forest:
    """Read a TreeEnsemble. A test for membership becomes a chain of tests for equality."""

    def links(side: str) -> Array:
        ids = column(node, f"nodes_{side}nodeids")
        if ids.min(initial=0) < 0:
            raise ValueError(f"it refers to node {ids.min()}, which is out of range")
        return np.where(column(node, f"nodes_{side}leafs"), ~ids, ids)

    features, modes = column(node, "nodes_featureids"), column(node, "nodes_modes")
    columns = [features, modes, _nan_sides(node, len(modes)), links("true"), links("false")]
    branches = np.stack(columns, 1).tolist()
    thresholds = column(node, "nodes_splits", np.float64).tolist()
    members = iter(column(node, "membership_values", np.float64).tolist())
    for index in np.flatnonzero(modes == _MEMBER).tolist():
        branch = branches[index]
        branch[1], thresholds[index] = _EQUAL, next(members, math.nan)
        more = not math.isnan(thresholds[index])
        while more and not math.isnan(member := next(members, math.nan)):
            branches.append(branch.copy())
            thresholds.append(member)
            branch[4], branch = len(branches) - 1, branches[-1]
    targets = column(node, "leaf_targetids")
    return Forest(
        roots=column(node, "tree_roots"),
        branches=np.array(branches, np.int64).reshape(-1, 5),
        thresholds=np.array(thresholds),
        leaf_starts=np.arange(len(targets) + 1),
        targets=targets,
        weights=column(node, "leaf_weights", np.float64),
        target_count=node.attributes.get("n_targets", targets.max(initial=0) + 1),
    )
