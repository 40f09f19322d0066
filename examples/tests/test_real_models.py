import pytest

from ortcore import InferenceSession
from tests.support.models import relative_error

WEBGPU, OPENVINO = "WebGpuExecutionProvider", "OpenVINOExecutionProvider"


@pytest.mark.parametrize("provider", [OPENVINO, WEBGPU])
@pytest.mark.parametrize("model", ["minilm", "resnet50"])
def test_a_real_model_runs_whole_on_the_provider(request, model, provider):
    path, feed, want = request.getfixturevalue(model)
    session = InferenceSession(path, providers=[provider])

    error = relative_error(session.run(None, feed)[0], want)

    print(f"{model} on {provider}: a relative error of {error:.1e} against onnxruntime")
    assert error < 1e-4
    assert {node.provider for node in session.explain().nodes} == {provider}
