"""The file of `optimized_model_filepath`: onnxruntime runs it, and it stays private."""

import os
import stat

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from ortcore import InferenceSession, SessionOptions
from tests.cpu.test_quantized_models import Calibration
from tests.support.exports import check_valid, opset_of
from tests.support.graphs import normal, parse, run_onnxruntime
from tests.support.models import ramp, save, weighted

DATA_FILE = "session.optimized_model_external_initializers_file_name"
NETWORK = """(float[2, 3, 8, 8] x) => (float[2, 5] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(c)  s = Sigmoid(r)  a = Add(s, r)
    m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)  g = GlobalAveragePool(m)
    f = Flatten(g)  p = MatMul(f, dense)  y = Softmax(p) }"""


def saved(source, target, **config):
    options = SessionOptions(optimized_model_filepath=target)
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    InferenceSession(source, options).close()
    return onnx.load(target)


@pytest.mark.parametrize("opset", [11, 13, 19, 21])
@pytest.mark.parametrize("form", [*quantization.QuantFormat, "dynamic"], ids=str)
def test_onnxruntime_runs_a_saved_quantised_model(form, opset, tmp_path):
    proto = parse(NETWORK, opset, w=normal(4, 3, 3, 3), b=normal(4), dense=normal(4, 5))
    feed, path = {"x": normal(2, 3, 8, 8)}, tmp_path / "quantized.onnx"
    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(proto, path, weight_type=unsigned)
    else:
        settings = {"per_channel": opset >= 13, "activation_type": unsigned}
        quantization.quantize_static(proto, path, Calibration(feed), form, **settings)
    original = onnx.load(path)

    written = saved(path, tmp_path / "saved.onnx")

    assert opset_of(written) == opset_of(original)
    assert any("Quantize" in node.op_type for node in written.graph.node)
    check_valid(written)
    np.testing.assert_array_equal(run_onnxruntime(written, feed), run_onnxruntime(original, feed))
    fused = [onnxruntime.InferenceSession(each) for each in (path, tmp_path / "saved.onnx")]
    np.testing.assert_array_equal(*(session.run(None, feed) for session in fused))


def test_a_model_from_the_cache_is_saved_at_its_own_opset(tmp_path):
    proto = parse("(float[2, 3] x) => (float[2] y) { y = ReduceSum<axes=[1], keepdims=0>(x) }", 12)
    path, config = save(proto, tmp_path / "m.onnx"), {"session.cache_dir": str(tmp_path / "cache")}
    for name in ("cold.onnx", "warm.onnx"):
        written = saved(path, tmp_path / name, **config)
        assert (opset_of(written), written.ir_version) == (12, 7)
        assert run_onnxruntime(written, {"x": ramp(2, 3)})[0].tolist() == [6, 15]


def test_onnxruntime_reads_the_external_initializers(tmp_path):
    saved(weighted("Add", ramp(600)), tmp_path / "saved.onnx", **{DATA_FILE: "weights"})
    assert (tmp_path / "weights").stat().st_size == 2400
    (y,) = onnxruntime.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": ramp(600)})
    np.testing.assert_array_equal(y, 2 * ramp(600))


@pytest.mark.parametrize(
    ("umask", "restricted", "mode", "expected"),
    [
        (0o022, "m.onnx", 0o444, 0o644),
        (0o077, "m.onnx", 0o644, 0o600),
        (0o022, "m.onnx", 0o640, 0o640),
        (0o022, "m.data", 0o400, 0o600),
        (0o022, "saved.onnx", 0o600, 0o600),
    ],
)
def test_a_saved_model_is_no_more_readable_than_its_source_or_what_it_replaces(
    umask, restricted, mode, expected, tmp_path
):
    path = save(weighted("Add", ramp(600)), tmp_path / "m.onnx", "m.data")
    (tmp_path / "saved.onnx").touch()
    for each in tmp_path.iterdir():
        each.chmod(mode if each.name == restricted else 0o644)
    before = os.umask(umask)
    try:
        saved(path, tmp_path / "saved.onnx", **{DATA_FILE: "weights"})
    finally:
        os.umask(before)
    for name in ("saved.onnx", "weights"):
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == expected
