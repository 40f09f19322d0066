"""Kernels that know only what ONNX allows are never given anything else."""

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortcore
from ortcore_providers import Device, InvalidArgument, KernelBackend, KernelTable, Provider
from tests.support.models import ramp

KERNELS = KernelTable()


@KERNELS.kernel("Concat")
def concat(call, *parts):
    np.concatenate([part.numpy() for part in parts], call.geometry, out=call.output.numpy())


@KERNELS.kernel("PRelu")
def prelu(call, x, slope):
    x = x.numpy()
    call.output.numpy().flat[: x.size] = np.where(x < 0, x * slope.numpy(), x).flat[: x.size]


@KERNELS.kernel("AveragePool")
@KERNELS.kernel("LpPool", prepare=lambda backend, node, context: node.attributes["kernel_shape"])
def pool(call, x):
    (size,), (stride,) = call.prepared or call.attributes["kernel_shape"], call.geometry.strides
    for i in range(call.output.shape[2]):
        call.output.numpy()[..., i] = x.numpy()[..., i * stride : i * stride + size].sum(-1) / size


@KERNELS.kernel("Resize")
def resize(call, x):
    call.output.numpy()[...] = np.nan


@KERNELS.kernel("OneHot", dtypes=["float32", "int64"])
def one_hot(call, indices, depth, values):
    is_hot = indices.numpy()[..., None] == np.arange(depth.item())
    call.output.numpy()[...] = values.numpy()[is_hot.astype(int)]


class Strict(Provider, Device):
    name = "StrictExecutionProvider"
    contract_version = 1

    def devices(self):
        return [self]

    def open(self, options):
        return KernelBackend(KERNELS)


def run(signature, body, opset=19, **feed):
    """Return the result, and whether the kernels computed it."""
    manager = ortcore.SessionManager()
    manager.register(Strict())
    text = f'<ir_version: 9, opset_import: ["": {opset}]> g ({signature}) => (y) {{ {body} }}'
    session = ortcore.InferenceSession(
        onnx.parser.parse_model(text), None, [Strict.name], manager=manager
    )
    providers = {node.provider for node in session.explain().nodes}
    return session.run(None, feed)[0], Strict.name in providers


def test_a_placeholder_reaches_concat_with_the_other_parts_sizes():
    x = ramp(2, 3)
    y, ours = run("float[a, b] p, float[c, d] x", "y = Concat<axis=-1>(p, x, p)", p=ramp(7, 0), x=x)
    assert ours
    assert_array_equal(y, x)


def test_a_wide_pool_window_is_cut_in_the_attributes_too():
    x = ramp(1, 2, 3) + 5
    y, ours = run("float[1, 2, n] x", "y = AveragePool<kernel_shape=[4], strides=[2]>(x)", x=x)
    assert ours
    assert_allclose(y, x.mean(-1, keepdims=True))


def test_a_kernel_prepared_for_a_wider_window_is_not_run():
    with pytest.raises(InvalidArgument, match="prepared for a window"):
        run("float[1, 2, n] x", "y = LpPool<kernel_shape=[4], strides=[2]>(x)", x=ramp(1, 2, 3))


def test_a_slope_that_stretches_its_input_never_reaches_prelu():
    feed = {"x": np.float32([[-1, 2]]), "s": np.float32([[3], [4]])}
    y, ours = run("float[1, 2] x, float[2, 1] s", "y = PRelu(x, s)", **feed)
    assert not ours
    assert y.tolist() == [[-3, 2], [-4, 2]]
    y, ours = run("float[1, 2] x", "y = PRelu(x, x)", x=feed["x"])
    assert ours
    assert y.tolist() == [[1, 2]]
    with pytest.raises(InvalidArgument, match="the slope"):
        run("float[n, 2] x, float[2, 1] s", "y = PRelu(x, s)", **feed)


def test_a_withdrawn_resize_mode_is_left_to_the_cpu():
    body = """
        r = Constant<value=float[0] {}>() s = Constant<value=float[2] {1, 2}>()
        y = Resize<mode="linear", coordinate_transformation_mode="tf_half_pixel_for_nn">(x, r, s)
    """
    y, ours = run("float[1, 2] x", body, 11, x=np.float32([[0, 4]]))
    assert not ours
    assert y.tolist() == [[1, 3, 4, 4]]


def test_an_input_that_a_standard_rule_reads_reaches_the_kernel_as_an_array():
    feed = {"i": np.array([2, 0]), "n": np.array(3), "v": np.float32([5, 7])}
    y, claimed = run("int64[2] i, int64 n, float[2] v", "y = OneHot(i, n, v)", **feed)
    assert claimed
    assert_array_equal(y, np.float32([[5, 5, 7], [7, 5, 5]]), strict=True)
