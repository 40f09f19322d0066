import numpy as np
import onnx

from ortcore import InferenceSession, SessionOptions
from tests.support.models import model, node, relative_error, tensor

WEBGPU, OPENVINO, CPU = (f"{name}ExecutionProvider" for name in ("WebGpu", "OpenVINO", "CPU"))


def test_one_session_splits_a_model_three_ways():
    """WebGPU has no kernel for Softplus, and OpenVINO is not trusted with float64."""
    random = np.random.default_rng(0)
    w = random.standard_normal((40, 40), np.float32) / 6
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Softplus", ["a"], ["b"]),
        node("Cast", ["b"], ["c"], to=onnx.TensorProto.DOUBLE),
        node("Sqrt", ["c"], ["d"]),
        node("Cast", ["d"], ["e"], to=onnx.TensorProto.FLOAT),
        node("Add", ["e", "a"], ["f"]),
        node("Softplus", ["f"], ["y"]),
    ]
    proto = model(nodes, [tensor("x", ["n", 40])], [tensor("y")], w=w)
    options = SessionOptions()
    options.add_session_config_entry("session.disable_lowerings", "1")
    session = InferenceSession(proto.SerializeToString(), options, [WEBGPU, OPENVINO, CPU])

    providers = [partition.provider for partition in session.explain().partitions]
    assert providers == [WEBGPU, OPENVINO, CPU, WEBGPU, OPENVINO]
    for rows in (3, 70, 3):
        x = random.standard_normal((rows, 40), np.float32)
        a = x.astype(np.float64) @ w
        expected = np.logaddexp(np.sqrt(np.logaddexp(a, 0)) + a, 0)
        error = relative_error(session.run(None, {"x": x})[0], expected)
        print(f"{rows} rows, three ways: a relative error of {error:.1e} against NumPy")
        assert error < 1e-5
