"""ONNX's node tests, through stock onnxruntime, on our providers."""

import warnings

import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

import ortcore
from tests.support.in_onnxruntime import CPU, SIMULATED, open_session, registered
from tests.test_node_suite import KNOWN_MISSES, RANDOM, as_data, compare

pytestmark = pytest.mark.bridge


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


def passes_in_ortcore(case, provider):
    """A provider's float16 arithmetic may be too coarse for a case, in either runtime."""
    try:
        with warnings.catch_warnings(action="ignore"):
            check(
                case,
                ortcore.InferenceSession(case.model, providers=[provider.removeprefix("Ortcore")]),
            )
    except AssertionError:
        return False
    return True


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
            if (why := failure(case, provider)) and passes_in_ortcore(case, provider)
        }
    print(f"{provider} ran {len(cases) - len(helped)} of {len(cases)} cases alone.")
    assert not failures, "\n".join(f"{name}: {why[:700]!r}" for name, why in failures.items())
    assert len(cases) > 800
    assert len(helped) <= (1 - share) * len(cases)
