"""Listing, over a made-up PyTorch and a made-up machine. These need no real PyTorch."""

import importlib.machinery
import importlib.util
import subprocess
import sys

import pytest

import ortcore
from ortcore.errors import InvalidArgument, Unavailable
from ortcore_torch import RocmProvider, TorchProvider, _listing
from tests.support.models import unary

VARIABLES = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that installs a build of PyTorch, and makes files under the root."""
    spec = importlib.machinery.ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: spec if n == "torch" else find_spec(n)
    )
    monkeypatch.setattr(_listing, "ROOT", tmp_path)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def make(files, hip=None, cuda=None, release="2.13.0"):
        version = f"__version__ = {release!r}\ncuda: Optional[str] = {cuda!r}\nhip: str = {hip!r}\n"
        for name, text in {"version.py": version, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


def amd(gpus, hidden=0):
    """The kernel's files for a CPU and some GPUs, of which a container is not given the last."""
    files = {"dev/kfd": "", "sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\n"}
    for index in range(gpus + hidden):
        text = f"cpu_cores_count 0\nsimd_count 1216\ndrm_render_minor {128 + index}\n"
        files[f"sys/class/kfd/kfd/topology/nodes/{index + 1}/properties"] = text
    return files | {f"dev/dri/renderD{128 + index}": "" for index in range(gpus)}


@pytest.mark.parametrize(
    ("files", "hip", "message"),
    [
        (amd(1), None, "PyTorch 2.13.0 is not a ROCm build"),
        ({}, "7.1", "/dev/kfd cannot be opened"),
        (amd(0, hidden=1), "7.1", "offers no GPU"),
    ],
)
def test_rocm_says_what_is_missing(machine, files, hip, message):
    machine(files, hip)
    with pytest.raises(Unavailable, match=message):
        RocmProvider().devices()


@pytest.mark.parametrize("provider", [RocmProvider, TorchProvider])
def test_a_missing_extra_is_named(monkeypatch, provider):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r"pip install 'ortcore\[torch\]'"):
        provider().devices()


@pytest.mark.parametrize("provider", [RocmProvider, TorchProvider])
def test_a_pytorch_that_is_too_old_is_not_offered(machine, provider):
    machine(amd(1), hip="6.4", release="2.9.1+rocm6.4")
    with pytest.raises(Unavailable, match=r"version 2\.9\.1\+rocm6\.4, but 2\.11 or later"):
        provider().devices()
    machine({}, hip="7.1", release="2.11.0a0+git70d99e9")
    assert provider().devices()


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({}, 3),
        ({"HIP_VISIBLE_DEVICES": "2,0", "CUDA_VISIBLE_DEVICES": "1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "1,7,0"}, 1),
        ({"ROCR_VISIBLE_DEVICES": "GPU-5f,2", "HIP_VISIBLE_DEVICES": "1,2"}, 1),
    ],
)
def test_rocm_offers_the_visible_gpus(machine, monkeypatch, environment, count):
    machine(amd(3, hidden=1), hip="7.1")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    identities = [device.identity for device in RocmProvider().devices()]
    assert [(each.vendor_id, each.device_id) for each in identities] == [
        (0x1002, index) for index in range(count)
    ]


def available():
    manager = ortcore.SessionManager()
    return list(dict.fromkeys(device.ep_name for device in manager.get_ep_devices()))


def test_a_gpu_is_offered_before_the_cpu_provider_and_pytorchs_cpu_never_is(machine):
    machine({})
    assert not {TorchProvider.name, RocmProvider.name} & set(available())
    machine(amd(1), hip="7.1")
    assert available()[-3:] == [RocmProvider.name, TorchProvider.name, "CPUExecutionProvider"]


def test_the_cpu_is_numbered_after_the_gpus(machine):
    machine({"dev/nvidia0": "", "dev/nvidia3": "", "dev/nvidiactl": ""}, cuda="13.0")
    provider = TorchProvider()
    devices = provider.devices()
    assert [device.identity.device_id for device in devices] == [0, 1, 2]
    for name, index in {"cuda": 0, "cuda:1": 1, "cpu": 2, "cpu:0": 2}.items():
        assert provider.find_device(provider.options(name)) is devices[index]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Torch", {"device": "cuda 1"}, "such as 'cpu' or 'cuda:1', not 'cuda 1'"),
        ("Torch", {"device": "cpu", "device_id": 0}, "device_id is 0, but others name .* 1"),
        ("ROCM", {"device_id": 1}, "has no device 1"),
        ("ROCM", {"gpu_mem_limit": 0}, "positive size"),
        ("ROCM", {"gpu_external_alloc": 1 << 20}, "needs gpu_external_alloc and gpu_external_free"),
        ("ROCM", {"user_compute_stream": 7}, "must be an address"),
        ("ROCM", {"tunable_op_tuning_enable": 1}, "needs tunable_op_enable"),
    ],
)
def test_bad_options_are_refused(machine, name, options, message):
    machine(amd(1), hip="7.1")
    providers = [(f"{name}ExecutionProvider", options)]
    with pytest.raises(InvalidArgument, match=message):
        ortcore.InferenceSession(
            unary("Neg"), providers=providers, manager=ortcore.SessionManager()
        )


def test_listing_imports_neither_pytorch_nor_the_kit():
    script = """
import sys, ortcore
ortcore.get_available_providers(), ortcore.get_ep_devices()
assert "ortcore_torch._listing" in sys.modules
assert not {"torch", "array_api_compat", "ortcore_providers._kernels"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
