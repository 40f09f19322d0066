"""ONNX's node tests, loaded and written back, on onnxruntime.

With ORTCORE_EVERY_OPSET=1, each case is tried at every opset instead of at two.
"""

import os
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi import onnxruntime_pybind11_state as state

from ortcore._simplify import simplify
from ortcore.errors import InvalidArgument
from ortcore_providers import to_onnx
from tests.support.exports import check_valid, opset_of
from tests.support.graphs import load, run_onnxruntime
from tests.test_node_suite import as_data, compare

pytestmark = pytest.mark.slow

OPSETS = range(7, 29)
RANDOM = ("bernoulli", "training_dropout")
REFUSALS = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented)


@pytest.fixture(scope="module")
def runnable():
    """Each deterministic case that onnxruntime runs, with its feed and onnxruntime's results."""
    found = []
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        if any(word in case.name for word in RANDOM):
            continue
        names = [info.name for info in case.model.graph.input]
        feed = dict(zip(names, map(as_data, case.data_sets[0][0]), strict=False))
        try:
            found.append((case, feed, run_onnxruntime(case.model, feed)))
        except (*REFUSALS, state.RuntimeException, RuntimeError):
            continue
    assert len(found) > 1300
    return found


def with_constants(proto, feed):
    """Return the model with only its first input left, as an older opset may need."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    fixed = [name for name, data in list(feed.items())[1:] if isinstance(data, np.ndarray)]
    copy.graph.initializer.extend(numpy_helper.from_array(feed[name], name) for name in fixed)
    for info in [info for info in copy.graph.input if info.name in fixed]:
        copy.graph.input.remove(info)
    return copy, {name: data for name, data in feed.items() if name not in fixed}


def test_onnxruntime_runs_every_case_at_its_own_opset_with_the_same_results(runnable):
    faults = []
    for case, feed, wanted in runnable:
        try:
            written = to_onnx(simplify(load(case.model)).graph)
            if own := opset_of(case.model):
                assert opset_of(written) == max(own, 7)
            check_valid(written)
            compare(run_onnxruntime(written, feed), wanted, case)
        except Exception as error:
            faults.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)


def test_other_opsets_give_the_same_results_or_are_refused(runnable):
    faults, compared = [], 0
    for case, feed, wanted in runnable:
        if "expanded" in case.name:
            continue
        proto, feed = with_constants(case.model, feed)
        graph = load(proto).graph
        every = os.environ.get("ORTCORE_EVERY_OPSET")
        for opset in OPSETS if every else random.Random(case.name).sample(OPSETS, 2):
            try:
                written = to_onnx(graph, opset=opset)
            except InvalidArgument:
                assert opset < (opset_of(proto) or 7), case.name
                continue
            try:
                assert opset_of(written) == opset
                check_valid(written)
                results = run_onnxruntime(written, feed)
                try:
                    compare(results, wanted, case)
                except AssertionError:  # Its kernels vary by version, so ONNX's values also count.
                    compare(results, as_data(list(case.data_sets[0][1])), case)
                compared += 1
            except state.NotImplemented:
                pass  # onnxruntime has no kernel for that version and type.
            except Exception as error:
                faults.append(f"{case.name} at {opset}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)
    print(f"{len(runnable)} cases gave {compared} comparisons.")
    assert compared > 1200
