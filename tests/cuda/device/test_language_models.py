"""4-bit matmuls and grouped attention, alone and in a model, against NumPy and onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import ortcore
from benchmarks.gpu import language_model
from ortcore.errors import InvalidArgument
from tests.cuda.support import ON_STANDINS, assert_close, counting, normal, session
from tests.support.contrib import contrib_model, theirs
from tests.support.in_place import bind_in_place

GQA, HEADS = "GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2}
STATES = {"y1": "x3", "y2": "x4"}


def kernel_session(proto, **options):
    """A session in which a kernel runs the node, and not its lowering."""
    cuda = session(proto, **options)
    assert len(cuda.explain().nodes) == 1
    return cuda


def block_matmul(rows, depth, columns, size, zeros=None, dtype=np.float32):
    """Return a model, its feed, and the expected result. Those with zero points have a bias."""
    random, blocks = np.random.default_rng(0), -(-depth // size)
    levels = random.integers(0, 16, (columns, blocks, size), np.uint8)
    points = random.integers(0, 16, (columns, blocks + blocks % 2), np.uint8)
    a, scales, bias = (
        normal(*shape, dtype=dtype) for shape in ((1, rows, depth), (columns, blocks), (columns,))
    )
    packed, packed_points = (x[..., ::2] | x[..., 1::2] << 4 for x in (levels, points))
    origins = {None: 8.0, "packed": points[:, :blocks, None], "float": normal(columns, blocks, 1)}
    origin = np.asarray(origins[zeros], dtype)
    extras = [packed_points if zeros == "packed" else origin[..., 0], None, bias] if zeros else []
    inputs = [a, packed, scales, *extras]
    weights = (levels - origin.astype(float)) * scales[..., None]
    want = a @ weights.reshape(columns, -1)[:, :depth].T + (bias if zeros else 0)
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": size}
    return *contrib_model("MatMulNBits", inputs, constant=range(1, len(inputs)), **sizes), want


@pytest.mark.parametrize(
    ("case", "library_calls"),
    [
        ((1, 576, 11, 32), 0),
        ((3, 40, 9, 16, "packed"), 0),
        ((8, 264, 9, 128, "float", np.float16), 0),
        ((2, 35, 9, 16, "packed"), 1),
        ((9, 96, 8, 32, "float", np.float16), 1),
    ],
    ids=str,
)
def test_a_4_bit_matmul_matches_numpy(case, library_calls):
    proto, feed, want = block_matmul(*case)
    cuda = kernel_session(proto)
    assert_close(cuda.run(None, feed)[0], want)
    if ON_STANDINS:
        with counting("cublasLtMatmul") as calls:
            cuda.run(None, feed)
        assert calls == [library_calls]


def test_weights_are_dequantised_in_slices_that_fit_the_memory_limit():
    proto, feed, want = block_matmul(9, 1024, 300, 32, "packed")
    assert_close(kernel_session(proto, gpu_mem_limit=1 << 20).run(None, feed)[0], want)


def test_a_4_bit_matmul_takes_an_input_that_is_not_aligned_for_vector_loads():
    proto, feed, want = block_matmul(1, 64, 9, 32)
    owner = ortcore.OrtValue.ortvalue_from_numpy(np.append(np.float32(0), feed["x0"]), "cuda")
    cuda = kernel_session(proto)
    binding = cuda.io_binding()
    binding.bind_input("x0", "cuda", 0, np.float32, [1, 1, 64], owner.data_ptr() + 4)
    binding.bind_output("y0")
    cuda.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], want)


def test_4_bit_weights_of_the_wrong_size_are_refused():
    inputs = [normal(1, 32), np.zeros((3, 1, 16), np.uint8), normal(4)]
    proto, feed = contrib_model("MatMulNBits", inputs, K=32, N=4, block_size=32)
    with pytest.raises(InvalidArgument, match="weights must have 64 elements"):
        session(proto).run(None, feed)


def attention_inputs(tokens, held, lengths, size=16, angles=None, packed=False):
    batch = len(lengths)
    qkv = [normal(batch, tokens, n * size, seed=seed) for seed, n in enumerate((4, 2, 2))]
    inputs = [np.concatenate(qkv, 2), None, None] if packed else qkv
    inputs += [normal(batch, 2, held, size, seed=seed) if held else None for seed in (3, 4)]
    inputs += [np.int32(lengths) - 1, np.int32(max(lengths))]
    table = angles and np.arange(400, dtype=np.float32)[:, None] * normal(angles)
    return [*inputs, *([np.cos(table), np.sin(table)] if angles else [None, None])]


ROTARY = {"do_rotary": 1}
ATTENTIONS = {
    "padded prompt": (attention_inputs(5, 0, [5, 3], angles=8, packed=True), ROTARY),
    "long": (attention_inputs(1, 299, [300, 33]), {"softcap": 3.0, "scale": 0.5}),
    "chunk": (attention_inputs(3, 6, [9], 48, 16), ROTARY | {"rotary_interleaved": 1}),
    "window": (attention_inputs(3, 40, [43]), {"local_window_size": 35, "smooth_softmax": 1}),
    "positions": ([*attention_inputs(1, 6, [7, 4], angles=8), np.int64([[90], [2]])], ROTARY),
    "sinks": ([*attention_inputs(1, 6, [7]), None, None, normal(4)], {}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_grouped_attention_matches_onnxruntime(name):
    inputs, attributes = ATTENTIONS[name]
    settings = {"outputs": range(3), **HEADS, **attributes}
    proto, feed = contrib_model(GQA, inputs, **settings)
    (y, *caches), want = kernel_session(proto).run(None, feed), theirs(GQA, *inputs, **settings)
    for item, length in enumerate(inputs[5] + 1):
        assert_close(y[item, :length], want[0][item, :length])
        for got, cache in zip(caches, want[1:], strict=True):
            assert_close(got[item, :, :length], cache[item, :, :length])


@pytest.mark.parametrize(("size", "has_kernel"), [(1024, True), (1040, False)])
def test_heads_too_large_for_shared_memory_are_left_to_the_lowering(size, has_kernel):
    inputs, settings = attention_inputs(1, 2, [3], size), {"outputs": range(3), **HEADS}
    proto, feed = contrib_model(GQA, inputs, **settings)
    cuda = session(proto)
    assert (len(cuda.explain().nodes) == 1) == has_kernel
    assert_close(cuda.run(None, feed)[0], theirs(GQA, *inputs, **settings)[0])


def test_rows_beyond_a_sequence_are_neither_read_nor_written():
    inputs = attention_inputs(1, 50, [4])
    want = theirs(GQA, *inputs, outputs=range(3), **HEADS)[0]
    for cache in inputs[3:5]:
        cache[:, :, 3:] = np.nan
    proto, feed = contrib_model(GQA, inputs, range(3), **HEADS)
    cuda = kernel_session(proto)
    binding, values = bind_in_place(cuda, feed, STATES, device="cuda")
    cuda.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], want)
    assert np.isnan(values["x4"].numpy()[0, 0, :, 0]).tolist() == [False] * 4 + [True] * 46


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x5", np.int32([7]), "7 in seqlens_k, but total_sequence_length is 7"),
        ("x5", np.int32([-1]), "-1 in seqlens_k"),
        ("x5", np.int32([2**31 - 1]), "2147483647 in seqlens_k"),
        ("x6", np.array(10, np.int32), "total_sequence_length is 10, with room for 8"),
        ("x9", np.int64([[400]]), "cosines for 400 positions, but needs 400"),
    ],
)
def test_a_bad_length_or_position_is_an_error_that_leaves_the_cache(name, value, message):
    inputs = [*attention_inputs(1, 8, [7], angles=8), np.int64([[6]])]
    proto, feed = contrib_model(GQA, inputs, range(3), **HEADS, **ROTARY)
    cuda = kernel_session(proto)
    binding, values = bind_in_place(cuda, feed | {name: value}, STATES, device="cuda")
    with pytest.raises(InvalidArgument, match=message):
        cuda.run_with_iobinding(binding)
    assert_array_equal(values["x3"].numpy(), feed["x3"])
    assert np.isfinite(cuda.run(None, feed)[0]).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 2e-2)])
def test_a_4_bit_language_model_decodes_as_one_graph_with_its_cache_in_place(dtype, tolerance):
    small = {"layers": 2, "heads": 2, "shared": 1, "size": 16, "wide": 32, "vocabulary": 20}
    proto, exact = (
        language_model.llama(each, **(small if ON_STANDINS else {"layers": 6}))
        for each in (dtype, np.float32)
    )
    ids, capacity, prompt = np.arange(13)[None] * 7 % 20, 16, 9
    whole = {"ids": ids, "mask": np.ones_like(ids), **language_model.empty_caches(exact, 0)}
    want = onnxruntime.InferenceSession(exact.SerializeToString()).run(None, whole)[0]

    cuda = session(proto, enable_cuda_graph=1)
    assert len(cuda.explain().partitions) == 1
    # A mask as long as the cache gives every step the same shapes.
    masks = np.tri(capacity, dtype=np.int64)[:, None]
    feed = {"ids": ids[:, :prompt], "mask": masks[prompt - 1]}
    feed |= language_model.empty_caches(proto, capacity)
    binding, values = bind_in_place(cuda, feed, language_model.states(proto), device="cuda")
    cuda.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], want[:, :prompt], tolerance)

    token = ortcore.OrtValue.ortvalue_from_numpy(ids[:, :1], "cuda")
    logits = ortcore.OrtValue.ortvalue_from_shape_and_type(want[:, :1].shape, dtype, "cuda")
    binding.bind_ortvalue_input("ids", token)
    binding.bind_ortvalue_output(proto.graph.output[0].name, logits)

    def decode(position):
        token.update_inplace(ids[:, position : position + 1])
        values["mask"].update_inplace(masks[position])
        with ortcore.count_transfers() as transfers:
            cuda.run_with_iobinding(binding)
        assert transfers.copies == 0
        assert_close(logits.numpy(), want[:, position : position + 1], tolerance)

    for position in range(prompt, 12):
        decode(position)
    if ON_STANDINS:
        with counting("cuGraphLaunch", "cuLaunchKernel", "cublasLtMatmul") as launches:
            decode(12)
        assert launches == [1, 0, 0]
