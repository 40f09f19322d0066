import numpy as np
import pytest

from ortcore import InferenceSession, SessionManager
from ortcore.testing import assert_no_allocations, assert_no_copies, assert_no_leaks, assert_runs_on
from ortcore.testing._checks.model_builder import ModelBuilder

CPU, SIMULATED = "CPUExecutionProvider", "SimulatedExecutionProvider"
FEED = {"x": np.ones(5, np.float32)}


@pytest.fixture
def manager():
    return SessionManager()


def load(manager, provider):
    net = ModelBuilder()
    model = net.model([net("Tanh", net("Relu", net.input("x", np.float32, [5])))], np.float32)
    return InferenceSession(model, providers=[provider], manager=manager)


def test_no_copies(manager):
    host, device = load(manager, CPU), load(manager, SIMULATED)
    with assert_no_copies():
        host.run(None, FEED)
    with pytest.raises(AssertionError, match="there were 2, of 40 bytes"), assert_no_copies():
        device.run(None, FEED)


def test_no_allocations(manager):
    session = load(manager, SIMULATED)
    cold = pytest.raises(AssertionError, match="blocks of default memory on Simulated")
    with cold, assert_no_allocations(manager):
        session.run(None, FEED)
    with assert_no_allocations(manager):
        session.run(None, FEED)
    strict = assert_no_allocations(manager, pooled=True)
    with pytest.raises(AssertionError, match="buffers of default memory"), strict:
        session.run(None, FEED)


def test_no_leaks(manager):
    with assert_no_leaks(manager), load(manager, SIMULATED) as session:
        session.run(None, FEED)
    kept = []
    with pytest.raises(AssertionError, match="20 bytes of default"), assert_no_leaks(manager):
        kept += load(manager, SIMULATED).run(None, FEED)


def test_runs_on(manager):
    assert_runs_on(load(manager, SIMULATED), SIMULATED)
    split = load(manager, (SIMULATED, {"operators": "Relu"}))
    with pytest.raises(AssertionError, match=r"Tanh node .* is on CPU.*declined: Tanh is not in"):
        assert_runs_on(split, SIMULATED)
