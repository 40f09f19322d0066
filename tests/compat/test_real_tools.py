"""The real package's tools for models, run under `ortcore exec`."""

import importlib.util
import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.cli import ortcore_process
from tests.support.models import model, node, relative_error, save, tensor

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape, np.float32) for shape in [(4, 64), (64, 32)])

TOOLS = """
import json, os, pathlib, numpy, onnx, onnxruntime, onnxruntime.datasets
from onnxruntime import quantization
from onnxruntime.tools import onnx_model_utils
from onnxruntime.transformers import float16, optimizer

x = numpy.load("x.npy")

class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": x}])
    def get_next(self):
        return next(self.feeds, None)

def native_is_loaded():
    return "onnxruntime_pybind11_state" in pathlib.Path("/proc/self/maps").read_text()

quantization.quant_pre_process("m.onnx", "prepared.onnx")
quantization.quantize_dynamic("prepared.onnx", "dynamic.onnx")
quantization.quantize_static("prepared.onnx", "static.onnx", Samples())
quantization.quantize_static(
    "m.onnx", "operators.onnx", Samples(), quantization.QuantFormat.QOperator,
    activation_type=quantization.QuantType.QUInt8,
    calibrate_method=quantization.CalibrationMethod.Percentile,
)
optimizer.optimize_model("m.onnx", opt_level=0).save_model_to_file("optimized.onnx")
onnx.save(float16.convert_float_to_float16(onnx.load("m.onnx"), keep_io_types=True), "half.onnx")
onnx_model_utils.optimize_model(pathlib.Path("m.onnx"), pathlib.Path("basic.onnx"))
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
assert not native_is_loaded()

from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
quantizer = MatMulBnb4Quantizer(onnx.load("m.onnx"), MatMulBnb4Quantizer.NF4, 32)
quantizer.process()
quantizer.model.save_model_to_file("bnb4.onnx")
assert native_is_loaded() and os.environ["ORT_DISABLE_TELEMETRY"] == "1"

from onnxruntime.capi.onnxruntime_pybind11_state import InferenceSession
assert InferenceSession is onnxruntime.InferenceSession
assert InferenceSession.__module__ == "ortcore"
results = {
    path.stem: InferenceSession(path).run(None, {"x": x})[0].tolist()
    for path in pathlib.Path().glob("*.onnx")
}
pathlib.Path("results.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Relu", ["a"], ["y"])]
    proto = model(nodes, [tensor("x", [4, 64])], [tensor("y", [4, 32])], opset=17, w=W)
    save(proto, folder / "m.onnx")
    np.save(folder / "x.npy", X)
    done = ortcore_process("exec", "-c", TOOLS, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(
    ("name", "op_type", "tolerance"),
    [
        ("prepared", "MatMul", 1e-5),
        ("optimized", "MatMul", 1e-5),
        ("basic", "MatMul", 1e-5),
        ("half", "Cast", 5e-3),
        ("dynamic", "MatMulInteger", 0.05),
        ("static", "DequantizeLinear", 0.05),
        ("operators", "QLinearMatMul", 0.05),
        ("bnb4", "MatMulBnb4", 0.2),
    ],
)
def test_a_tool_writes_a_model_that_both_runtimes_run(folder, name, op_type, tolerance):
    path, want = folder / f"{name}.onnx", np.maximum(X @ W, 0)
    assert op_type in [each.op_type for each in onnx.load(path).graph.node]
    ours = np.float32(json.loads((folder / "results.json").read_text())[name])
    assert relative_error(ours, want) < tolerance
    # Its values are left unchecked, since its 8-bit matmuls saturate on some processors.
    assert onnxruntime.InferenceSession(path).run(None, {"x": X})[0].shape == want.shape


def test_the_spec_names_the_real_folder_before_and_after_the_import():
    code = """if True:
        import importlib.util, sys
        print(*importlib.util.find_spec("onnxruntime").submodule_search_locations)
        assert "ortcore" not in sys.modules
        import onnxruntime
        print(*importlib.util.find_spec("onnxruntime").submodule_search_locations)
        assert onnxruntime.InferenceSession.__module__ == "ortcore"
    """
    done = ortcore_process("exec", "-c", code)
    real = importlib.util.find_spec("onnxruntime").submodule_search_locations
    assert (done.returncode, done.stdout.splitlines()) == (0, real * 2), done.stderr
