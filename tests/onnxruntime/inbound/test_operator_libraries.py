"""`register_custom_ops_library`, with onnxruntime-extensions."""

import importlib.util
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from ortcore import InferenceSession, SessionOptions
from ortcore.errors import Fail, InvalidGraph
from tests.support.cli import ortcore_process
from tests.support.models import ramp
from tests.support.processes import printed, python

pytestmark = pytest.mark.bridge

BRIDGE = "OnnxruntimeExecutionProvider"
CPU = "CPUExecutionProvider"
CUSTOM = "CustomOpsExecutionProvider"


def parse(text):
    imports = '"" : 21, "ai.onnx.contrib" : 1, "com.microsoft" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


# NegPos has two outputs: the negative elements and the positive ones.
SPLIT = parse("""
    g (float[n] x) => (float[n] y) {
        a = Neg(x)
        negative, positive = ai.onnx.contrib.NegPos(a)
        y = Sub(positive, negative)
    }""")
X = np.array([1, -2, 3], np.float32)


@pytest.fixture(scope="module")
def library():
    (folder,) = importlib.util.find_spec("onnxruntime_extensions").submodule_search_locations
    return next(Path(folder).glob("_extensions_pydll*.so"))


@pytest.fixture
def options(library):
    options = SessionOptions()
    options.register_custom_ops_library(library)
    return options


def placement(session):
    return [node.provider for node in session.explain().nodes]


def test_only_the_librarys_operators_go_to_onnxruntime(options):
    session = InferenceSession(SPLIT, options)
    assert session.run(None, {"x": X})[0].tolist() == [1, 2, 3]
    assert placement(session) == [CPU, CUSTOM, CPU]
    session.set_providers(session.get_providers())
    assert placement(session) == [CPU, CUSTOM, CPU]
    built_in = parse("g (float[2] x) => (float[2] y) { y = com.microsoft.SampleOp(x) }")
    with pytest.raises(InvalidGraph, match="unknown operator 'SampleOp'"):
        InferenceSession(built_in, options)


def test_a_named_onnxruntime_provider_gets_the_library_too(options):
    assert placement(InferenceSession(SPLIT, options, [BRIDGE])) == [BRIDGE] * 3


def test_types_are_inferred_for_outputs_that_the_model_does_not_declare(options):
    proto = parse("""
        g (string[n] text, string[1] separator, bool[1] skip) => (string[m] y, int64[k, 2] z) {
            where, words, shape = ai.onnx.contrib.StringSplit(text, separator, skip)
            y = ai.onnx.contrib.StringUpper(words)
            z = Neg(where)
        }""")
    feed = {"text": ["a b", "c"], "separator": [" "], "skip": [True]}
    y, z = InferenceSession(proto, options).run(None, feed)
    assert (y.tolist(), z.tolist()) == (["A", "B", "C"], [[0, 0], [0, -1], [-1, 0]])


def test_an_operator_works_in_a_body(options):
    proto = parse("""
        g (bool c, float[n] x) => (float[n] y) {
            y = If(c) <
                then_branch = a () => (float[n] p) { q, p = ai.onnx.contrib.NegPos(x) },
                else_branch = b () => (float[n] r) { r = Neg(x) }>
        }""")
    (y,) = InferenceSession(proto, options).run(None, {"c": np.array(True), "x": X})
    assert y.tolist() == [1, 0, 3]


def test_operands_of_the_wrong_type_are_refused_at_load(options):
    proto = parse("g (int64[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }")
    with pytest.raises(InvalidGraph, match=r"StringUpper.*tensor\(int64\).* is invalid"):
        InferenceSession(proto, options)


def test_no_other_session_sees_the_operators_even_through_the_cache(options, tmp_path):
    plain = SessionOptions()
    for each in (options, plain):
        each.add_session_config_entry("session.cache_dir", str(tmp_path))
    for _ in ("cold", "warm"):
        assert InferenceSession(SPLIT, options).run(None, {"x": X})[0].tolist() == [1, 2, 3]
        for providers in ([CPU], [BRIDGE]):
            with pytest.raises(InvalidGraph, match="unknown operator 'NegPos'"):
                InferenceSession(SPLIT, plain, providers)


def test_a_pickled_session_loads_the_library_again_or_names_it(library, tmp_path):
    options = SessionOptions()
    options.register_custom_ops_library(copy := shutil.copy(library, tmp_path / "libops.so"))
    (tmp_path / "session").write_bytes(pickle.dumps(InferenceSession(SPLIT, options)))
    script = """
        import pickle
        print(pickle.load(open("session", "rb")).run(None, {"x": [1, -2]})[0])
    """
    assert printed(python(script, folder=tmp_path)) == "[1. 2.]"
    copy.unlink()
    assert (
        f"{Fail.__name__}: Cannot load the library '{copy}'"
        in python(script, folder=tmp_path).stderr
    )


def test_a_script_for_onnxruntime_extensions_runs_under_exec(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SPLIT.SerializeToString())
    np.save(tmp_path / "x.npy", -ramp(2))
    (tmp_path / "script.py").write_text("""
import numpy, onnxruntime, onnxruntime_extensions
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
session = onnxruntime.InferenceSession("m.onnx", options, ["CPUExecutionProvider"])
print(type(session).__module__, session.run(None, {"x": numpy.load("x.npy")})[0])
""")
    assert printed(ortcore_process("exec", "script.py", cwd=tmp_path)) == "ortcore [1. 2.]"
