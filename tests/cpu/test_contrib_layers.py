"""onnxruntime's fused activations, normalisations and matmuls."""

import itertools
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import ortcore
from tests.support.contrib import assert_all_close, assert_as_onnxruntime, normal, ours, reseed
from tests.support.cpu import cpu_session
from tests.support.models import minilm_feed, minilm_path, relative_error

setup_function = reseed


@pytest.mark.parametrize(
    ("name", "biased", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_activations(name, biased, attributes):
    assert_as_onnxruntime(name, normal(2, 3, 19), *[normal(19)] * biased, **attributes)


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_normalization(axis):
    x = normal(2, 3, 19)
    inputs = x, normal(*x.shape[axis:])
    assert_as_onnxruntime("SimplifiedLayerNormalization", *inputs, domain="", axis=axis)
    inverse = ours("SimplifiedLayerNormalization", *inputs, domain="", axis=axis, outputs=(0, 1))[1]
    squares = (x * x).mean(tuple(range(3))[axis:], keepdims=True)
    assert_all_close([inverse], [1 / np.sqrt(squares + np.float32(1e-5))])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("skip", [(2, 3, 24), (1, 3, 24), (3, 24)])
@pytest.mark.parametrize(
    ("kind", "vectors"), [("", 1), ("", 3), ("Simplified", 1), ("Simplified", 2)]
)
def test_skip_normalization(kind, vectors, skip, dtype):
    inputs = [normal(2, 3, 24), normal(*skip), *(normal(24) for _ in range(vectors))]
    assert_as_onnxruntime(
        f"Skip{kind}LayerNormalization",
        *(x.astype(dtype) for x in inputs),
        outputs=(0, 3),
        epsilon=0.01,
        tolerance=2e-5 if dtype is np.float32 else 4e-3,
    )


@pytest.mark.parametrize(
    ("segments", "masked", "placed"), list(itertools.product([0, 1], repeat=3))
)
def test_embedding(segments, masked, placed):
    ids = np.int32([[1, 5, 2, 0], [8, 3, 3, 7]])
    assert_as_onnxruntime(
        "EmbedLayerNormalization",
        ids,
        ids % 2 if segments else None,
        normal(9, 12),
        normal(6, 12),
        normal(2, 12) if segments else None,
        normal(12),
        normal(12),
        np.int32([[1, 1, 0, 0], [1, 1, 1, 1]]) if masked else None,
        np.int32([[5, 0, 2, 1]]) if placed else None,
        outputs=(0, 1, 2),
        constant=range(2, 7),
    )


@pytest.mark.parametrize(("inner", "shape"), [(1, (2, 1, 4, 5)), (0, (1, 3, 4, 5))])
def test_bias_softmax(inner, shape):
    x, bias = normal(2, 3, 4, 5), normal(*shape)
    weights = np.exp(x + bias)
    got = ours("BiasSoftmax", x, bias, axis=2, is_inner_broadcast=inner)
    assert_all_close(got, [weights / weights.sum((2, 3), keepdims=True)])


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_fused_matmul(flags):
    def operand(rows, columns, swap, batch):
        x = normal(2, 3, *(rows, columns)[:: -1 if swap else 1])
        return np.ascontiguousarray(x.transpose(2, 0, 1, 3)) if batch else x

    attributes = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
    a, b = operand(4, 5, *flags[:2]), operand(5, 6, *flags[2:])
    assert_as_onnxruntime("FusedMatMul", a, b, alpha=0.3, **attributes)


def test_fused_matmul_with_weights_or_a_vector():
    assert_as_onnxruntime("FusedMatMul", normal(2, 3, 9), normal(40, 9), transB=1, constant=[1])
    assert_as_onnxruntime("FusedMatMul", normal(9), normal(9, 4), transA=1)


@pytest.mark.parametrize(
    ("activation", "attributes"),
    [
        ("Relu", {}),
        ("Softsign", {}),
        ("LeakyRelu", {"activation_alpha": 0.3}),
        ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 0.7}),
    ],
)
def test_fused_gemm(activation, attributes):
    inputs = normal(3, 9), normal(20, 9), normal(20)
    settings = {"transB": 1, "alpha": 0.5, "activation": activation, **attributes}
    assert_as_onnxruntime("FusedGemm", *inputs, constant=[1, 2], **settings)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_convolution(activation, parameters, residual):
    inputs = [normal(2, 4, 7, 6), normal(6, 2, 3, 3), normal(6)] + [normal(2, 6, 4, 6)] * residual
    settings = {"activation": activation, "activation_params": parameters, "group": 2}
    settings |= {"pads": [1] * 4, "strides": [2, 1]}
    assert_as_onnxruntime("FusedConv", *inputs, constant=[1, 2], **settings)


def test_what_is_missing_or_unknown_is_named():
    with pytest.raises(ortcore.OrtError, match="input 2 must be a tensor"):
        ours("SkipLayerNormalization", normal(1, 2, 3), normal(1, 2, 3))
    with pytest.raises(ortcore.OrtError, match="the activation is 'Cube'"):
        ours("FusedGemm", normal(2, 3), normal(3, 2), activation="Cube")


def by_the_session(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def by_the_transformers_tool(source, target):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    optimizer.optimize_model(str(source), "bert", 12, 384, opt_level=0).save_model_to_file(
        str(target)
    )


@pytest.mark.parametrize("optimize", [by_the_session, by_the_transformers_tool])
def test_minilm_as_onnxruntime_optimises_it(optimize, tmp_path):
    source, target = shutil.copy(minilm_path(), tmp_path), tmp_path / "optimised.onnx"
    optimize(source, target)
    assert sum(node.domain == "com.microsoft" for node in onnx.load(target).graph.node) >= 12
    feed, oracle = minilm_feed([21, 9]), onnxruntime.InferenceSession(target)
    feed = {i.name: feed[i.name].astype(i.type[7:-1]) for i in oracle.get_inputs()}
    assert relative_error(cpu_session(target).run(None, feed)[0], oracle.run(None, feed)[0]) < 1e-5


@pytest.mark.parametrize("activation", ["ScaledTanh", "ParametricSoftplus"])
def test_a_fused_gemm_with_a_withdrawn_activation(activation):
    settings = {"activation": activation, "activation_alpha": 2.0, "activation_beta": 0.5}
    assert_as_onnxruntime("FusedGemm", normal(3, 2), normal(2, 4), normal(4), **settings)
