"""The array kit, on what libraries disagree about. `ortcore check` covers ordinary operands.

`make test-arrays` adds PyTorch and JAX to the libraries.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ortcore
from ortcore.errors import Fail, InvalidArgument, OutOfMemory, Unavailable
from ortcore_providers import (
    PRIMITIVES,
    ArenaConfig,
    ArrayBackend,
    ArrayDevice,
    ArrayTable,
    ElementType,
)
from tests.providers.arrays.libraries import Jax, Library, Strict, Torch
from tests.support.models import model, node, ramp, tensor

NAME = Library.name
LIBRARIES = {"strict": (Strict, 0), "no_x64": (Strict, 1), "numpy": (lambda: Library("numpy"), 0)}
if os.getenv("ORTCORE_ARRAY_LIBRARIES") == "all":
    LIBRARIES |= {"torch": (Torch, 0), "jax": (Jax, 0)}
WITHOUT_X64 = ("no_x64", "jax")
INT32 = np.iinfo(np.int32)


class Device:
    def __init__(self, provider, device_id=0, name=""):
        self.name, self.manager = name, ortcore.SessionManager()
        self.manager.register(provider)
        self.request = NAME, {"device_id": device_id}

    def session(self, proto, fallback=False, options=None):
        options = options or ortcore.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
        return ortcore.InferenceSession(proto, options, [self.request], manager=self.manager)

    def apply(self, op_type, *inputs, constant=(), results=None, fallback=False, **attributes):
        """Run one node. The inputs at the positions in `constant` are initializers."""
        arrays = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
        weights = {f"x{index}": arrays[f"x{index}"] for index in constant}
        feed = {name: x for name, x in arrays.items() if name not in weights}
        types = {f"y{index}": t for index, t in enumerate(results or [arrays["x0"].dtype])}
        proto = model(
            [node(op_type, list(arrays), list(types), **attributes)],
            [tensor(name, x.shape, ElementType.of(x.dtype)) for name, x in feed.items()],
            [tensor(name, None, ElementType.of(dtype)) for name, dtype in types.items()],
            **weights,
        )
        outputs = self.session(proto, fallback).run(None, feed)
        return outputs if results and len(results) > 1 else outputs[0]


@pytest.fixture(scope="module", params=LIBRARIES)
def device(request):
    make, device_id = LIBRARIES[request.param]
    return Device(make(), device_id, request.param)


@pytest.fixture
def wide_device(device):
    if device.name in WITHOUT_X64:
        pytest.skip("the device has no 64-bit types")
    return device


def skip_unless_it_sorts(device):
    if device.name == "no_x64":
        pytest.skip("array-api-strict's argsort returns int64, which this device of its refuses")


def equal(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def test_the_kit_has_every_primitive():
    backend = ArrayDevice("numpy").open(None)
    assert set(PRIMITIVES) - set(backend._table.operators) == {"Reshape", "Shape"}


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin"])
def test_an_extreme_keeps_a_nan_in_a_long_axis(device, op_type):
    x = np.ones((2, 4099, 2), np.float32)
    x[1, -9, 1] = np.nan
    got = device.apply(op_type, x, [1], constant=[1], keepdims=0)
    equal(got, np.float32([[1, 1], [1, np.nan]]))


@pytest.mark.parametrize("shape", [(), (1,), (10, 1)])
def test_a_quotient_is_rounded_once_when_the_divisor_is_broadcast(device, shape):
    x = np.random.default_rng(0).random((10, 100), np.float32)
    divisor = np.full(shape, 5 / 255, np.float32)
    equal(device.apply("Div", x, divisor), x / divisor)


def test_int64_is_computed_whole_or_left_to_the_cpu(device):
    x = np.array([1 << 40, -3])
    equal(device.apply("Add", x, x, fallback=True), 2 * x)
    if device.name in WITHOUT_X64:
        with pytest.raises(ortcore.errors.OrtError, match="no int64 arithmetic"):
            device.apply("Add", x, x)


@pytest.mark.parametrize("dtype", [np.float16, np.uint16, np.uint32, np.uint64])
def test_a_type_that_the_library_lacks_falls_back(device, dtype):
    equal(
        device.apply("Mul", *[ramp(3, dtype=dtype)] * 2, fallback=True), np.array([1, 4, 9], dtype)
    )


@pytest.mark.parametrize("constant", [(), (1,)], ids=["fed", "constant"])
@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "ScatterElements"])
def test_an_index_out_of_range_is_an_error(device, op_type, constant):
    updates = [np.float32([7, 8])] if op_type == "ScatterElements" else []
    if updates:
        skip_unless_it_sorts(device)
    for index in (np.int32(5), np.int32(-6), 5, (1 << 32) + 1):
        indices = np.array([0, index], type(index))
        with pytest.raises(InvalidArgument, match=f"index {index} is out of range for axis 0"):
            device.apply(op_type, ramp(5), indices, *updates, constant=constant)
    want = [8, 2, 3, 4, 7] if updates else [5, 1]
    got = device.apply(op_type, ramp(5), np.array([-1, -5]), *updates, constant=constant)
    equal(got, np.float32(want))


@pytest.mark.parametrize(
    ("reduction", "ufunc"),
    [("add", np.add), ("mul", np.multiply), ("max", np.maximum), ("min", np.minimum)],
)
def test_scatter_reduces_repeated_indices(device, reduction, ufunc):
    skip_unless_it_sorts(device)
    random = np.random.default_rng(0)
    x, updates = (random.integers(-2, 4, s).astype(np.float32) for s in [(3, 4, 2), (2, 9, 2)])
    indices = random.integers(-3, 3, updates.shape, np.int32)
    updates[0, 0, 0] = np.nan
    want, (first, _, last) = x.copy(), np.indices(updates.shape)
    with np.errstate(invalid="ignore"):
        ufunc.at(want, (first, indices, last), updates)
    equal(device.apply("ScatterElements", x, indices, updates, axis=1, reduction=reduction), want)


def test_integer_division_truncates_and_never_traps(device):
    a, b = np.int32([7, -7, 7, -7, INT32.min, INT32.min]), np.int32([2, 2, -2, -2, -1, 3])
    equal(device.apply("Div", a, b), np.int32([3, -3, -3, 3, INT32.min, -715827882]))
    equal(device.apply("Mod", a, b), np.int32([1, 1, -1, -1, 0, 1]))
    equal(device.apply("Mod", a, b, fmod=1), np.int32([1, -1, 1, -1, 0, -2]))
    for constant in ((), (1,)):
        with pytest.raises(InvalidArgument, match="division by zero"):
            device.apply("Div", a, b * 0, constant=constant)


def test_float_remainders_keep_the_dividends_sign(device):
    a, b = np.float32([5.5, -5.5, 1e9, 3, np.inf]), np.float32([-2, 2, 7, np.inf, 1])
    equal(device.apply("Mod", a, b, fmod=1), np.float32([1.5, -1.5, 6, 3, np.nan]))


@pytest.mark.parametrize("constant", [(), (1,)], ids=["fed", "constant"])
def test_integer_powers_take_any_exponent(device, constant):
    x, y = np.int32([3, -1, -1, 2, 0, 1, 2]), np.int32([19, 129, -3, -1, 0, -5, 64])
    equal(device.apply("Pow", x, y, constant=constant), np.int32([3**19, -1, -1, 0, 1, 1, 0]))


def test_a_long_shift_gives_zero(device):
    x, amounts = np.uint8([255] * 4), np.uint8([1, 7, 8, 200])
    equal(device.apply("BitShift", x, amounts, direction="LEFT"), np.uint8([254, 128, 0, 0]))
    equal(device.apply("BitShift", x, amounts, direction="RIGHT"), np.uint8([127, 1, 0, 0]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-7), (np.float64, 2e-15)])
def test_erf_is_accurate_everywhere(device, dtype, tolerance):
    if dtype is np.float64 and device.name in WITHOUT_X64:
        pytest.skip("the device has no 64-bit types")
    x = np.r_[np.linspace(-7, 7, 2001), 1e-30, 1e30, np.inf, -np.inf, np.nan].astype(dtype)
    np.testing.assert_allclose(device.apply("Erf", x), [*map(math.erf, x)], tolerance)


@pytest.mark.parametrize(("largest", "want"), [(1, [1, 3, 0]), (0, [2, 4, 0])])
def test_top_k_puts_the_first_of_equals_first(wide_device, largest, want):
    x = np.float32([2, 3, 1, 3, 1])
    values, indices = wide_device.apply(
        "TopK", x, [3], constant=[1], results=[np.float32, np.int64], largest=largest
    )
    equal(indices, np.array(want))
    equal(values, x[want])


def test_shapes_may_depend_on_what_the_device_computed(wide_device):
    nodes = [
        node("Cast", ["sizes"], ["whole"], to=ElementType.INT64),
        node("Expand", ["x", "whole"], ["y"]),
    ]
    session = wide_device.session(model(nodes, [tensor("x"), tensor("sizes")], [tensor("y")]))
    for sizes in ([2, 3], [4, 1], [2, 3]):
        (y,) = session.run(None, {"x": ramp(3), "sizes": np.float32(sizes)})
        equal(y, np.tile(ramp(3), (sizes[0], 1)))


def layer():
    nodes = [node("MatMul", ["x", "w"], ["p"], "product"), node("Exp", ["p"], ["y"], "last")]
    return model(nodes, [tensor("x", ["n", 2])], [tensor("y")], w=ramp(2, 2) / 8)


def with_table(table):
    return Device(Library("numpy", table))


def test_an_operator_is_built_once_for_each_shape_and_comes_first():
    table, built = ArrayTable(), []

    @table.operator("Exp")
    def negate(op):
        built.append(op.shape)
        return np.negative

    session = with_table(table).session(layer())
    for rows in (1, 3, 1, 3):
        equal(session.run(None, {"x": ramp(rows, 2)})[0], -ramp(rows, 2) @ (ramp(2, 2) / 8))
    assert built == [(1, 2), (3, 2)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(np.float64), r"'last' gave float64\[3, 2\], where float32\[3, 2\]"),
        (lambda x: x[0], r"'last' gave float32\[2\], where float32\[3, 2\]"),
        (lambda x: x.missing, "'last' failed: AttributeError"),
    ],
)
def test_a_faulty_operator_is_named(function, message):
    table = ArrayTable()
    table.operator("Exp")(lambda op: function)
    with pytest.raises(Fail, match=message):
        with_table(table).session(layer()).run(None, {"x": ramp(3, 2)})


def test_bound_values_and_weights_stay_on_the_device(monkeypatch):
    device = Device(Strict())
    session = device.session(layer())
    library = device.manager._registry.usable(NAME).devices[0].device.library
    binding = session.io_binding()
    binding.bind_cpu_input("x", ramp(3, 2) / 16)
    binding.bind_output("y", "array_api_strict")
    session.run_with_iobinding(binding)
    (first,) = binding.get_outputs()

    with monkeypatch.context() as patch:
        patch.setattr(library, "from_numpy", None)
        patch.setattr(np, "from_dlpack", None)
        binding.bind_ortvalue_input("x", first)
        binding.bind_output("y", "array_api_strict")
        session.run_with_iobinding(binding)

    w = ramp(2, 2) / 8
    want = np.exp(np.exp(ramp(3, 2) / 16 @ w) @ w)
    np.testing.assert_allclose(binding.get_outputs()[0].numpy(), want, 1e-6)


def with_backend(backend_class):
    class Custom(ArrayDevice):
        def open(self, options):
            return backend_class(self.library)

    provider = Library("numpy")
    provider.devices = lambda: [Custom("numpy")]
    return Device(provider)


def test_a_captured_partition_still_checks_its_indices():
    captured = []

    class Capturing(ArrayBackend):
        def captures(self, context):
            return True

        def capture(self, function):
            captured.append(function)
            return function

    inputs = [tensor("x", [3]), tensor("i", [1], ElementType.INT64)]
    proto = model([node("Gather", ["x", "i"], ["y"])], inputs, [tensor("y")])
    session = with_backend(Capturing).session(proto)
    for index in range(3):
        equal(session.run(None, {"x": ramp(3), "i": [index]})[0], np.float32([index + 1]))
    assert len(captured) == 1
    with pytest.raises(InvalidArgument, match="index 3 is out of range"):
        session.run(None, {"x": ramp(3), "i": [3]})


def test_a_memory_limit_counts_the_values_between_nodes():
    class Limited(ArrayBackend):
        arena = ArenaConfig(limit=1 << 20, exact=True)

    nodes = [node("MatMul", ["a", "b"], ["p"]), node("ReduceSum", ["p"], ["y"])]
    session = with_backend(Limited).session(model(nodes, [tensor("a"), tensor("b")], [tensor("y")]))
    ones = np.ones((1024, 1), np.float32)
    with pytest.raises(OutOfMemory, match=r"needs 4194304 bytes .* limit is 1048576"):
        session.run(None, {"a": ones, "b": ones.T})
    assert session.run(None, {"a": ones[:8], "b": ones.T})[0].item() == 8192


def test_a_profile_has_each_node(tmp_path):
    options = ortcore.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = Device(Library("numpy")).session(layer(), options=options)
    for _ in range(2):
        session.run(None, {"x": ramp(3, 2)})
    events = json.loads(Path(session.end_profiling()).read_text())
    operators = [event.get("args", {}).get("op_name") for event in events]
    assert (operators.count("MatMul"), operators.count("Exp")) == (2, 2)


def test_a_missing_library_is_named():
    with pytest.raises(Unavailable, match="no_such_library is not installed"):
        ArrayDevice("no_such_library.numpy")


def test_making_a_device_imports_no_library():
    script = (
        "import sys, ortcore_providers; ortcore_providers.ArrayDevice('array_api_strict');"
        "assert not {'array_api_strict', 'array_api_compat'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
