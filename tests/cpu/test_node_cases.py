"""ONNX's own node tests, for every operator that is in the CPU provider's table."""

import warnings
from fnmatch import fnmatch

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import ortcore
from ortcore_cpu._table import load_table
from tests.support.cpu import cpu_session

# Cases whose expected values cannot be met, each with the reason.
KNOWN_MISSES = {
    "test_logsoftmax_small_log_probability_*_expanded*": "the graph rounds 1 + tiny before its Log",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it has no pads, yet counts what lies past the input; PyTorch and onnxruntime do not"
    ),
}


def operators(graph):
    for node in graph.node:
        yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def as_data(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_data(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic) else value


def compare(got, want, case):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            compare(*pair, case)
    elif not isinstance(want, np.ndarray):
        assert got == want
    elif want.dtype.kind in "OU":
        assert got.tolist() == want.tolist()
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
            return
        # The expected values were rounded at every step, where ours are rounded once.
        rtol = {"bfloat16": 2**-6, "float16": 2**-9}.get(want.dtype.name, 0)
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(
            got.astype(wide), want.astype(wide), max(rtol, case.rtol), case.atol
        )


def run_case(case):
    session = cpu_session(case.model)
    for inputs, outputs in case.data_sets:
        names = [info.name for info in case.model.graph.input]
        feed = dict(zip(names, map(as_data, inputs), strict=False))
        compare(session.run(None, feed), as_data(list(outputs)), case)


def test_the_cpu_gets_right_every_case_that_it_takes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    known = {"Constant", *load_table().entries}
    misses, passes = {}, 0
    for case in cases:
        if "bernoulli" in case.name or not known.issuperset(operators(case.model.graph)):
            continue
        try:
            run_case(case)
            passes += 1
        except ortcore.errors.NotImplemented:
            continue
        except (AssertionError, ortcore.OrtError) as error:
            misses[case.name] = " ".join(str(error).split())[:300]
    unexpected = [
        f"{name}: {why}"
        for name, why in misses.items()
        if not any(fnmatch(name, pattern) for pattern in KNOWN_MISSES)
    ]
    assert not unexpected, "\n".join(unexpected)
    assert all(any(fnmatch(name, pattern) for name in misses) for pattern in KNOWN_MISSES)
    assert passes > 900
