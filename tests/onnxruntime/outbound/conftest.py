import pytest

from tests.support.in_onnxruntime import CPU, SIMULATED, registered

WEBGPU = pytest.param("OrtcoreWebGpuExecutionProvider", marks=pytest.mark.bridge)


@pytest.fixture(params=[CPU, SIMULATED, WEBGPU])
def provider(request):
    with registered(request.param) as name:
        yield name


@pytest.fixture
def cpu():
    with registered(CPU) as name:
        yield name


@pytest.fixture
def simulated():
    with registered(SIMULATED) as name:
        yield name
