"""Forests whose lists are long enough to be held as arrays."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortcore
from tests.support.models import model, node, save, tensor

DEPTH = 8
BRANCHES, LEAVES = 2**DEPTH - 1, 2**DEPTH
KINDS = ["TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble"]

PEAK = """
import pathlib, sys, ortcore
def kibibytes(name):
    return int(pathlib.Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])
ortcore.InferenceSession(sys.argv[1])
before = kibibytes("VmRSS")
ortcore.InferenceSession(sys.argv[2])
print(1024 * (kibibytes("VmHWM") - before))
"""


def forest(kind, trees):
    """Full trees, numbered level by level. Returns the model, and a function for its scores."""
    rng = np.random.default_rng(0)
    features = rng.integers(0, 4, (trees, BRANCHES))
    splits, weights = (rng.random((trees, count), np.float32) for count in (BRANCHES, LEAVES))
    left, tree = np.tile(2 * np.arange(BRANCHES) + 1, (trees, 1)), np.arange(trees)[:, None]
    classes = np.tile(np.arange(LEAVES) % 3, (trees, 1))
    if kind == "TreeEnsemble":
        lists = {
            "nodes_featureids": features,
            "leaf_targetids": classes,
            "tree_roots": tree * BRANCHES,
        }
        for side, child in (("true", left), ("false", left + 1)):
            is_leaf = child >= BRANCHES
            ids = np.where(is_leaf, child - BRANCHES + tree * LEAVES, child + tree * BRANCHES)
            lists |= {f"nodes_{side}leafs": is_leaf.astype(int), f"nodes_{side}nodeids": ids}
        tensors = {
            "nodes_splits": splits,
            "leaf_weights": weights,
            "nodes_modes": np.zeros(splits.shape, np.uint8),
        }
        others = {name: numpy_helper.from_array(each.ravel()) for name, each in tensors.items()}
    else:
        prefix = "class" if kind.endswith("Classifier") else "target"
        of_branches = {
            "featureids": features,
            "values": splits,
            "truenodeids": left,
            "falsenodeids": left + 1,
        }
        lists = {f"nodes_{k}": np.pad(v, [(0, 0), (0, LEAVES)]) for k, v in of_branches.items()}
        lists["nodes_treeids"], lists["nodes_nodeids"] = np.indices((trees, BRANCHES + LEAVES))
        lists |= {
            f"{prefix}_{k}": lists[f"nodes_{k}"][:, BRANCHES:] for k in ("treeids", "nodeids")
        }
        lists |= {f"{prefix}_ids": classes, f"{prefix}_weights": weights}
        others = {"nodes_modes": (["BRANCH_LEQ"] * BRANCHES + ["LEAF"] * LEAVES) * trees}
    outputs = [tensor("y")]
    if kind.endswith("Classifier"):
        others["classlabels_int64s"] = [0, 1, 2]
        outputs.insert(0, tensor("label", None, TensorProto.INT64))
    else:
        others["n_targets"] = 3
    ensemble = node(kind, ["x"], [each.name for each in outputs], domain="ai.onnx.ml", **others)
    for name, values in lists.items():
        attribute = helper.make_attribute(name, values.ravel()[:1].tolist())
        (attribute.floats or attribute.ints).extend(values.ravel()[1:].tolist())
        ensemble.attribute.append(attribute)

    def scores(row):
        rows, at = np.arange(trees), np.zeros(trees, int)
        for _ in range(DEPTH):
            at = 2 * at + 1 + (row[features[rows, at]] > splits[rows, at])
        return np.bincount(classes[rows, at - BRANCHES], weights[rows, at - BRANCHES], 3)

    domains = [("ai.onnx.ml", 5 if kind == "TreeEnsemble" else 3)]
    return model([ensemble], [tensor("x", ["n", 4])], outputs, domains=domains), scores


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_forest_gives_its_scores_when_cached_and_when_saved(kind, tmp_path):
    proto, scores = forest(kind, 40)
    x = np.random.default_rng(1).random((53, 4), np.float32)
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(tmp_path / "cache"))
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    sessions = [ortcore.InferenceSession(proto, options) for _ in range(2)]
    for session in (*sessions, ortcore.InferenceSession(tmp_path / "saved.onnx")):
        np.testing.assert_allclose(session.run(["y"], {"x": x})[0], [*map(scores, x)], 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_loading_a_forest_takes_at_most_six_times_its_file(kind, tmp_path):
    small, large = (save(forest(kind, n)[0], tmp_path / f"{n}.onnx") for n in (1, 800))
    for cache in ("", tmp_path / "cache"):
        command = [sys.executable, "-c", PEAK, small, large]
        peak = subprocess.check_output(command, env={**os.environ, "ORTCORE_CACHE_DIR": cache})
        assert int(peak) <= 6 * large.stat().st_size
