import json
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.cli import ortcore, ortcore_json, refusal
from tests.support.models import model, node, ramp, save, tensor, unary

A, B = ramp(2, 3), ramp(2, 3) * 10
DIFFERENCE = [[-9, -18, -27], [-36, -45, -54]]
TEXT = json.dumps({"a": A.tolist(), "b": B.tolist()}, indent=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = [tensor("a", ["n", 3]), tensor("b", ["n", 3])]
    save(model([node("Sub", ["a", "b"], ["y"])], inputs, [tensor("y")]), "sub.onnx")
    np.save("a.npy", A)
    np.save("k=v.npy", B)
    np.savez("both.npz", b=B, a=A)
    onnx.save_tensor(numpy_helper.from_array(A), "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(B, "b"), "named.pb")
    return tmp_path


def result(*arguments):
    return ortcore_json("run", *arguments)["outputs"][0]["value"]


def identity(declared):
    info = [helper.make_value_info(name, declared) for name in "xy"]
    return save(model([node("Identity", ["x"], ["y"])], info[:1], info[1:]), "identity.onnx")


@pytest.mark.parametrize(
    "files",
    [["a.npy", "b=k=v.npy"], ["both.npz"], ["input_0.pb", "named.pb"], ["a.npy", "b=both.npz"]],
    ids=str,
)
def test_files_find_their_inputs(files):
    assert result("sub.onnx", *(f"--input={file}" for file in files)) == DIFFERENCE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_json_is_read_however_it_was_saved(folder, encoding, newline):
    (folder / "in.json").write_text(TEXT, encoding, newline=newline)
    assert result("sub.onnx", "-i", "in.json") == DIFFERENCE


@pytest.mark.parametrize(
    ("element_type", "value"),
    [
        (TensorProto.FLOAT, [1.5, "NaN", "-Infinity"]),
        (TensorProto.FLOAT, "NaN"),
        (TensorProto.BFLOAT16, [[1.5], ["Infinity"]]),
        (TensorProto.INT64, [2**62 + 1, -1]),
        (TensorProto.STRING, ["NaN", "é"]),
        (TensorProto.BOOL, True),
    ],
)
def test_json_values_come_back_as_they_went(folder, element_type, value):
    (folder / "in.json").write_text(json.dumps(value))
    path = identity(helper.make_tensor_type_proto(element_type, None))
    assert result(path, "-i", "in.json") == value


def test_sequences_and_maps_pass_through_json_and_pb(folder):
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    path = identity(helper.make_sequence_type_proto(floats))
    (folder / "in.pb").write_bytes(numpy_helper.from_list([ramp(1), ramp(2)]).SerializeToString())
    assert result(path, "-i", "in.pb") == [[1], [1, 2]]
    assert "cannot be made up" in refusal("run", path)
    assert "cannot hold" in refusal("run", path, "-i", "in.pb", "-o", "out.npz")

    (folder / "in.json").write_text('{"3": 0.5, "-1": 2}')
    path = identity(helper.make_map_type_proto(TensorProto.INT64, floats))
    assert ortcore("run", path, "-i", "in.json", "-o", "out").exit_code == 0
    written = json.loads((folder / "out/y.json").read_text())
    assert written == {"version": 1, "outputs": {"y": {"3": 0.5, "-1": 2}}}


def test_random_inputs_follow_the_sizes_and_the_seed():
    first, again, other = (result("sub.onnx", "--dim", "n=4", "--seed", seed) for seed in (1, 1, 2))
    assert np.shape(first) == (4, 3)
    assert first == again != other
    assert np.shape(result("sub.onnx")) == (1, 3)
    inputs = ortcore_json("run", "sub.onnx", "-i", "a.npy", "--random")["inputs"]
    assert [(each["type"], each["random"]) for each in inputs] == [
        ("float32[2, 3]", False),
        ("float32[2, 3]", True),
    ]


def test_the_table_shows_the_first_values():
    assert "-9, -18, -27" in ortcore("run", "sub.onnx", "-i", "both.npz").stdout


@pytest.mark.parametrize("target", ["deep/out", "out.npz"])
def test_outputs_get_safe_and_distinct_file_names(folder, target):
    names = ["../up", "/etc/x", "file", "FILE", "a/b", "a_b", "..", "n" * 300]
    nodes = [node("Add", ["x", f"w{i}"], [name]) for i, name in enumerate(names)]
    weights = {f"w{i}": np.float32(i) for i in range(len(names))}
    save(model(nodes, [tensor("x")], list(map(tensor, names)), **weights), "many.onnx")

    assert ortcore("run", "many.onnx", "-i", "x=a.npy", "-o", target).exit_code == 0
    stems = ["up", "etc_x", "file", "FILE_2", "a_b", "a_b_2", "output", "n" * 100]
    for offset, stem in enumerate(stems):
        got = np.load(target)[stem] if "." in target else np.load(f"{target}/{stem}.npy")
        np.testing.assert_array_equal(got, A + offset)


def test_an_only_output_is_written_to_the_file_that_is_named(folder):
    for target in ("y.npy", "Y.NPY", "y.pb"):
        assert ortcore("run", "sub.onnx", "-i", "both.npz", "-o", target).exit_code == 0
    for got in np.load("y.npy"), np.load("Y.NPY"), numpy_helper.to_array(onnx.load_tensor("y.pb")):
        np.testing.assert_array_equal(got, np.float32(DIFFERENCE), strict=True)

    nodes = [node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["z"])]
    save(model(nodes, [tensor("x", [2])], [tensor("y"), tensor("z")]), "two.onnx")
    assert "holds one output, but the model has 2" in refusal("run", "two.onnx", "-o", "z.npy")
    save(unary("Identity", TensorProto.BFLOAT16, [2]), "half.onnx")
    assert "cannot hold the output 'y'" in refusal("run", "half.onnx", "-o", "z.npy")
    assert not (folder / "z.npy").exists()


def test_a_type_that_npy_lacks_is_written_as_pb():
    onnx.save_tensor(numpy_helper.from_array(A.astype(ml_dtypes.bfloat16)), "x.pb")
    save(unary("Identity", TensorProto.BFLOAT16), "half.onnx")
    (output,) = ortcore_json("run", "half.onnx", "-i", "x.pb", "-o", "out")["outputs"]
    got = numpy_helper.to_array(onnx.load_tensor(output["file"]))
    np.testing.assert_array_equal(got, A.astype(ml_dtypes.bfloat16), strict=True)


class Marker:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled_and_no_other_file_is_followed(folder):
    np.save("objects.npy", np.array([Marker()]))
    np.savez("objects.npz", a=np.array([Marker()]))
    (folder / "raw.npy").write_bytes(pickle.dumps(Marker()))
    external = numpy_helper.from_array(A, "a")
    onnx.external_data_helper.set_external_data(external, "a.npy")
    (folder / "external.pb").write_bytes(external.SerializeToString())

    for name in ("objects.npy", "objects.npz", "raw.npy", "external.pb"):
        assert f"Cannot read '{name}'" in refusal("run", "sub.onnx", "-i", f"a={name}")
    assert not (folder / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "", "it is empty"),
        ("a.json", "// Note\n[]", "line 1, column 1, where it has '// Note"),
        ("a.json", "[[1, 2, 3],\n]", "line"),
        ("a.json", "[[1, 2, 3], [4]]", "differ in length"),
        ("a.json", '[[1, 2, "3"]]', '"3" at [0, 2], but the model declares float32'),
        ("a.json", "[[1, 2, null]]", "null at [0, 2]"),
        ("a.json", "[[1, 2, 1e999]]", "too large"),
        ("a.json", '{"a": [], "a": []}', "'a' comes twice"),
        ("a.json", '{"aa": []}', "Did you mean 'a'"),
        ("a.json", "{}", "holds no input"),
        pytest.param("a.json", "[" * 100_000, "Cannot read", id="deep"),
        pytest.param("a.json", "[" * 900 + "]" * 900, "Input 'a'", id="high rank"),
        ("c.json", "[[1, 2, 3]]", "NAME=c.json"),
        ("a.npz", "PK cut off", "Cannot read 'a.npz'"),
        ("a.pb", "not protobuf", "Cannot read 'a.pb'"),
        ("a.csv", "1,2,3", "not a .npy, .npz, .pb or .json file"),
    ],
)
def test_a_bad_file_is_a_message(folder, name, content, message):
    (folder / name).write_text(content)
    assert message in refusal("run", "sub.onnx", "-i", name, "--random")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i a.npy", "No file gives the input 'b'"),
        ("-i a.npy -i both.npz", "'a' is given twice"),
        ("-i z=a.npy", "no input 'z'"),
        ("-i gone.npy", "No such file"),
        ("-i both.npz --dim n=5", "ask for [5, 3]"),
        ("--dim n=999999999999999999", "999999999999999999"),
        ("-o sub.onnx", "sub.onnx"),
    ],
)
def test_a_mistake_is_a_message(arguments, message):
    assert message in refusal("run", "sub.onnx", *arguments.split())
