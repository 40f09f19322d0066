"""ONNX's node tests, through a default session, judged by ONNX's own comparison."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import ortcore
from tests.pytorch.support import torch_session
from tests.support.lowerings import primitives_session
from tests.support.providers import REFERENCE

pytestmark = pytest.mark.slow

RANDOM = ("bernoulli",)

KNOWN_MISSES = {
    **{
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}": (
            "The graph takes Log(1 + tiny), in which the sum rounds to 1. The expected value is "
            "that of the LogSoftmax operator, whose own case passes."
        )
        for dtype in ("float32", "float64")
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    },
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The node has no pads, yet the expected values count ceil_mode's overhang as padding."
    ),
}

# These also miss with only the primitives. The expanded graphs are rounded to float16 after each
# node there, and the DFT's expected values have rounding errors of 2e-7 where the result is 0.
MISSES_BY_ROUNDING = (
    "test_(logsoftmax_small_log_probability_float16.*_expanded|attention_4d_causal_fp16_expanded"
    "|dft_inverse_opset19)"
)

# These pass in a default session, but only because it falls back to the reference provider.
NEED_THE_REFERENCE = {
    **dict.fromkeys(
        [
            *("test_adagrad", "test_adagrad_multiple", "test_adam", "test_adam_multiple"),
            *("test_momentum", "test_momentum_multiple", "test_nesterov_momentum"),
        ],
        "The CPU provider has no kernels for the optimisers of ai.onnx.preview.training.",
    ),
    **{
        f"test_dequantizepacked_{case}": "The CPU provider has no kernel for DequantizePacked."
        for case in ("q4_0", "q5_1", "iq4_nl_float16", "mxfp4", "empty")
    },
}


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
    elif isinstance(want, np.ndarray):
        Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)
    else:
        assert got == want


def run_case(case, open_session=ortcore.InferenceSession):
    """Return whether the CPU ran it without the reference provider."""
    with open_session(case.model) as session:
        for inputs, outputs in case.data_sets:
            names = [info.name for info in case.model.graph.input]
            results = session.run(None, dict(zip(names, map(as_data, inputs), strict=False)))
            compare(results, as_data(list(outputs)), case)
        return REFERENCE not in session.get_providers()


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return [case for case in found if not any(word in case.name for word in RANDOM)]


@pytest.fixture(scope="module")
def outcomes(cases):
    """For each deterministic case: True if the CPU passes alone, False with help, or the error."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for case in cases:
            try:
                found[case.name] = run_case(case)
            except (AssertionError, ortcore.OrtError) as error:
                found[case.name] = " ".join(str(error).split())[:300]
    return found


def test_every_miss_is_known_and_every_known_miss_still_misses(outcomes):
    misses = {name: why for name, why in outcomes.items() if isinstance(why, str)}
    assert [f"{name}: {why}" for name, why in misses.items() if name not in KNOWN_MISSES] == []
    assert misses.keys() == KNOWN_MISSES.keys()


def test_exactly_the_known_cases_need_the_reference_provider(outcomes):
    helped = {name for name, outcome in outcomes.items() if outcome is False}
    alone = list(outcomes.values()).count(True)
    print(f"Of {len(outcomes)} cases, {alone + len(helped)} pass, {alone} without the reference.")
    assert helped == NEED_THE_REFERENCE.keys()


def run_alone(cases, open_session):
    """Return how many cases a provider passes, and the ones that it claims but gets wrong."""
    passed, wrong = 0, []
    for case in cases:
        try:
            passed += run_case(case, open_session)
        except ortcore.errors.NotImplemented:
            pass
        except (AssertionError, ortcore.OrtError):
            if case.name not in KNOWN_MISSES and not re.match(MISSES_BY_ROUNDING, case.name):
                wrong.append(case.name)
    return passed, wrong


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.primitives)])
def test_the_primitives_alone_pass_most_cases_and_decline_the_rest(cases, stride):
    chosen = cases[::stride]
    passed, wrong = run_alone(chosen, primitives_session)
    print(f"Of {len(chosen)} cases, {passed} pass with only the primitives.")
    assert wrong == []
    assert passed >= (0.9 if stride == 1 else 0.8) * len(chosen)


@pytest.mark.pytorch
def test_pytorch_passes_most_cases_with_no_fallback_and_declines_the_rest(cases):
    import torch

    with torch.device("meta"):  # A tensor that is made without naming its device then fails.
        passed, wrong = run_alone(cases, torch_session)
    print(f"Of {len(cases)} cases, {passed} pass on PyTorch with no fallback.")
    # PyTorch's float32 GELU may be 2e-7 off in its negative tail, where these allow 1e-7.
    allowed = "test_geglu(_approximate_none)?(_expanded)?"
    assert [name for name in wrong if not re.fullmatch(allowed, name)] == []
    assert passed >= 0.8 * len(cases)
