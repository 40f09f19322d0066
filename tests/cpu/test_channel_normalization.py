"""BatchNormalization, InstanceNormalization and GroupNormalization against float64 NumPy."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import FLOATS, assert_close, cpu_session, run_operator, sample
from tests.support.models import model, node, tensor
from tests.support.steps import step_names
from tests.support.windows import run_channels_last

SHAPES = [(2, 6, 5), (3, 6, 1, 1), (2, 42, 31, 23), (1, 6, 90, 70), (0, 6, 3), (2, 6, 0)]


def parameters(count, channels, dtype=np.float32):
    return [abs(sample(channels, dtype, seed)) for seed in range(1, count + 1)]


def normalized(x, scale, bias, mean, variance):
    scale, bias, mean, variance = (
        v.astype(np.float64).reshape(v.shape + (1,) * (x.ndim - 2))
        for v in (scale, bias, mean, variance)
    )
    return (x.astype(np.float64) - mean) / np.sqrt(variance + 0.25) * scale + bias


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("run", [run_operator, run_channels_last])
def test_batch_normalization(shape, run):
    x, others = sample(shape), parameters(4, shape[1])
    got = run("BatchNormalization", x, *others, epsilon=0.25)
    assert_close(got, normalized(x, *others), np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(7,), (7, 3)])
def test_batch_normalization_of_low_rank_and_mixed_types(shape, dtype):
    x, others = sample(shape, dtype), parameters(4, 3 if len(shape) > 1 else 1)
    got = run_operator("BatchNormalization", x, *others, epsilon=0.25)
    assert_close(got, normalized(x, *others), dtype)


def test_training_uses_and_updates_the_statistics():
    x, (scale, bias, mean, variance) = sample((4, 3, 5)), parameters(4, 3)
    settings = {"epsilon": 0.25, "momentum": 0.75, "training_mode": 1, "outputs": 3}
    got = run_operator("BatchNormalization", x, scale, bias, mean, variance, **settings)
    assert_close(got[0], normalized(x, scale, bias, x.mean((0, 2)), x.var((0, 2))), np.float32)
    assert_close(got[1], 0.75 * mean + 0.25 * x.mean((0, 2)))
    assert_close(got[2], 0.75 * variance + 0.25 * x.var((0, 2)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("groups", [None, 1, 3])
@pytest.mark.parametrize(
    ("run", "dtype"),
    [(run_operator, np.float32), (run_channels_last, np.float32), (run_operator, np.float64)],
)
def test_groups_and_instances_far_from_zero(shape, groups, run, dtype):
    x, (scale, bias) = sample(shape, dtype) + dtype(100), parameters(2, shape[1], dtype)
    if groups:
        got = run("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=0.25)
    else:
        got = run("InstanceNormalization", x, scale, bias, epsilon=0.25)

    want = x
    if x.size:
        grouped = x.astype(np.float64).reshape(len(x), groups or shape[1], -1)
        moments = np.repeat([grouped.mean(2), grouped.var(2)], shape[1] // grouped.shape[1], 2)
        want = normalized(x, scale, bias, *moments)
    # The mean is rounded at a hundred times the spread, and float64 has no wider type to sum in.
    assert_close(got, want, dtype, ulps=500 if dtype is np.float32 else 5000)


def test_bad_operands_are_refused():
    x = sample((1, 6, 2))
    with pytest.raises(ortcore.OrtError, match=r"shape \[5\] where \[6\]"):
        run_operator("BatchNormalization", x, *parameters(4, 5))
    with pytest.raises(ortcore.OrtError, match="cannot form 4 groups"):
        run_operator("GroupNormalization", x, *parameters(2, 6), num_groups=4)
    with pytest.raises(ortcore.OrtError, match="num_groups"):
        run_operator("GroupNormalization", x, *parameters(2, 6), num_groups=0)


@pytest.mark.parametrize(
    ("changes", "fuses"),
    [
        ({}, True),
        ({"scale": sample((1, 6, 1, 1))}, True),
        ({"scale": sample((6, 1))}, False),
        ({"bias": sample((1, 1, 6, 1, 1))}, False),
        ({"ones": np.float32([1, 2, 1])}, False),
        ({"zeros": np.float32([0, 0, 1])}, False),
        ({"groups": np.int64([1, 3, -1])}, False),
    ],
)
def test_pytorchs_export_of_group_normalization_is_one_step(changes, fuses):
    w = {"groups": np.int64([0, 3, -1]), "ones": np.ones(3, "f"), "zeros": np.zeros(3, "f")}
    w |= {"scale": sample((6, 1, 1), seed=1), "bias": sample((6, 1, 1), seed=2), **changes}
    nodes = [
        node("Reshape", ["x", "groups"], ["split"]),
        node("InstanceNormalization", ["split", "ones", "zeros"], ["unit"], epsilon=0.25),
        node("Shape", ["x"], ["shape"]),
        node("Reshape", ["unit", "shape"], ["merged"]),
        node("Mul", ["merged", "scale"], ["scaled"]),
        node("Add", ["scaled", "bias"], ["shifted"]),
        node("Relu", ["shifted"], ["y"]),
    ]
    proto = model(nodes, [tensor("x", ["batch", 6, 6, "width"])], [tensor("y")], **w)
    x = sample((2, 6, 6, 5))

    (y,) = cpu_session(proto).run(None, {"x": x})

    split = x.astype(np.float64).reshape(w["groups"][0] or 2, 3, -1)
    moments = split.mean(2, keepdims=True), split.var(2, keepdims=True)
    unit = (split - moments[0]) / np.sqrt(moments[1] + 0.25)
    merged = (unit * w["ones"][:, None] + w["zeros"][:, None]).reshape(x.shape)
    assert_close(y, np.maximum(merged * w["scale"] + w["bias"], 0), np.float32)
    assert (step_names(proto) == ["GroupNormalization"]) == fuses


@pytest.mark.parametrize(
    ("merged", "outputs"),
    [
        pytest.param([2, 6, 5, 4], ["y"], id="merged into another shape"),
        pytest.param([2, 6, 4, 5], ["y", "unit"], id="the normalised groups are needed"),
        pytest.param([2, 6, 4, 5], ["y", "split"], id="the groups are needed"),
        pytest.param([2, 6, 4, 5], ["y", "scaled"], id="the product is needed"),
    ],
)
def test_near_misses_of_pytorchs_export_are_left_alone(merged, outputs):
    x, (scale, bias) = sample((2, 6, 4, 5)), parameters(2, 6)
    w = {"groups": np.int64([0, 3, -1]), "ones": np.ones(3, "f"), "zeros": np.zeros(3, "f")}
    w |= {"shape": np.int64(merged), "scale": scale[:, None, None], "bias": bias[:, None, None]}
    nodes = [
        node("Reshape", ["x", "groups"], ["split"]),
        node("InstanceNormalization", ["split", "ones", "zeros"], ["unit"], epsilon=0.25),
        node("Reshape", ["unit", "shape"], ["merged"]),
        node("Mul", ["merged", "scale"], ["scaled"]),
        node("Add", ["scaled", "bias"], ["y"]),
    ]
    proto = model(nodes, [tensor("x", x.shape)], list(map(tensor, outputs)), **w)

    results = cpu_session(proto).run(None, {"x": x})

    split = x.astype(np.float64).reshape(2, 3, -1)
    unit = (split - split.mean(2, keepdims=True)) / np.sqrt(split.var(2, keepdims=True) + 0.25)
    scaled = unit.reshape(merged) * w["scale"]
    wanted = {"split": split, "unit": unit, "scaled": scaled, "y": scaled + w["bias"]}
    for name, got in zip(outputs, results, strict=True):
        assert_close(got, wanted[name], np.float32)


def test_instance_normalization_absorbs_a_scale_and_a_bias():
    nodes = [
        node("InstanceNormalization", ["x", "ones", "zeros"], ["unit"], epsilon=0.25),
        node("Mul", ["unit", "scale"], ["scaled"]),
        node("Add", ["scaled", "bias"], ["y"]),
    ]
    x, (scale, bias) = sample((1, 6, 9)), parameters(2, 6)
    w = {"ones": np.ones(6, "f"), "zeros": np.zeros(6, "f")}
    w |= {"scale": scale[:, None], "bias": bias[:, None]}
    proto = model(nodes, [tensor("x", [1, 6, "length"])], [tensor("y")], **w)

    (y,) = cpu_session(proto).run(None, {"x": x})

    assert_close(y, normalized(x, scale, bias, x[0].mean(1), x[0].var(1)), np.float32)
    assert step_names(proto) == ["GroupNormalization"]
