import errno
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortcore import InferenceSession, SessionOptions
from ortcore._loading import load_model
from ortcore.errors import OutOfMemory
from tests.support.graphs import parse
from tests.support.models import model, node, ramp, save, tensor, weighted
from tests.support.providers import CPU, SIMULATED, TOY, Toy, ToyProgram, bytes_in_use, manager_with

W = ramp(128, 128) % 7
X = ramp(2, 128) % 5


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return save(weighted("MatMul", W), tmp_path / "m.onnx")


@pytest.fixture
def loads(monkeypatch):
    """One item for each time that a model is parsed."""
    from ortcore._loading import load

    calls, real = [], load.load
    monkeypatch.setattr(load, "load", lambda *given: calls.append(1) or real(*given))
    return calls


def start(source, cache, provider=CPU, manager=None, options=None):
    """A session that shares nothing in memory with any other, as in a new process."""
    options = options or SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(cache))
    return InferenceSession(source, options, [provider], manager=manager or manager_with())


def check(session, w=W):
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X @ w)


def entries(cache):
    return sorted((cache / "v1").iterdir())


def mapped_files(pid, cache):
    with open(f"/proc/{pid}/maps") as maps:
        rows = [line.split() for line in maps if str(cache) in line]
    return {(permissions, inode) for _, permissions, _, _, inode, *_ in rows}


@pytest.mark.parametrize("provider", [CPU, SIMULATED])
def test_a_second_start_neither_parses_nor_writes(path, cache, loads, provider):
    check(start(path, cache, provider))
    written = [(entry, entry.stat().st_ino) for entry in entries(cache)]
    manager = manager_with()

    session = start(path, cache, provider, manager)

    check(session)
    assert len(loads) == 1
    assert [(entry, entry.stat().st_ino) for entry in entries(cache)] == written
    assert bytes_in_use(manager, provider)["read_only"] == W.nbytes
    session.close()
    assert bytes_in_use(manager, provider)["read_only"] == 0
    assert mapped_files("self", cache) == set()


@pytest.mark.parametrize("low_bits", [0, 2**-14], ids=["fits bfloat16", "does not"])
def test_choosing_how_to_pack_a_large_matrix_needs_no_second_parse(cache, loads, low_bits):
    w, x = ramp(256, 256) % 7 + np.float32(low_bits), np.eye(2, 256, dtype=np.float32)
    for _ in range(2):
        (y,) = start(weighted("MatMul", w), cache).run(None, {"x": x})
        np.testing.assert_array_equal(y, w[:2])
    assert len(loads) == 1


@pytest.mark.parametrize("op_type", ["MatMul", "Mul"])
def test_weights_that_are_widened_need_no_second_parse(cache, loads, op_type):
    w, x = (ramp(256, 256) % 7).astype(np.float16), np.eye(256, dtype=np.float16)
    proto = parse(f"(float16[n, 256] x) => (float16[] y) {{ y = {op_type}(x, w) }}", w=w)
    for _ in range(2):
        (y,) = start(proto, cache).run(None, {"x": x})
        np.testing.assert_array_equal(y, w if op_type == "MatMul" else x * w, strict=True)
    assert len(loads) == 1


def test_weights_that_a_provider_derives_need_no_second_parse(cache, loads):
    codes = (ramp(128, 128) % 7).astype(np.int8)
    text = "(float[n, 128] x) => (float[] y) { w = DequantizeLinear(codes, s) y = MatMul(x, w) }"
    for _ in range(2):
        check(start(parse(text, codes=codes, s=np.float32(2)), cache), 2 * W)
    assert len(loads) == 1


def test_filters_that_a_fusion_looks_at_need_no_second_parse(cache, loads):
    text = "(float[n, 128, 1] x) => (float[] y) { c = Conv(x, w) y = Mul(c, gain) }"
    proto = parse(text, w=W.T[..., None].copy(), gain=np.float32(2))
    for _ in range(2):
        (y,) = start(proto, cache).run(None, {"x": X[..., None]})
        np.testing.assert_array_equal(y[..., 0], X @ W * 2)
    assert len(loads) == 1


def test_a_weight_that_is_only_packed_is_kept_in_that_form_alone(path, cache):
    check(start(path, cache))
    assert sum(each.stat().st_size >= W.nbytes for each in entries(cache)) == 1


def test_a_lost_weight_that_a_provider_reads_is_kept_again(cache, loads):
    codes = (ramp(128, 128) % 7).astype(np.int8)
    text = "(float[n, 128] x) => (float[] y) { w = DequantizeLinear(codes, s) y = MatMul(x, w) }"
    proto = parse(text, codes=codes, s=np.float32(2))
    start(proto, cache)
    (kept,) = (each for each in entries(cache) if each.read_bytes().startswith(codes.tobytes()))
    kept.unlink()
    for _ in range(2):
        check(start(proto, cache), 2 * W)
    assert len(loads) == 2


class Reader(Toy):
    """Reads its weight while it compiles, as a vendor's compiler does."""

    def compile(self, partition, context):
        self.seen = partition.nodes[0].inputs[1].constant.numpy().copy()
        return self.program(partition, context, self.log)


class Unplaced(ToyProgram):
    def __init__(self, partition, context, log):
        self.log = log


@pytest.mark.parametrize(
    ("w", "program"), [(W, Unplaced), (W.ravel(), ToyProgram)], ids=["matrix", "vector"]
)
def test_weights_that_a_provider_reads_need_no_second_parse(cache, loads, w, program):
    for _ in range(2):
        provider = Reader(program=program)
        start(weighted("Add", w), cache, TOY, manager_with(provider))
        np.testing.assert_array_equal(provider.seen, w, strict=True)
    assert len(loads) == 1


@pytest.mark.parametrize("removable", [True, False])
def test_an_entry_that_the_model_no_longer_loads_as_is_rebuilt(
    path, cache, loads, monkeypatch, removable
):
    """As when another NumPy folds a constant to other bits."""
    other = load_model(weighted("MatMul", W + 1))
    with monkeypatch.context() as patch:
        patch.setattr("ortcore._api.session.building._load", lambda *_: other)
        check(start(path, cache), W + 1)
    if not removable:
        monkeypatch.setattr("ortcore_providers.DiskCache.remove", lambda *_: None)

    check(start(path, cache, SIMULATED))

    loads.clear()
    check(start(path, cache, SIMULATED))
    assert bool(loads) != removable


class Scaler(Toy):
    """Packs its weight by multiplying it by `factor`, which its layout does not name."""

    def compile(self, partition, context):
        def pack(sources, target):
            target.view(np.float32)[:] = self.factor * sources[0].ravel()

        self.packed = context.packed_weight([partition.nodes[0].inputs[1]], "mine", W.nbytes, pack)
        return super().compile(partition, context)


def test_providers_that_name_a_layout_alike_do_not_share_its_bytes(cache):
    for name, factor in [("DoubleExecutionProvider", 2), ("TripleExecutionProvider", 3)]:
        provider = Scaler(name=name, factor=factor)
        with start(weighted("Add", W), cache, name, manager_with(provider)):
            assert (provider.packed.numpy().view(np.float32) == factor * W.ravel()).all()


def test_a_new_release_of_a_provider_packs_its_weights_again(path, cache, monkeypatch):
    check(start(path, cache))
    monkeypatch.setattr("ortcore._discovery.registry.version", lambda distribution: "99.0")
    check(start(path, cache))
    assert sum(entry.stat().st_size > W.nbytes for entry in entries(cache)) == 2


def test_processes_that_start_together_map_one_read_only_copy(path, cache):
    script = (
        "import sys, ortcore; s = ortcore.InferenceSession(sys.argv[1]); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, path]
    environment = {**os.environ, "ORTCORE_CACHE_DIR": str(cache)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen(command, env=environment, **pipes) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    first, second = (mapped_files(worker.pid, cache) for worker in workers)
    for worker in workers:
        worker.communicate(b"\n")

    assert first == second
    assert [permissions for permissions, _ in first] == ["r--s"]


def test_another_provider_packs_its_own_form_from_the_cached_graph(path, cache):
    check(start(path, cache, CPU))
    check(start(path, cache, SIMULATED))
    assert len(entries(cache)) == 3


@pytest.mark.parametrize("weights", [None, "w.bin"], ids=["inside", "external"])
def test_a_model_changed_in_place_is_never_served_from_its_old_entry(tmp_path, cache, weights):
    for w in (W, W + 1, W):
        (tmp_path / "w.bin").unlink(missing_ok=True)
        path = save(weighted("MatMul", w), tmp_path / "m.onnx", weights)
        os.utime(path, (0, 0))
        check(start(path, cache), w)


def test_options_that_change_the_graph_get_an_entry_of_their_own(cache):
    proto = model([node("Neg", ["x"], ["y"])], [tensor("x", ["n"])], [tensor("y")])
    options = SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    assert start(proto, cache).get_inputs()[0].shape == ["n"]
    assert start(proto, cache, options=options).get_inputs()[0].shape == [3]


def flip_a_bit(content):
    return content[:100] + bytes([content[100] ^ 1]) + content[101:]


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda content: content[: len(content) // 2], lambda _: b"", lambda c: c + b"x"],
    ids=["bit", "half", "empty", "longer"],
)
@pytest.mark.parametrize("index", [0, 1])
def test_a_damaged_entry_is_rebuilt(path, cache, damage, index):
    start(path, cache).close()
    entry = entries(cache)[index]
    sound = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(sound))

    with warnings.catch_warnings(action="error"):
        check(start(path, cache))

    assert entry.read_bytes() == sound


def test_an_entry_under_anothers_name_is_not_believed(tmp_path, cache):
    start(weighted("MatMul", W + 1), tmp_path / "other").close()
    start(weighted("MatMul", W), cache).close()
    theirs, ours = (max(entries(each), key=os.path.getsize) for each in (tmp_path / "other", cache))
    theirs.replace(ours)
    check(start(weighted("MatMul", W), cache))


def test_a_folder_that_cannot_be_made_costs_one_warning(path):
    with pytest.warns(UserWarning, match="cache in .* cannot be used") as caught:
        check(start(path, path / "under-a-file"))
    assert len(caught) == 1


def test_a_full_disk_costs_one_warning_and_leaves_no_partial_file(path, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("ortcore_providers._contract.disk_cache._trailer", full)
    with pytest.warns(UserWarning, match="No space left") as caught:
        check(start(path, cache))
    assert (len(caught), entries(cache)) == (1, [])


def test_a_model_that_does_not_fit_the_limit_still_runs(path, cache, monkeypatch):
    monkeypatch.setenv("ORTCORE_CACHE_MAX_BYTES", "20000")
    for _ in range(2):
        with pytest.warns(UserWarning, match="limited to 20000 bytes"):
            check(start(path, cache))
    assert 0 < sum(map(os.path.getsize, entries(cache))) <= 20000


def test_old_models_make_room_for_new_ones(cache, loads, monkeypatch):
    monkeypatch.setenv("ORTCORE_CACHE_MAX_BYTES", "200000")
    for offset in (0, 1, 2, 3, 4, 4):
        check(start(weighted("MatMul", W + offset), cache), W + offset)
    assert len(loads) == 5
    assert sum(map(os.path.getsize, entries(cache))) <= 200000
    check(start(weighted("MatMul", W), cache))


def test_deleting_the_cache_leaves_a_live_session_unchanged(path, cache):
    session = start(path, cache)
    for entry in entries(cache):
        entry.unlink()
    check(session)


def test_every_part_of_a_graph_survives_the_cache(cache, loads):
    def branch(op_type):
        nodes = [node(op_type, ["filled", "w"], [op_type])]
        return helper.make_graph(nodes, op_type, [], [tensor(op_type)])

    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["filled"], value=numpy_helper.from_array(ramp(1) + 1)),
        node("If", ["flag"], ["y"], then_branch=branch("Add"), else_branch=branch("Mul")),
        node("LeakyRelu", ["x"], ["leaky"], alpha=0.1),
        node("Clip", ["x", "", "top"], ["clipped"]),
    ]
    items = helper.make_tensor_sequence_value_info("items", TensorProto.INT8, ["n"])
    inputs = [
        tensor("x", ["é", None]),
        tensor("flag", [], TensorProto.BOOL),
        tensor("w", [128]),
        items,
    ]
    outputs = [
        *map(tensor, ["y", "leaky", "clipped"]),
        tensor("words", [1], TensorProto.STRING),
        items,
    ]
    proto = model(
        nodes, inputs, outputs, w=ramp(128), top=np.float32(2), words=np.array(["é"], object)
    )
    helper.set_model_props(proto, {"licence": "none"})
    feed = {"x": X - 2, "flag": True, "items": [np.ones(2, np.int8)]}

    cold, warm = start(proto, cache), start(proto, cache)

    assert len(loads) == 1
    for query in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(warm, query)() == getattr(cold, query)()
    np.testing.assert_equal(warm.run(None, feed), cold.run(None, feed))
    np.testing.assert_array_equal(warm.run(["y"], feed)[0], np.zeros((2, 1)) + 2 + ramp(128))


def test_no_memory_for_an_entry_is_an_error_of_ours(path, cache, monkeypatch):
    def fail(*given):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("ortcore._cache.load.Encoder", fail)
        with pytest.raises(OutOfMemory):
            start(path, cache)
    check(start(path, cache))
