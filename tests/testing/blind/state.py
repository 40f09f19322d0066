"""State kept from an earlier run or another model."""

import contextlib
import json
import math
import tempfile
import threading
from pathlib import Path

import numpy as np

from ortcore_providers import InvalidArgument, KernelBackend
from ortcore_providers._simulated import networks
from ortcore_providers._simulated.launch import Op
from tests.testing.blind.parts import (
    CardProvider,
    Compiled,
    Compiler,
    assert_close,
    floats,
    kernels,
    ones,
    planted,
    right,
    run,
    session,
)

_PROCESS_CACHE = {}


@planted
def batch_norm_folds_its_statistics_once(bug):
    """The factor is kept for each shape, although the variance may be an input."""

    def batch_norm(call, x, scale, bias, mean, variance):
        factor = scale / np.sqrt(variance + call.attributes["epsilon"])
        if bug:
            factor = call.cache.setdefault("factor", factor)
        factor, bias, mean = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in (factor, bias, mean))
        return (x - mean) * factor + bias

    return kernels(BatchNormalization=batch_norm)


@batch_norm_folds_its_statistics_once.witness
def _(provider):
    model = """(float[1,1,2] x, float[1] v) => (float[1,1,2] y)
        <float[1] one = {1}, float[1] zero = {0}>
        { y = BatchNormalization(x, one, zero, zero, v) }"""
    opened = session(provider, model)
    run(opened, ones(1, 1, 2), floats(1))
    assert_close(run(opened, ones(1, 1, 2), floats(4)), 0.5)


@planted
def pool_divisors_are_shared_between_models(bug):
    """A process-wide table of divisors is keyed by the window, without `count_include_pad`."""

    def average_pool(call, x):
        op = Op(call.attributes, call.geometry, [call.output.shape])
        counts_pads = call.attributes["count_include_pad"]
        key = ("divisors", x.shape[2:], op.shape[2:], op.geometry, None if bug else counts_pads)
        if key not in _PROCESS_CACHE:
            counted = networks._padded(ones(1, 1, *x.shape[2:]), op.geometry, counts_pads)
            _PROCESS_CACHE[key] = sum(networks._taps(op, counted, 0))
        return sum(networks._taps(op, networks._padded(x, op.geometry, 0), 0)) / _PROCESS_CACHE[key]

    return kernels(AveragePool=average_pool)


@pool_divisors_are_shared_between_models.witness
def _(provider):
    for counts_pads, expected in enumerate([[1, 1], [2 / 3, 2 / 3]]):
        model = f"""(float[1,1,2] x) => (float[1,1,2] y) {{ y = AveragePool
            <kernel_shape = [3], pads = [1, 1], count_include_pad = {counts_pads}>(x) }}"""
        assert_close(run(session(provider, model), ones(1, 1, 2))[0, 0], expected)


@planted
def code_key_leaves_out_the_edges(bug):
    """Compiled code is keyed by operators, attributes and types, but not by what reads what."""

    class Caching(Compiler):
        def generate(self, partition, constants):
            code = super().generate(partition, constants)
            nodes = [each[:2] if bug else each for each in code[0]]
            types = [str(value.type) for value in (*partition.inputs, *constants)]
            return _PROCESS_CACHE.setdefault(repr((nodes, types, code[1])), code)

    return CardProvider(Caching)


@code_key_leaves_out_the_edges.witness
def _(provider):
    for operands, expected in [("r, x", 3), ("x, r", -3)]:
        model = f"(float[1] x) => (float[1] y) {{ r = Relu(x) y = Sub({operands}) }}"
        assert_close(run(session(provider, model), floats(-3)), expected)


@planted
def blob_prints_floats_with_six_decimals(bug):
    """A saved program has its attributes as `std::to_string` writes them, so 1e-12 becomes 0."""

    class Saving(Compiler):
        operators = (*Compiler.operators, "LayerNormalization")
        compiler_version = "1"

        def text(self, code):
            if bug:
                code = json.loads(json.dumps(code), parse_float=lambda x: round(float(x), 6))
            return json.dumps(code)

    return CardProvider(Saving)


@blob_prints_floats_with_six_decimals.witness
def _(provider):
    model = """(float[1,2] x) => (float[1,2] y) <float[2] s = {1, 1}>
        { y = LayerNormalization<epsilon = 1e-12>(x, s) }"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "compiled.onnx")
        session(provider, model, **{"ep.context_enable": "1", "ep.context_file_path": str(path)})
        assert_close(run(session(provider, path), ones(1, 2)), 0)


@planted
def padding_is_cleared_only_when_the_workspace_grows(bug):
    """A smaller image then finds an earlier one's pixels in its border."""

    class Backend(KernelBackend):
        def __init__(self, table):
            super().__init__(table)
            self.local = threading.local()

    def conv(call, x, w, bias=None):
        window, local = call.geometry, call.backend.local
        spans = list(zip(window.before, x.shape[2:], window.after, strict=True))
        shape = (*x.shape[:2], *map(sum, spans))
        workspaces = vars(local).setdefault("workspaces", {})
        if not bug or len(workspaces.get(call.node, ())) < max(math.prod(shape), 1):
            workspaces[call.node] = np.zeros(math.prod(shape), x.dtype)
        padded = workspaces[call.node][: math.prod(shape)].reshape(shape)
        padded[(..., *(slice(before, before + size) for before, size, _ in spans))] = x
        none = (0,) * len(spans)
        unpadded = type(window)(window.kernel, window.strides, window.dilations, none, none)
        return networks.conv(Op(call.attributes, unpadded, [call.output.shape]), padded, w, bias)

    return kernels(backend=Backend, Conv=conv)


@padding_is_cleared_only_when_the_workspace_grows.witness
def _(provider):
    model = """(float[1,1,n] x) => (float[1,1,n] y) <float[1,1,3] w = {1, 1, 1}>
        { y = Conv<pads = [1, 1]>(x, w) }"""
    opened = session(provider, model)
    run(opened, ones(1, 1, 5))
    assert_close(run(opened, ones(1, 1, 2)), 2)


@planted
def resize_table_is_keyed_by_shapes(bug):
    """Two scales can give one output shape, and still sample other coordinates."""

    def resize(call, x):
        if bug:
            tables = vars(call.backend).setdefault("tables", {})
            key = (call.node, x.shape, call.output.shape)
            call.geometry = tables.setdefault(key, call.geometry)
        return right(call, x)

    return kernels(Resize=resize)


@resize_table_is_keyed_by_shapes.witness
def _(provider):
    model = """(float[2] x, float[1] s) => (float[n] y)
        { y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, , s) }"""
    opened = session(provider, model)
    run(opened, floats(0, 1), floats(2))
    assert_close(run(opened, floats(0, 1), floats(2.4)), [0, 1 / 2.4, 2 / 2.4, 1])


@planted
def blob_merges_weights_with_equal_bytes(bug):
    """A saved program has one record for equal weights, and so only the first one's shape."""

    class Saving(Compiler):
        compiler_version = "merging 1" if bug else "merging 2"

        def save_program(self, program):
            records = {}
            weights = [
                records.setdefault((weight.numpy().tobytes(), bug or weight.shape), weight)
                for weight in program.weights
            ]
            return super().save_program(Compiled(program.code, weights))

    return CardProvider(Saving)


@blob_merges_weights_with_equal_bytes.witness
def _(provider):
    model = """(float[2,2] x) => (float[2,2] y) <float[1,2] r = {1, 2}, float[2,1] c = {1, 2}>
        { t = Mul(x, r) y = Mul(t, c) }"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "compiled.onnx")
        session(provider, model, **{"ep.context_enable": "1", "ep.context_file_path": str(path)})
        assert_close(run(session(provider, path), ones(2, 2)), [[1, 2], [2, 4]])


@planted
def error_flag_is_never_cleared(bug):
    """The device sets a flag for a bad index, and each later run of the session still sees it."""

    def gather_elements(call, x, indices):
        flags, size = vars(call.backend) if bug else {}, x.shape[call.geometry]
        if ((indices < -size) | (indices >= size)).any():
            flags["bad_index"] = True
        if flags.get("bad_index"):
            raise IndexError("an index is out of range")
        return right(call, x, indices)

    return kernels(GatherElements=gather_elements)


@error_flag_is_never_cleared.witness
def _(provider):
    model = "(float[2] x, int64[1] i) => (float[1] y) { y = GatherElements(x, i) }"
    opened, results = session(provider, model), []
    for index in (2, 1):
        with contextlib.suppress(InvalidArgument):
            results += run(opened, floats(3, 4), np.array([index])).tolist()
    assert results == [4]
