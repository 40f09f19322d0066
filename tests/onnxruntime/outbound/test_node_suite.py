"""ONNX's node tests, through stock onnxruntime, on our providers."""

import warnings

import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from tests.support.in_onnxruntime import CPU, SIMULATED, open_session, registered
from tests.test_node_suite import KNOWN_MISSES, RANDOM, as_data, compare

pytestmark = pytest.mark.bridge

# The simulated device rounds to float16 after each node of these expanded functions, as ONNX
# allows, in either runtime. The expected values are those of the function, rounded once.
TOO_COARSE = {
    SIMULATED: {
        "test_attention_4d_causal_fp16_expanded",
        *(
            f"test_logsoftmax_small_log_probability_float16_axis_{axis}_expanded{version}"
            for axis in (0, 1, -1)
            for version in ("", "_ver18")
        ),
    }
}


def check(case, session):
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        feed = dict(zip(names, map(as_data, inputs), strict=True))
        compare(session.run(None, feed), as_data(list(outputs)), case)


def failure(case, provider, alone=False):
    """Return what went wrong, if anything."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        check(case, open_session(case.model, provider, options=options, alone=alone))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@pytest.fixture(scope="module")
def cases():
    """Those that onnxruntime passes by itself. It cannot load the rest, or be fed their types."""
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases()
    return [
        case
        for case in everything
        if case.name not in KNOWN_MISSES and not any(word in case.name for word in RANDOM)
        if failure(case, None) is None
    ]


@pytest.mark.parametrize(("provider", "share"), [(CPU, 0.95), (SIMULATED, 0.7)])
@pytest.mark.filterwarnings("error::ortcore.errors.FallbackWarning")
def test_every_case_that_onnxruntime_passes_also_passes_with_the_provider(cases, provider, share):
    with registered(provider):
        helped = [case for case in cases if failure(case, provider, alone=True)]
        failures = {
            case.name: why
            for case in helped
            if case.name not in TOO_COARSE.get(provider, ()) and (why := failure(case, provider))
        }
    print(f"{provider} ran {len(cases) - len(helped)} of {len(cases)} cases alone.")
    assert not failures, "\n".join(f"{name}: {why[:700]!r}" for name, why in failures.items())
    assert len(cases) > 800
    assert len(helped) <= (1 - share) * len(cases)
