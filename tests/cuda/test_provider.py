"""The provider without a GPU: absent, or in a process that has the stand-ins."""

import importlib.util
import subprocess
import sys

import pytest

import ortcore
from ortcore.errors import Unavailable
from ortcore_cuda import CudaProvider
from tests.cuda import standin
from tests.support.models import unary

needs_extras = pytest.mark.skipif(bool(standin.missing()), reason=standin.missing() or "")


def python(*arguments, env=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=env, cwd=standin.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_cpu_session_imports_nothing_of_cuda():
    code = (
        "import sys, ortcore; from tests.support.models import unary;"
        "ortcore.InferenceSession(unary('Relu'));"
        "print(sorted(name for name in sys.modules if 'cuda' in name))"
    )
    assert python("-W", "error", "-c", code) == "[]\n"


@pytest.mark.filterwarnings("error")
def test_without_the_extra_it_is_absent_and_a_request_gives_the_remedy(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "cuda" else find_spec(n)
    )
    manager = ortcore.SessionManager()
    assert CudaProvider.name not in manager.get_available_providers()
    with pytest.raises(Unavailable, match=r"pip install 'ortcore\[cuda\]'"):
        ortcore.InferenceSession(unary("Relu"), providers=[CudaProvider.name], manager=manager)


@needs_extras
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"STANDIN_NVML": "", "STANDIN_INIT_STATUS": "100"}, "finds no GPU"),
        ({"STANDIN_NVML": "", "STANDIN_INIT_STATUS": "803"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"STANDIN_DRIVER_VERSION": "12040"}, "supports CUDA 12.4, but 13.0"),
        ({"STANDIN_NVML": "Old,6,1,-1"}, "Old has compute capability 6.0"),
        ({"STANDIN_NVML": "", "STANDIN_MAJOR": "6"}, "compute capability 6.0"),
        ({"CUDA_VISIBLE_DEVICES": "5"}, "finds no GPU: CUDA_VISIBLE_DEVICES is '5'"),
    ],
)
def test_an_unfit_machine_says_what_is_missing(setting, message):
    code = (
        "import ortcore_cuda, ortcore_providers\n"
        "try: ortcore_cuda.CudaProvider().devices()\n"
        "except ortcore_providers.Unavailable as error: print(error)"
    )
    assert message in python("-c", code, env=standin.environment(**setting))


@needs_extras
def test_small_networks_run_on_the_standins():
    """`make test-cuda` runs all of tests/cuda/device, and `ortcore check`."""
    tests = ["tests/cuda/device/test_networks.py", "-k", "as_one_graph and float32"]
    assert "3 passed" in python("-m", "pytest", *tests, env=standin.environment())
