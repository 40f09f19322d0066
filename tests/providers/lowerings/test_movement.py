"""The lowerings of views, and of operators that move elements."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.support.lowerings import check_lowered, run_lowered, why_not_lowered
from tests.support.models import ramp


@pytest.mark.parametrize("constant", [[], [1]])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_be_negative_or_longer_than_the_axis(mode, constant):
    x, pads = ramp(1, 3, 4), np.array([2, 7, -1, 0, 1, 5])
    want = np.pad(x[..., 1:], [(2, 0), (7, 1), (0, 5)], mode)
    check_lowered("Pad", x, pads, mode=mode, constant=constant, want=want)


@pytest.mark.parametrize("batch", [0, 2])
def test_symbolic_and_empty_shapes(batch):
    x = ramp(batch, 4, 2, 6)
    check_lowered("Tile", x, np.array([2, 1, 0, 3]), want=np.tile(x, [2, 1, 0, 3]))
    check_lowered("Split", x, axis=1, num_outputs=2, outputs=2, want=[x[:, :2], x[:, 2:]])
    check_lowered("Trilu", x, np.array(2**63 - 1), upper=0, want=x)
    check_lowered("Unsqueeze", x, [-1, 1], constant=[1], want=x[:, None, ..., None])
    check_lowered("Squeeze", x[:, :1], [1], constant=[1], want=x[:, 0])
    check_lowered("Flatten", x, axis=-1, want=x.reshape(batch * 8, 6))
    check_lowered("Size", x, want=np.array(x.size))
    indices = -ramp(batch, 4, 2, 3, dtype=np.int64) % 12 - 6
    check_lowered("GatherElements", x, indices, axis=3, want=np.take_along_axis(x, indices, 3))
    pairs = np.tile([[-1, 0], [2, 1]], (batch, 1, 1))
    check_lowered("GatherND", x, pairs, batch_dims=1, shapes=["fixed"], want=x[:, [3, 2], [0, 1]])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks(mode):
    check_lowered("DepthToSpace", ramp(2, 8, 2, 3), blocksize=2, mode=mode)
    check_lowered("SpaceToDepth", ramp(2, 3, 4, 6), blocksize=2, mode=mode)


@pytest.mark.parametrize(
    ("operator", "operand", "settings"),
    [
        ("GatherElements", [[3]], {"axis": 1}),
        ("GatherND", [[0, 3]], {}),
        ("Split", [1, 1], {"axis": 1, "outputs": 2}),
    ],
)
def test_a_wrong_operand_is_an_error_and_not_another_element(operator, operand, settings):
    with pytest.raises(InvalidArgument):
        run_lowered(operator, ramp(2, 3), np.array(operand), **settings)


def test_an_unknown_rank_declines():
    assert "rank of 'x0' is unknown" in why_not_lowered("Flatten", ramp(2, 3), shapes="unknown")


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        ("Split", [ramp(3, 4), np.int64([5, -1])], {"axis": 1, "outputs": 2}),
        ("Pad", [ramp(3, 4), np.int64([0, -5, 0, 0])], {}),
        ("Pad", [ramp(3, 4), np.int64([0, -3, 0, -3])], {"constant": [1]}),
        ("LayerNormalization", [ramp(3, 1), ramp(4)], {"constant": [1]}),
        ("Gemm", [ramp(1, 4), ramp(4, 3), ramp(3, 3)], {}),
    ],
)
def test_operands_that_the_primitives_would_forgive_are_refused(op_type, inputs, settings):
    with pytest.raises(InvalidArgument, match=f"lowered from {op_type} node 'tested'"):
        run_lowered(op_type, *inputs, shapes="symbolic", **settings)
