"""KV caches over several steps: their formats, sliding windows, and updates in place."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import ortcore
from ortcore.testing import assert_no_copies
from tests.support.contrib import assert_all_close, contrib_model, normal, ours, reseed, theirs
from tests.support.cpu import cpu_session
from tests.support.in_place import bind_in_place, touched_pages, untouched_zeros
from tests.support.models import model, node, tensor

HEADS = {"num_heads": 6, "kv_num_heads": 2}
STATES = {"y1": "x3", "y2": "x4"}
# The activations' type, the cache's type, and how it is quantised.
FORMATS = {
    "float32": (np.float32, np.float32, None),
    "float16": (np.float16, np.float16, None),
    "int8": (np.float32, np.int8, "PER_TENSOR"),
    "int8 by channel": (np.float16, np.int8, "PER_CHANNEL"),
    "int4": (np.float32, np.uint8, "PER_CHANNEL"),
}


@pytest.fixture(autouse=True)
def _same_values():
    reseed()


def loose(proto):
    """Let every input have any sizes."""
    for info in proto.graph.input:
        for axis, dimension in enumerate(info.type.tensor_type.shape.dim):
            dimension.dim_param = f"{info.name}_{axis}"
    return proto


class Layer:
    """One GroupQueryAttention with a cache in one of `FORMATS`."""

    def __init__(self, name, depth=16, batch=1, **attributes):
        self.dtype, self.cache_type, quantization = FORMATS[name]
        self.depth, self.batch = depth, batch
        self.width = depth // 2 if name == "int4" else depth
        self.attributes = HEADS | attributes
        self.tolerance = 4e-3 if self.dtype == np.float16 else 2e-5
        self.scales = [None, None]
        if quantization:
            bits = 4 if name == "int4" else 8
            shape = (1, 2, 1, depth) if quantization == "PER_CHANNEL" else (1,)
            # Powers of two, so that dividing by one is the same as multiplying by its inverse.
            self.scales = [2 ** (2 - bits + np.sign(normal(*shape))) for _ in range(2)]
            self.attributes |= {"k_quant_type": quantization, "v_quant_type": quantization}
            self.attributes["kv_cache_bit_width"] = bits

    def caches(self, capacity, make=np.zeros):
        return [make((self.batch, 2, capacity, self.width), self.cache_type) for _ in range(2)]

    def step(self, caches, tokens, lengths, bias=False):
        """Return the model, and the feed of one step."""
        qkv = [normal(self.batch, tokens, n * self.depth).astype(self.dtype) for n in (6, 2, 2)]
        inputs = [*qkv, *caches, np.int32(lengths) - 1, np.int32(max(lengths)), None, None, None]
        inputs += [normal(1, 6, tokens, max(lengths)).astype(self.dtype) if bias else None, None]
        if self.attributes.get("do_rotary"):
            angles = np.arange(64)[:, None] * 0.7 ** np.arange(self.depth // 2)
            inputs[7:9] = np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)
        inputs += self.scales
        proto, feed = contrib_model("GroupQueryAttention", inputs, range(3), **self.attributes)
        return loose(proto), feed


def run_bound(session, feed, runtime=ortcore):
    binding, _ = bind_in_place(session, feed, STATES, runtime)
    with assert_no_copies():
        session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def assert_steps_as_onnxruntime(layer, capacity, counts, held=lambda length: length, bias=False):
    """Run in place, out of place and on onnxruntime. `held` gives the rows that are in use."""
    mine, peers, apart = (layer.caches(capacity) for _ in range(3))
    proto, _ = layer.step(mine, 1, [1], bias)
    session, peer = cpu_session(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    for count, length in zip(counts, np.cumsum(counts), strict=True):
        _, feed = layer.step(mine, count, [length] * layer.batch, bias)
        want = run_bound(peer, feed | {"x3": peers[0], "x4": peers[1]}, onnxruntime)
        y, *apart = session.run(None, feed | {"x3": apart[0], "x4": apart[1]})
        for got in (run_bound(session, feed), [y, *apart]):
            assert_all_close(got[:1], want[:1], layer.tolerance)
            used = [[cache[:, :, : held(length)] for cache in each[1:]] for each in (got, want)]
            assert_all_close(*used, layer.tolerance)


@pytest.mark.parametrize("depth", [8, 24, 80])
@pytest.mark.parametrize("name", FORMATS)
def test_a_conversation_agrees_with_onnxruntime(name, depth):
    assert_steps_as_onnxruntime(Layer(name, depth), 600, [9, 1, 1, 3, 120, 1, 420, 1, 2])


@pytest.mark.parametrize("heads", [2, 4, 10, 16])
def test_decoding_with_any_number_of_heads_for_each_key(heads):
    inputs = [normal(2, 1, n * 16) for n in (heads, 2, 2)] + [*normal(2, 2, 2, 299, 16)]
    inputs += [np.int32([299, 70]), np.int32(300), *[None] * 4, normal(heads)]
    settings = {"num_heads": heads, "kv_num_heads": 2, "outputs": range(3), "softcap": 3.0}
    got, want = (run("GroupQueryAttention", *inputs, **settings) for run in (ours, theirs))
    assert_all_close(got[:1], want[:1])


def test_decoding_gives_the_same_bits_on_any_number_of_threads():
    layer = Layer("float32", 64)
    proto, feed = layer.step(normal(2, 1, 2, 3000, 64), 1, [2900])
    one, two = (cpu_session(proto, threads).run(None, feed)[0] for threads in (1, 2))
    np.testing.assert_array_equal(one, two)


@pytest.mark.parametrize("capacity", [5, 8])
@pytest.mark.parametrize(
    ("name", "options"),
    [("float32", {"do_rotary": 1}), ("float32", {}), ("float16", {}), ("int8", {})],
    ids=["rotary", "bias", "float16", "int8"],
)
def test_a_sliding_cache_agrees_with_onnxruntime(name, options, capacity):
    def held(length):
        while length > capacity:
            length -= capacity - 5 + 1
        return length

    layer = Layer(name, local_window_size=5, sliding_window_cache=1, **options)
    bias = name == "float32" and not options
    for counts in ([3, *[1] * 9, 2, 4, 17, 1, 6], [20, 1, 1]):
        assert_steps_as_onnxruntime(layer, capacity, counts, held, bias)


def test_each_item_of_a_batch_slides_on_its_own():
    layer = Layer("float32", batch=3, local_window_size=4, sliding_window_cache=1)
    proto, feed = layer.step(normal(2, 3, 2, 6, 16), 1, [3, 7, 12])
    want = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    got = run_bound(cpu_session(proto), feed)
    assert_all_close([got[0], got[1][:, :, :3]], [want[0], want[1][:, :, :3]])


@pytest.mark.parametrize(
    ("name", "attributes", "changes", "message"),
    [
        ("float32", {"sliding_window_cache": 1}, {}, "needs a positive local_window_size"),
        ("float32", {"sliding_window_cache": 1, "local_window_size": 9}, {}, "8 tokens cannot"),
        ("int8", {}, {"x12": np.ones(3, np.float32)}, "must each have 1 elements, but one has 3"),
        ("int4", {}, {"x3": np.zeros((1, 2, 8, 16), np.uint8)}, "cannot take heads"),
        ("float32", {}, {"x4": np.zeros((1, 2, 7, 16), np.float32)}, "have one length"),
    ],
)
def test_a_cache_that_does_not_fit_is_refused(name, attributes, changes, message):
    layer = Layer(name, **attributes)
    proto, feed = layer.step(layer.caches(8), 1, [3])
    with pytest.raises(ortcore.OrtError, match=message):
        cpu_session(proto).run(None, feed | changes)


def with_borrower(proto):
    """Add a layer that has no keys of its own, and attends to the first layer's cache."""
    query = next(info for info in proto.graph.input if info.name == "x0")
    dtype = helper.tensor_dtype_to_np_dtype(query.type.tensor_type.elem_type)
    proto.graph.initializer.append(
        helper.make_tensor("none", query.type.tensor_type.elem_type, [1, 0, 32], np.zeros(0, dtype))
    )
    inputs = ["y0", "none", "none", "y1", "y2", "x5", "x6"]
    outputs = ["z", "unused_key", "unused_value"]
    proto.graph.node.append(
        node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", **HEADS)
    )
    proto.graph.output.append(helper.make_empty_tensor_value_info("z"))
    return proto


@pytest.mark.parametrize("name", ["float32", "float16"])
def test_a_layer_that_borrows_a_cache_agrees_with_onnxruntime(name):
    layer = Layer(name)
    mine, peers = layer.caches(16), layer.caches(16)
    for count, length in [(7, 7), (1, 8), (1, 9), (5, 14)]:
        proto, feed = layer.step(mine, count, [length])
        peer = onnxruntime.InferenceSession(with_borrower(proto).SerializeToString())
        want = run_bound(peer, feed | {"x3": peers[0], "x4": peers[1]}, onnxruntime)
        assert_all_close(run_bound(cpu_session(proto), feed), want, layer.tolerance)


CAPACITY = 1 << 14


def assert_touches_only_first_rows(proto, feed, states, optimize=True):
    """Each head's few tokens lie in one page, of the hundreds that it has."""
    session = cpu_session(proto, optimize=optimize)
    binding, _ = bind_in_place(session, feed, states)
    session.run_with_iobinding(binding)
    for cache in (feed[name] for name in states.values()):
        assert touched_pages(cache) == cache.size // (CAPACITY * cache.shape[-1])
    got = binding.copy_outputs_to_cpu()
    assert_all_close(got, session.run(None, feed), 0)
    return got


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("name", FORMATS)
def test_a_bound_step_touches_only_the_tokens_in_use(name, tokens):
    layer = Layer(name)
    proto, feed = layer.step(layer.caches(CAPACITY, untouched_zeros), tokens, [9])
    if name.startswith("float"):
        with_borrower(proto)
    assert_touches_only_first_rows(proto, feed, STATES)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "op_type", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention", "Attention"]
)
def test_the_other_operators_update_in_place_too(op_type, dtype, optimize):
    def build(dtype):
        reseed()
        fresh, past = normal(3, 2, 1, 16).astype(np.float16).astype(dtype), np.int32([2])
        caches = [untouched_zeros((2, 2, CAPACITY, 8), dtype) for _ in range(2)]
        settings = {"num_heads": 2, "outputs": range(3), "past_present_share_buffer": 1}
        if op_type == "MultiHeadAttention":
            del settings["past_present_share_buffer"]
            inputs, states = [*fresh, None, None, None, *caches, past], {"y1": "x6", "y2": "x7"}
        elif op_type == "Attention":
            weights = np.tile(np.eye(16, dtype=dtype), 3), np.zeros(48, dtype)
            caches = [untouched_zeros((2, 2, 2, CAPACITY, 8), dtype)]
            inputs, states = [fresh[0], *weights, None, *caches, None, past], {"y1": "x4"}
            settings["outputs"] = range(2)
        else:
            beams = np.int32([[[1, 0, 0], [1, 1, 0]]])
            inputs = [*fresh, None, None, *caches, past, np.int32([2]), beams]
            states = {"y1": "x5", "y2": "x6"}
        for cache in caches:
            cache[..., :2, :] = normal(*cache.shape[:-2], 2, 8).astype(np.float16)
        return *contrib_model(op_type, inputs, **settings), states

    got = assert_touches_only_first_rows(*build(dtype), optimize)
    proto, feed, _ = build(np.float32)
    want = cpu_session(proto).run(None, feed)  # Other tests compare this with onnxruntime.
    assert_all_close([each.astype(np.float32) for each in got], want, 2e-3)


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_onnx_attention_reads_a_scattered_cache_in_place(dtype, tokens):
    feed = {name: normal(1, 2, tokens, 16).astype(dtype) for name in "qkv"}
    feed |= {name: untouched_zeros((1, 2, CAPACITY, 16), dtype) for name in ("past_k", "past_v")}
    feed |= {"at": np.int64([0]), "length": np.int64([tokens])}
    nodes = [node("TensorScatter", [f"past_{n}", n, "at"], [f"present_{n}"]) for n in "kv"]
    nodes.append(node("Attention", ["q", "present_k", "present_v", "", "", "", "length"], ["y"]))
    inputs = [tensor(k, None, helper.np_dtype_to_tensor_dtype(v.dtype)) for k, v in feed.items()]
    outputs = map(helper.make_empty_tensor_value_info, ["y", "present_k", "present_v"])
    states = {"present_k": "past_k", "present_v": "past_v"}
    y, _, _ = assert_touches_only_first_rows(model(nodes, inputs, outputs, 24), feed, states)
    q, k, v = (feed[name].astype(np.float64) for name in "qkv")
    weights = np.exp(q @ k.swapaxes(2, 3) / 4)
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=2e-3)


def test_a_failed_step_can_be_repeated():
    """A later node fails after the cache has been written."""
    layer = Layer("float32")
    proto, feed = layer.step(normal(2, 1, 2, 8, 16), 2, [5])
    proto.graph.node.append(node("Gather", ["y0", "index"], ["z"]))
    proto.graph.input.append(tensor("index", [1], helper.TensorProto.INT64))
    proto.graph.output.append(tensor("z"))
    session, old = cpu_session(proto), feed["x3"].copy()
    want = session.run(None, feed | {"index": np.int64([0])})
    with pytest.raises(ortcore.OrtError, match="out of range"):
        run_bound(session, feed | {"index": np.int64([7])})
    np.testing.assert_array_equal(feed["x3"][:, :, :3], old[:, :, :3])
    assert_all_close(run_bound(session, feed | {"index": np.int64([0])}), want, 0)
