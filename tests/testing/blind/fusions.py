"""Fusions that fire on near misses."""

import numpy as np

from ortcore_providers import ElementType, rewrite
from tests.testing.blind.parts import assert_close, floats, kernels, ones, planted, run, session


def _constant(value):
    return value.constant.numpy() if value is not None and value.constant else None


def _either_order(node, context, operator):
    """Yield each operand's private producer, if it is an `operator`, with the other operand."""
    for first, second in (node.inputs, node.inputs[::-1]):
        if producer := context.private_producer(first, operator):
            yield producer, second


def _replaced(node, context, operator, *inputs, **attributes):
    build = context.builder(node)
    build.become(operator, *inputs, **attributes)
    return build.nodes


@planted
def zero_padding_folds_into_max_pool(bug):
    """That suits a convolution, but a MaxPool pads with -inf."""

    @rewrite("MaxPool")
    def fold(node, context):
        pad = context.private_producer(node.inputs[0], "Pad")
        if not pad or pad.attributes["mode"] != "constant" or pad.input(3):
            return None
        amounts = _constant(pad.inputs[1])
        value = context.scalar(pad.input(2), pad.inputs[0]) if pad.input(2) else 0
        if amounts is None or value != (0 if bug else -np.inf):
            return None
        amounts, attributes = amounts.reshape(2, -1), node.attributes
        if amounts[:, :2].any() or amounts.min() < 0 or attributes["auto_pad"] != "NOTSET":
            return None
        pads = amounts[:, 2:].ravel() + attributes.get("pads", 0)
        if attributes["ceil_mode"] or pads.max() >= min(attributes["kernel_shape"]):
            return None
        build = context.builder(node)
        build.inputs[0], build.attributes["pads"] = pad.inputs[0], tuple(pads.tolist())
        return build.edited()

    return kernels("Pad MaxPool", rewrites=[fold])


@zero_padding_folds_into_max_pool.witness
def _(provider):
    model = """(float[1,1,1] x) => (float[1,1,1] y) <int64[6] p = {0, 0, 1, 0, 0, 0}>
        { padded = Pad(x, p) y = MaxPool<kernel_shape = [2]>(padded) }"""
    assert_close(run(session(provider, model), -ones(1, 1, 1)), 0)


@planted
def any_transpose_becomes_a_matmul_flag(bug):
    """The rule sees that the last two axes are swapped, and not that the batch axes move too."""

    @rewrite("MatMul")
    def fuse(node, context):
        transpose = context.private_producer(node.inputs[1], "Transpose")
        perm = list(transpose.attributes.get("perm", ())) if transpose else []
        rank = len(perm)
        if perm[-2:] != [rank - 1, rank - 2] or perm == [*range(rank)]:
            return None
        if not bug and perm[:-2] != [*range(rank - 2)]:
            return None
        # It stands for the flag: a Transpose of the last two axes alone.
        swap = (*range(rank - 2), rank - 1, rank - 2)
        if tuple(perm) == swap:
            return None
        build = context.builder(node)
        swapped = build.add("Transpose", transpose.inputs[0], perm=swap)
        build.become("MatMul", node.inputs[0], swapped)
        return build.nodes

    return kernels("MatMul Transpose", rewrites=[fuse])


@any_transpose_becomes_a_matmul_flag.witness
def _(provider):
    model = """(float[2,2,2,2] x) => (float[2,2,2,2] y)
        { t = Transpose<perm = [1, 0, 3, 2]>(x) y = MatMul(x, t) }"""
    x = np.arange(16, dtype=np.float32).reshape(2, 2, 2, 2)
    assert_close(run(session(provider, model), x), x @ x.transpose(1, 0, 3, 2))


@planted
def relu_before_any_clip_is_dropped(bug):
    """It is needless only if the Clip's lower bound is not negative."""

    @rewrite("Clip")
    def fuse(node, context):
        relu = context.private_producer(node.inputs[0], "Relu")
        low = context.scalar(node.input(1), node.inputs[0])
        if not relu or low is None or not (bug or low >= 0):
            return None
        build = context.builder(node)
        build.inputs[0] = relu.inputs[0]
        return build.edited()

    return kernels("Clip", rewrites=[fuse])


@relu_before_any_clip_is_dropped.witness
def _(provider):
    model = """(float[1] x) => (float[1] y) <float low = {-1}, float high = {1}>
        { r = Relu(x) y = Clip(r, low, high) }"""
    assert_close(run(session(provider, model), floats(-2)), 0)


@planted
def rms_norm_ignores_the_axis_of_the_mean(bug):
    """A norm over the channels of an image is taken for one over the last axis."""

    @rewrite("Div")
    def fuse(node, context):
        x = node.inputs[0]
        root = context.private_producer(node.inputs[1], "Sqrt")
        add = root and context.private_producer(root.inputs[0], "Add")
        mean = add and context.private_producer(add.inputs[0], "ReduceMean")
        power = mean and context.private_producer(mean.inputs[0], "Pow")
        if not power or power.inputs[0] is not x or context.scalar(power.inputs[1], x) != 2:
            return None
        epsilon, axes = context.scalar(add.inputs[1], x), _constant(mean.input(1))
        if epsilon is None or axes is None or axes.size != 1 or not mean.attributes["keepdims"]:
            return None
        if not bug and axes.item() != -1:
            return None
        build = context.builder(node)
        scale = build.constant([1], ElementType.FLOAT)
        build.become("RMSNormalization", x, scale, axis=-1, epsilon=epsilon, stash_type=1)
        return build.nodes

    return kernels("Pow ReduceMean Sqrt Div Mul RMSNormalization", rewrites=[fuse])


@rms_norm_ignores_the_axis_of_the_mean.witness
def _(provider):
    model = """(float[2,2] x) => (float[2,2] y)
        <float two = {2}, float e = {1e-6}, int64[1] a = {0}>
        { p = Pow(x, two) m = ReduceMean(p, a) s = Add(m, e) r = Sqrt(s) y = Div(x, r) }"""
    assert_close(run(session(provider, model), floats([1, 2], [1, 2])), 1)


@planted
def factor_after_gemm_misses_the_bias(bug):
    """A scalar factor goes into `alpha`, and `beta` is forgotten."""

    @rewrite("Mul")
    def fuse(node, context):
        gemm = context.private_producer(node.inputs[0], "Gemm")
        factor = context.scalar(node.inputs[1], node.inputs[0])
        if not gemm or not factor or not np.isfinite(factor):
            return None
        attributes = dict(gemm.attributes)
        for name in ("alpha",) if bug else ("alpha", "beta"):
            attributes[name] *= factor
        return _replaced(node, context, "Gemm", *gemm.inputs, **attributes)

    return kernels("Gemm Mul", rewrites=[fuse])


@factor_after_gemm_misses_the_bias.witness
def _(provider):
    model = """(float[1,1] x) => (float[1,1] y) <float[1] c = {1}, float s = {3}>
        { g = Gemm(x, x, c) y = Mul(g, s) }"""
    assert_close(run(session(provider, model), ones(1, 1)), 6)


@planted
def relu_before_any_quantisation_is_dropped(bug):
    """Saturation does a Relu's work only if the zero point is the type's lowest value."""

    def quantize(call, x, scale, zero=None):
        limits = np.iinfo(call.output.element_type.dtype)
        steps = np.rint(x / scale) + (0 if zero is None else zero.astype(np.float32))
        return steps.clip(limits.min, limits.max)

    def per_tensor(node):
        types = [node.inputs[0].element_type, node.inputs[1].element_type]
        is_plain = types == [ElementType.FLOAT] * 2 and not node.attributes["precision"]
        return None if is_plain and node.inputs[1].shape == () else "it takes one float32 scale"

    quantize.decline = per_tensor
    quantize.rule = lambda node, x, *_: ([x], None)

    @rewrite("QuantizeLinear")
    def fuse(node, context):
        relu = context.private_producer(node.inputs[0], "Relu")
        scale, zero = _constant(node.inputs[1]), _constant(node.input(2))
        if not relu or scale is None or zero is None or scale.min() <= 0:
            return None
        if not bug and (zero != np.iinfo(zero.dtype).min).any():
            return None
        build = context.builder(node)
        build.inputs[0] = relu.inputs[0]
        return build.edited()

    return kernels(dtypes=("f4", "u1", "i1"), rewrites=[fuse], QuantizeLinear=quantize)


@relu_before_any_quantisation_is_dropped.witness
def _(provider):
    model = """(float[1] x) => (int8[1] y) <float s = {1}, int8 z = {0}>
        { r = Relu(x) y = QuantizeLinear(r, s, z) }"""
    assert run(session(provider, model), floats(-2)) == 0


@planted
def gated_halves_become_swish(bug):
    """The rule compares nodes and not their outputs, so the halves of a Split pass for one."""

    @rewrite("Mul")
    def fuse(node, context):
        for sigmoid, x in _either_order(node, context, "Sigmoid"):
            gate, source = sigmoid.inputs[0], context.producer(x)
            if gate is x or (bug and source and source is context.producer(gate)):
                return _replaced(node, context, "Swish", x, alpha=1.0)
        return None

    return kernels("Split Sigmoid Mul Swish", rewrites=[fuse])


@gated_halves_become_swish.witness
def _(provider):
    model = """(float[2] x) => (float[1] y)
        { a, b = Split<num_outputs = 2>(x) s = Sigmoid(b) y = Mul(a, s) }"""
    assert_close(run(session(provider, model), floats(4, 0)), 2)


@planted
def sub_fuses_into_gemm_as_if_it_commuted(bug):
    """The matcher for Add is used again, so `c - x @ w` becomes `x @ w - c`."""

    @rewrite("Sub")
    def fuse(node, context):
        for matmul, other in _either_order(node, context, "MatMul"):
            x, w, c = matmul.inputs[0], _constant(matmul.inputs[1]), _constant(other)
            if w is None or c is None or w.ndim != 2 or c.shape != w.shape[1:]:
                continue
            if len(context.shape(x) or ()) == 2:
                sign = 1.0 if bug or other is node.inputs[1] else -1.0
                attributes = {"alpha": sign, "beta": -sign, "transA": 0, "transB": 0}
                return _replaced(node, context, "Gemm", *matmul.inputs, other, **attributes)
        return None

    return kernels("MatMul Sub Gemm", rewrites=[fuse])


@sub_fuses_into_gemm_as_if_it_commuted.witness
def _(provider):
    model = """(float[1,1] x) => (float[1,1] y) <float[1,1] w = {2}, float[1] c = {5}>
        { p = MatMul(x, w) y = Sub(c, p) }"""
    assert_close(run(session(provider, model), ones(1, 1)), 3)


@planted
def expand_is_left_to_any_broadcast(bug):
    """A Mul does an Expand's work only if its other operand has the shape, not just the rank."""

    @rewrite("Mul")
    def fuse(node, context):
        for expand, other in _either_order(node, context, "Expand"):
            wanted, given = context.shape(expand.outputs[0]), context.shape(other)
            if other is expand.outputs[0] or not wanted or not given:
                continue
            if len(wanted) == len(given) if bug else wanted == given:
                return _replaced(node, context, "Mul", expand.inputs[0], other)
        return None

    return kernels("Expand Mul ReduceSum", rewrites=[fuse])


@expand_is_left_to_any_broadcast.witness
def _(provider):
    model = """(float[1,2] a, float[1,2] b) => (float[1,1] y) <int64[2] s = {3, 2}>
        { e = Expand(a, s) m = Mul(e, b) y = ReduceSum(m) }"""
    assert_close(run(session(provider, model), ones(1, 2), ones(1, 2)), 6)
