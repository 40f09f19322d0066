import io
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

from ortcore._loading import LoadOptions, load_model
from ortcore.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    InvalidType,
    NoSuchFile,
    OrtError,
)
from tests.support.models import model, node, ramp, save, tensor, unary, weighted
from tests.support.wire import header

W = ramp(32, 32)


def weight(loaded):
    return loaded.graph.nodes[0].inputs[1].constant


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def external(location, shape=W.shape, **entries):
    proto = weighted("Add", W)
    stored = proto.graph.initializer[0]
    stored.ClearField("raw_data")
    stored.dims[:] = shape
    stored.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        stored.external_data.add(key=key, value=str(value))
    return proto


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


def zipped(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, "content")
    return data.getvalue()


@pytest.mark.parametrize(
    "form", [str, os.fsencode, lambda path: path], ids=["str", "bytes", "Path"]
)
@pytest.mark.parametrize("weights", [None, "mes poids é.bin"])
def test_any_path_loads(tmp_path, form, weights):
    path = save(weighted("Add", W), tmp_path / "模型 dir" / "my model.onnx", weights)

    class Given:
        def __fspath__(self):
            return os.fspath(form(path))

    for source in (Given(), path, str(path)):
        np.testing.assert_array_equal(weight(load_model(source)).numpy(), W, strict=True)


def test_a_model_in_memory_survives_changes_to_its_source_and_closing():
    proto = weighted("Add", W)
    data = bytearray(proto.SerializeToString())
    loaded = [load_model(source) for source in (proto, data, memoryview(data), bytes(data))]
    proto.Clear()
    data[:] = bytes(len(data))
    for each in loaded:
        each.close()
        np.testing.assert_array_equal(weight(each).numpy(), W)
        assert weight(each).read().address % 4 == 0


def test_weights_are_not_read_by_the_load_and_are_read_once_aligned(tmp_path):
    big = np.ones(2**20, np.float32)
    branch = onnx.helper.make_graph(
        [node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(big))],
        "b",
        [],
        [tensor("c")],
    )
    proto = model(
        [
            node("Add", ["x", "w"], ["a"]),
            node("If", ["go"], ["y"], then_branch=branch, else_branch=branch),
        ],
        [tensor("x")],
        [tensor("a"), tensor("y")],
        w=big,
        go=True,
    )
    proto.graph.initializer.add(name="typed", data_type=1, dims=big.shape, float_data=big)
    call = onnx.helper.make_function("f", "F", [], ["c"], branch.node, proto.opset_import)
    proto.functions.append(call)
    proto.graph.node.append(node("F", [], ["z"], domain="f"))
    path = write(tmp_path / "m.onnx", proto)
    load_model(path)
    tracemalloc.start()
    try:
        loaded = load_model(path)
        assert tracemalloc.get_traced_memory()[1] < big.nbytes / 8
        data = weight(loaded).read()
        assert tracemalloc.get_traced_memory()[1] < big.nbytes * 1.2
    finally:
        tracemalloc.stop()
    assert data.address % 64 == 0
    np.testing.assert_array_equal(
        loaded.graph.nodes[1].subgraphs[0].outputs[0].constant.numpy(), big
    )


def test_a_file_past_two_gigabytes_loads(tmp_path):
    nbytes = 2**32 + 4
    huge = onnx.TensorProto(name="huge", data_type=1, dims=[nbytes // 4]).SerializeToString()
    prefix = huge + header(9, nbytes)
    for number in (5, 7):
        prefix = header(number, len(prefix) + nbytes) + prefix
    proto = weighted("Add", W)
    proto.graph.output.append(tensor("huge"))
    with (tmp_path / "m.onnx").open("wb") as file:
        file.write(prefix)
        file.seek(nbytes, os.SEEK_CUR)  # A hole, which takes no space.
        file.write(proto.SerializeToString())  # Protobuf merges the two graph fields.

    loaded = load_model(tmp_path / "m.onnx")

    assert loaded.graph.outputs[1].constant.nbytes == nbytes
    np.testing.assert_array_equal(weight(loaded).numpy(), W)


@pytest.mark.parametrize("weights", [None, "w.bin"])
@pytest.mark.parametrize("keep", [0, 1], ids=["truncated", "rewritten"])
def test_a_file_that_changes_during_the_load_is_reported(tmp_path, weights, keep):
    path = save(weighted("Add", W), tmp_path / "m.onnx", weights)
    changed = tmp_path / (weights or "m.onnx")
    os.utime(changed, (1, 1))
    loaded = load_model(path)
    changed.write_bytes(bytes(keep * changed.stat().st_size))
    with pytest.raises(Fail, match=rf"{changed.name}.*changed"):
        weight(loaded).read()


def test_a_file_replaced_by_renaming_is_still_read_as_it_was(tmp_path):
    loaded = load_model(save(weighted("Add", W), tmp_path / "m.onnx"))
    save(weighted("Add", -W), tmp_path / "new.onnx").replace(tmp_path / "m.onnx")
    np.testing.assert_array_equal(weight(loaded).numpy(), W)


def test_closing_releases_files_and_keeps_small_constants(tmp_path):
    proto = model([node("Sum", ["x", "w", "s"], ["y"])], [tensor("x")], [tensor("y")], w=W, s=W[0])
    path = save(proto, tmp_path / "m.onnx", "w.bin")
    before = open_descriptors()
    loaded = load_model(path)
    loaded.close()
    loaded.close()
    assert open_descriptors() <= before
    np.testing.assert_array_equal(loaded.graph.nodes[0].inputs[2].constant.numpy(), W[0])
    with pytest.raises(Fail, match="closed"):
        weight(loaded).read()


def test_a_failed_load_releases_its_files(tmp_path):
    path = save(weighted("Nonsense", W), tmp_path / "m.onnx", "w.bin")
    before = open_descriptors()
    with pytest.raises(InvalidGraph) as failure:
        load_model(path)
    assert open_descriptors() <= before, failure


def test_a_file_per_tensor_needs_no_descriptor_per_tensor(tmp_path):
    weights = {f"w{i}": W + i for i in range(300)}
    proto = model([node("Sum", list(weights), ["y"])], [], [tensor("y")], **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = open_descriptors()
    loaded = load_model(tmp_path / "m.onnx")
    assert open_descriptors() - before < 150
    for value in loaded.graph.nodes[0].inputs:
        np.testing.assert_array_equal(value.constant.numpy(), weights[value.name])
    loaded.close()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:5e\nsize 26454\n",
            "git lfs pull",
        ),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b'{"error": "Not found"}', "JSON"),
        (zipped("model.onnx"), "zip archive"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({"weight": [1.0]}, protocol=2), "PyTorch checkpoint"),
        (struct.pack("<Q", 8) + b'{"w":{}}' + bytes(64), "safetensors"),
        (b"\x14\x00\x00\x00ORTM" + bytes(64), r"\.ort format"),
        (b"GGUF\x03" + bytes(64), "GGUF"),
        (bytes(4096), "corrupt"),
        (b"\x08" + b"\xff" * 64, "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file_are_named(tmp_path, content, cause):
    for source in (content, write(tmp_path / "m.onnx", content)):
        with pytest.raises(InvalidProtobuf, match=cause):
            load_model(source)


def test_a_model_cut_off_anywhere_is_called_truncated():
    data = weighted("Add", ramp(17, 17)).SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(InvalidProtobuf, match="truncated"):
            load_model(data[:length])


def test_what_is_not_a_model_file_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("absent", "does not exist"), ("", "directory"), ("pipe", "regular file")):
        with pytest.raises(NoSuchFile, match=cause):
            load_model(tmp_path / name)
    with pytest.raises(NoSuchFile, match="not a valid path"):
        load_model("a\0b")
    with pytest.raises(InvalidType, match="not int"):
        load_model(3)


@pytest.mark.parametrize(("ir", "opset", "cause"), [(77, 18, "IR version 77"), (9, 88, "opset 88")])
def test_future_versions_are_named(ir, opset, cause):
    proto = unary("Neg")
    proto.ir_version, proto.opset_import[0].version = ir, opset
    with pytest.raises(InvalidGraph, match=f"{cause}.*Upgrade"):
        load_model(proto)


def test_the_newest_versions_load():
    proto = unary("Neg")
    proto.ir_version, proto.opset_import[0].version = (
        onnx.IR_VERSION,
        onnx.defs.onnx_opset_version(),
    )
    assert [each.op_type for each in load_model(proto).graph.nodes] == ["Neg"]


def test_external_data_never_comes_from_the_working_directory(tmp_path, monkeypatch):
    write(tmp_path / "w.bin", W.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgument, match=r"w\.bin.*external_initializers_file_folder_path"):
        load_model(external("w.bin"))
    with pytest.raises(NoSuchFile, match=r"w\.bin.*missing"):
        load_model(write(tmp_path / "other" / "m.onnx", external("w.bin")))


def test_external_data_comes_from_a_named_folder_or_from_memory(tmp_path):
    write(tmp_path / "data" / "sub" / "w.bin", b"abc" + W.tobytes())
    proto = external("./sub/w.bin", offset=3, length=W.nbytes)
    for options in (
        LoadOptions(external_data_folder=str(tmp_path / "data")),
        LoadOptions(external_files={"sub/w.bin": b"abc" + W.tobytes()}),
    ):
        for source in (proto, write(tmp_path / "m.onnx", proto)):
            np.testing.assert_array_equal(weight(load_model(source, options)).numpy(), W)


def test_a_hub_cache_loads_through_its_symlinks(tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob, content in (("m.onnx", "1f", external("w.bin")), ("w.bin", "2e", W.tobytes())):
        write(tmp_path / "blobs" / blob, content)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    np.testing.assert_array_equal(weight(load_model(snapshot / "m.onnx")).numpy(), W)


def test_a_linked_model_finds_data_beside_its_target(tmp_path):
    (tmp_path / "link.onnx").symlink_to(
        save(weighted("Add", W), tmp_path / "a" / "m.onnx", "w.bin")
    )
    np.testing.assert_array_equal(weight(load_model(tmp_path / "link.onnx")).numpy(), W)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("{root}/model2/w.bin", "relative path"),
        ("../model2/w.bin", "relative path"),
        ("sub/../../model2/w.bin", "relative path"),
        ("", "relative path"),
        ("w\0", "relative path"),
        ("link", "outside"),
        ("folder_link/w.bin", "outside"),
        ("pipe", "regular file"),
        ("sub", "regular file"),
        ("loop", "cannot be opened"),
    ],
)
def test_external_data_stays_in_the_folder(tmp_path, location, cause):
    outside = write(tmp_path / "model2" / "w.bin", W.tobytes())
    path = write(tmp_path / "model" / "m.onnx", external(location.format(root=tmp_path)))
    (path.parent / "sub").mkdir()
    (path.parent / "link").symlink_to(outside)
    (path.parent / "folder_link").symlink_to(outside.parent)
    (path.parent / "loop").symlink_to("loop")
    os.mkfifo(path.parent / "pipe")
    with pytest.raises(OrtError, match=cause):
        load_model(path)


@pytest.mark.parametrize(
    ("proto", "content", "cause"),
    [
        (external("w.bin"), W.tobytes()[:100], r"w\.bin.*too short.*100 bytes"),
        (external("w.bin", offset=4), W.tobytes(), "too short"),
        (external("w.bin", shape=(2**20, 2**20)), W.tobytes(), "too short"),
        (external("w.bin", offset=-4), W.tobytes(), "offset '-4'"),
        (external("w.bin", length=8), W.tobytes(), "length of 8"),
        (external("w.bin", shape=(4,)), b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
    ids=["cut", "offset", "shape", "negative", "length", "pointer"],
)
def test_faults_in_external_data_are_found_by_the_load(tmp_path, proto, content, cause):
    write(tmp_path / "w.bin", content)
    with pytest.raises(OrtError, match=cause):
        load_model(write(tmp_path / "m.onnx", proto))


def overlapping(tmp_path, places):
    write(tmp_path / "w.bin", ramp(W.size + len(places)).tobytes())
    proto = model([], [], [tensor(f"w{index}") for index in range(len(places))])
    for index, (location, offset) in enumerate(places):
        proto.graph.initializer.append(external(location, offset=offset).graph.initializer[0])
        proto.graph.initializer[-1].name = f"w{index}"
    return write(tmp_path / "m.onnx", proto)


def test_tied_external_weights_are_one_constant(tmp_path):
    *tied, other = load_model(
        overlapping(tmp_path, [("w.bin", 0)] * 50 + [("w.bin", 4)])
    ).graph.outputs
    (constant,) = {value.constant for value in tied}
    np.testing.assert_array_equal(constant.numpy(), W)
    np.testing.assert_array_equal(other.constant.numpy(), W + 1)


@pytest.mark.parametrize("spelling", ["", "./"])
def test_a_small_file_cannot_be_read_into_large_weights(tmp_path, spelling):
    places = [(spelling * index + "w.bin", 4 * index) for index in range(5)]
    with pytest.raises(InvalidGraph, match=r"'w4' the tensors that overlap.*limit is 4"):
        load_model(overlapping(tmp_path, places))
