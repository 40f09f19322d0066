"""Quantising at run time must not turn NaN or infinity into ordinary numbers."""

import numpy as np
import pytest

import ortcore
from tests.support.text_models import parse

QUANTIZE = "q, scale, zero = DynamicQuantizeLinear(x)"
CHAIN = f"""{QUANTIZE}  sums = MatMulInteger(q, w, zero)  real = Cast<to=1>(sums)
    both = Mul(scale, w_scale)"""
CPU, REFERENCE = "CPUExecutionProvider", "ReferenceExecutionProvider"


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("provider", "nodes"),
    [
        (REFERENCE, f"{QUANTIZE}  y = DequantizeLinear(q, scale, zero)"),
        (CPU, f"{QUANTIZE}  y = DequantizeLinear(q, scale, zero)"),
        (CPU, f"{CHAIN}  y = Mul(real, both)"),
        (CPU, f"{CHAIN}  p = Mul(real, both)  y = Relu(p)"),
        (CPU, "y = com.microsoft.DynamicQuantizeMatMul(x, w, w_scale)"),
    ],
    ids=["reference", "alone", "fused", "fused with Relu", "DynamicQuantizeMatMul"],
)
def test_a_value_that_is_not_finite_shows_in_the_result(provider, nodes, bad):
    weights = {"w": np.ones((35, 8), np.int8), "w_scale": np.array(0.5, np.float32)}
    proto = parse(f"g (float[n, 35] x) => (float[] y) {{ {nodes} }}", **weights)
    session = ortcore.InferenceSession(proto, providers=[provider])
    # In the vectors, in the tail, and in another thread's share.
    for rows, place in [(1, 0), (1, 17), (1, 34), (1, slice(None)), (4000, 100000)]:
        x = np.ones((rows, 35), np.float32)
        x.ravel()[place] = bad
        assert not np.isfinite(session.run(None, {"x": x})[0]).any()
