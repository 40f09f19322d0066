"""Hostile models, in a process whose memory and processor time the system caps."""

import contextlib
import itertools
import resource

import numpy as np
import onnx
import psutil
import pytest
from onnx import AttributeProto, TensorProto, helper

from ortcore import InferenceSession, SessionManager, SessionOptions
from ortcore._loading import limits
from ortcore.errors import InvalidGraph, InvalidProtobuf, OutOfMemory
from tests.support.graphs import parse
from tests.support.models import model, node, ramp, save, tensor, unary, weighted
from tests.support.providers import CPU, REFERENCE, SIMULATED
from tests.support.wire import header, inside

pytestmark = pytest.mark.slow

SPARE_NBYTES = 512 << 20
CPU_SECONDS = 40  # A guard against a hang. The slowest case takes about four.

# The numbers of the fields that lead from one message to another.
GRAPH, NODE, INITIALIZER, INPUT, ATTRIBUTE, BODY = 7, 1, 5, 11, 5, 6
TYPE, SEQUENCE, ELEMENT, TENSOR, SHAPE, DIMENSION = 2, 4, 1, 1, 2, 1
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]


@pytest.fixture
def capped(in_fork):
    def run(work):
        def child():
            nbytes = psutil.Process().memory_info().vms + SPARE_NBYTES
            resource.setrlimit(resource.RLIMIT_AS, (nbytes, nbytes))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            with pytest.raises(MemoryError):
                np.empty(2 * SPARE_NBYTES, np.uint8)
            work()

        InferenceSession(unary("Neg"))  # So that each child need not import the runtime's parts.
        in_fork(child)

    return run


def load(source):
    return InferenceSession(source, SessionOptions(intra_op_num_threads=1))


def with_fields(numbers, content=b""):
    return unary("Neg").SerializeToString() + inside(numbers, content)


def call(name, source="a", target="b", **attributes):
    return node(name, [source], [target], domain="local", **attributes)


def calling(bodies, **attributes):
    """y = F0(x), where each Fn has the nth of `bodies`."""
    proto = model([call("F0", "x", "y", **attributes)], [tensor("x")], [tensor("y")], go=True)
    proto.functions.extend(
        helper.make_function("local", f"F{index}", ["a"], ["b"], body, OPSETS, list(attributes))
        for index, body in enumerate(bodies)
    )
    return proto.SerializeToString()


def doubling_functions():
    calls = [[call(f"F{n}", "a", "t"), call(f"F{n}", "t", "b")] for n in range(1, 29)]
    return calling([*calls, [node("Neg", ["a"], ["b"])]])


def a_long_attribute_used_often():
    uses = [node("Constant", [], [f"c{index}"]) for index in range(5000)]
    for use in uses:
        use.attribute.add(name="value_ints", ref_attr_name="long", type=AttributeProto.INTS)
    return calling([[*uses, node("Neg", ["a"], ["b"])]], long=[0] * 100_000)


def declaring(dims, **fields):
    proto = weighted("Add", ramp(1))
    stored = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, "dims": dims, **fields})
    proto.graph.initializer[0].CopyFrom(stored)
    return proto


def a_huge_constant_node():
    (stored,) = declaring([1 << 38], raw_data=bytes(4)).graph.initializer
    return model([node("Constant", [], ["y"], value=stored)], [], [tensor("y")])


def a_huge_sparse_tensor():
    proto = model([node("Add", ["x", "w"], ["y"])], [tensor("x")], [tensor("y")])
    parts = onnx.numpy_helper.from_array(ramp(1), "w"), onnx.numpy_helper.from_array(np.array([0]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 38]))
    return proto


def external(dims):
    place = onnx.StringStringEntryProto(key="location", value="model.onnx")
    return declaring(dims, data_location=TensorProto.EXTERNAL, external_data=[place])


NEG = inside([NODE], node("Neg", ["x"], ["t"]).SerializeToString())
REFUSED = {
    "nested subgraphs": (lambda: with_fields([GRAPH, *[NODE, ATTRIBUTE, BODY] * 30_000]), "nested"),
    "nested types": (
        lambda: with_fields([GRAPH, INPUT, TYPE, *[SEQUENCE, ELEMENT] * 30_000]),
        "nested|corrupt",
    ),
    "nested functions": (lambda: calling([[call(f"F{n + 1}")] for n in range(5000)]), "nested"),
    "recursion": (lambda: calling([[call("F0")]]), "recursive"),
    "nodes": (lambda: with_fields([GRAPH], NEG * (limits.MAX_NODES + 1)), "limit"),
    "empty nodes": (lambda: with_fields([GRAPH], header(NODE, 0) * 20_000_000), "limit"),
    "doubling functions": (doubling_functions, "limit"),
    "a long attribute": (a_long_attribute_used_often, "limit"),
    "raw data": (lambda: declaring([1 << 38], raw_data=bytes(4)), "'w'"),
    "typed data": (lambda: declaring([1 << 38], float_data=[1]), "'w'"),
    "no data": (lambda: declaring([1 << 38]), "'w'"),
    "strings": (lambda: declaring([1 << 38], data_type=8, string_data=[b"a"]), "'w'"),
    "an overflowing shape": (lambda: declaring([1 << 32, 1 << 32], raw_data=b""), "'w'"),
    "a constant node": (a_huge_constant_node, "'y'"),
    "a sparse tensor": (a_huge_sparse_tensor, "limit"),
    "external data": (lambda: external([1 << 38]), "too short"),
    "a length beyond the file": (
        lambda: with_fields([GRAPH, INITIALIZER], header(9, 1 << 40)),
        "truncated|corrupt",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_past_a_limit_is_refused_within_the_caps(capped, tmp_path, case):
    make, cause = REFUSED[case]
    content, path = make(), tmp_path / "model.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())

    def refuse():
        with pytest.raises((InvalidGraph, InvalidProtobuf), match=cause):
            load(path)
        assert load(unary("Neg")).run(None, {"x": ramp(1)})[0] == -1

    capped(refuse)


def test_a_pool_of_ngrams_cannot_be_chosen_to_fill_one_bucket(capped):
    buckets = 712_697  # A size that libstdc++'s tables pass through.
    attributes = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    attributes |= {"ngram_counts": [0], "ngram_indexes": [0] * 500_000}
    pool = list(range(0, 500_000 * buckets, buckets))
    nodes = [node("TfIdfVectorizer", ["x"], ["y"], pool_int64s=pool, **attributes)]
    proto = model(nodes, [tensor("x", element_type=TensorProto.INT64)], [tensor("y")])

    def count():
        assert load(proto).run(None, {"x": np.array([0, 1, buckets])})[0] == 2

    capped(count)


def test_a_file_that_protobuf_has_no_room_for_is_an_error_of_ours(capped):
    content = with_fields([GRAPH, INPUT, TYPE, TENSOR, SHAPE], header(DIMENSION, 0) * 20_000_000)

    def refuse():
        with pytest.raises((OutOfMemory, InvalidGraph)):
            load(content)

    capped(refuse)


@pytest.mark.parametrize("provider", [CPU, REFERENCE, SIMULATED])
def test_wherever_the_cap_strikes_a_load_or_a_run_the_error_is_ours(in_fork, tmp_path, provider):
    w, x = ramp(1 << 13, 1 << 10) % 5 + np.float32(2**-10), np.eye(2, 1 << 13, dtype=np.float32)
    path = save(weighted("MatMul", w), tmp_path / "model.onnx")
    manager = SessionManager()  # The default one's devices may have been used before the fork.

    def run():
        options = SessionOptions(intra_op_num_threads=1)
        with InferenceSession(path, options, [provider], manager=manager) as session:
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], w[:2], strict=True)

    def sweep():
        run()
        for spare in itertools.count(w.nbytes // 8, w.nbytes // 4):
            nbytes = psutil.Process().memory_info().vms + spare
            resource.setrlimit(
                resource.RLIMIT_AS, (nbytes, resource.getrlimit(resource.RLIMIT_AS)[1])
            )
            with contextlib.suppress(OutOfMemory):
                run()
                break
        assert spare > w.nbytes // 2

    in_fork(sweep)


def chain(count, step):
    return " ".join(step.format(last=f"k{n}", next=f"k{n + 1}") for n in range(count))


TOO_LARGE = {
    "ConstantOfShape": "k = ConstantOfShape(huge)",
    "Expand": "k = Expand(k0, huge)",
    "Tile": "k = Tile(k0, huge)",
    "Pad": "k = Pad(k0, pads)",
    "Range": "k = Range(one, far, one)",
    "broadcasting": "a = Expand(k0, wide) b = Unsqueeze(a, axis) k = Add(a, b)",
    "doubling": chain(38, "{next} = Concat<axis = 0>({last}, {last})") + " k = Neg(k38)",
}
CONSTANTS = {"k0": ramp(1), "one": 1.0, "far": 1e12, "axis": [1], "square": [500, 500]}
CONSTANTS |= {"huge": [1 << 38], "pads": [0, 1 << 38], "wide": [1 << 17]}


def guarded(body):
    """A model that computes `k`, from constants alone, only if `go` is fed as true."""
    return parse(
        f"""(bool go) => (float y) {{
            y = If(go) <
                then_branch = yes () => (float t) {{ {body} t = ReduceMax<keepdims = 0>(k) }},
                else_branch = no () => (float e) {{ e = Neg(one) }}
            >
        }}""",
        **CONSTANTS,
    )


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_constant_too_large_to_fold_is_left_to_the_run_which_survives_it(capped, case):
    def work():
        session = load(guarded(TOO_LARGE[case]))
        with pytest.raises(OutOfMemory):
            session.run(None, {"go": True})
        assert session.run(None, {"go": False})[0] == -1

    capped(work)


TOO_LONG = {
    "many results": "k1 = Expand(k0, square) "
    + " ".join(f"k{n + 1} = Add(k{n}, one)" for n in range(1, 1500))
    + f" k = Sum({', '.join(f'k{n}' for n in range(1, 1500))})",
    "many products": "k1 = Expand(k0, square) "
    + " ".join(f"k{n + 1} = MatMul(k{n}, k{n})" for n in range(1, 1500))
    + " k = Neg(k1500)",
    "an endless loop": """n = Cast<to = 7>(far) k = Loop(n, , one) <
        body = turn (int64 i, bool c, float a) => (bool c, float b) { b = Add(a, one) }>""",
}


@pytest.mark.parametrize("case", TOO_LONG)
def test_folding_stops_at_its_budget(capped, case):
    def work():
        assert load(guarded(TOO_LONG[case])).run(None, {"go": False})[0] == -1

    capped(work)
