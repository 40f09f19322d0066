"""The core's side of `Bridge`, with one that has nothing to do with onnxruntime."""

import pytest

from ortcore import InferenceSession, SessionManager
from ortcore.errors import Fail, Unavailable
from ortcore_providers import Bridge, Provider
from ortcore_providers._reference.provider import ReferenceDevice
from tests.support.models import ramp, unary

CUDA = "CUDAExecutionProvider"


class Named(Provider):
    contract_version = 1

    def __init__(self, name):
        self.name = name

    def devices(self):
        device = ReferenceDevice()
        device.emulated = False
        return [device]


class FakeBridge(Bridge):
    """Loads "libraries" whose one provider is named for the file."""

    name = "FakeExecutionProvider"
    contract_version = 1

    def __init__(self):
        self.loaded = set()

    def devices(self):
        raise AssertionError("a bridge is not asked for its devices until it is named")

    def find_provider(self, name):
        return Named(name) if name == "FarExecutionProvider" else None

    def load_provider_library(self, name, path):
        self.loaded.add(name)
        return [Named(path.rpartition("/")[2])]

    def unload_provider_library(self, name):
        self.loaded.remove(name)


@pytest.fixture
def bridge():
    return FakeBridge()


@pytest.fixture
def manager(bridge):
    manager = SessionManager()
    manager.unregister("OnnxruntimeExecutionProvider")
    manager.register(bridge)
    return manager


def test_a_bridge_supplies_a_name_that_is_not_installed(manager):
    session = InferenceSession(unary("Neg"), providers=["FarExecutionProvider"], manager=manager)
    assert session.explain().nodes[0].provider == "FarExecutionProvider"
    assert session.run(None, {"x": ramp(1)})[0] == -1


def test_a_library_takes_an_installed_name_until_it_is_unregistered(manager, bridge):
    installed = manager._registry.registrations[CUDA]
    manager.register_execution_provider_library("vendor", CUDA)
    assert manager.get_available_providers()[0] == CUDA
    session = InferenceSession(unary("Neg"), providers=[CUDA], manager=manager)
    with pytest.raises(Fail, match="Cannot unregister the library 'vendor': it is used by"):
        manager.unregister_execution_provider_library("vendor")
    session.close()
    manager.unregister_execution_provider_library("vendor")
    assert (bridge.loaded, manager._registry.registrations[CUDA]) == (set(), installed)


def test_a_refused_library_is_unloaded(manager, bridge):
    manager.register_execution_provider_library("one", "AcmeExecutionProvider")
    for name, path, reason in (
        ("one", "OtherExecutionProvider", "already a library named 'one'"),
        ("two", "AcmeExecutionProvider", "that name is taken"),
        ("two", "CPUExecutionProvider", "that name is taken"),
    ):
        with pytest.raises(Fail, match=reason):
            manager.register_execution_provider_library(name, path)
    with pytest.raises(Fail, match="the registered libraries are 'one'"):
        manager.unregister_execution_provider_library("two")
    assert bridge.loaded == {"one"}


def test_a_manager_without_a_bridge_says_so():
    with pytest.raises(Unavailable, match="No provider of this SessionManager hosts native"):
        SessionManager(discover=False).register_execution_provider_library("acme", "libacme.so")
