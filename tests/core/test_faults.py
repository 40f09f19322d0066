"""Whatever a provider or its allocators do, the caller gets an OrtError and nothing leaks."""

import gc
import itertools

import numpy as np
import pytest

from ortcore import InferenceSession, OrtError, SessionManager
from ortcore.errors import DeviceLost, EPFail, OutOfMemory, Unavailable
from ortcore_cpu import ortcore_providers as cpu_providers
from ortcore_providers import (
    Allocator,
    ArenaConfig,
    Claims,
    ElementType,
    HostAllocator,
    MemoryKind,
    Stream,
)
from ortcore_providers._simulated import SimulatedProvider
from tests.support.memories import Unmapped
from tests.support.models import model, node, ramp, tensor, unary, weighted
from tests.support.providers import (
    CPU,
    SIMULATED,
    TOY,
    Toy,
    ToyProgram,
    bytes_in_use,
    manager_with,
    simulated,
)


class Failing(Allocator):
    """Passes calls on, but refuses every allocation once `budget[0]` of them have been made."""

    def __init__(self, inner, budget, live):
        self.inner, self.budget, self.live, self.alignment = inner, budget, live, inner.alignment
        self.address, self.host_address, self.seal = inner.address, inner.host_address, inner.seal

    def allocate(self, nbytes):
        if self.budget[0] <= 0:
            raise OutOfMemory("the test refuses")
        self.budget[0] -= 1
        self.live.append(self.inner.allocate(nbytes))
        return self.live[-1]

    def free(self, handle):
        self.live.remove(handle)
        self.inner.free(handle)


def manager_that_fails(budget, live, monkeypatch):
    """With pooling off, so that every buffer is an allocation that can fail."""
    monkeypatch.setattr("ortcore._memory.weights._SLAB", ArenaConfig(pooled=False))
    monkeypatch.setattr("ortcore._memory.device.ArenaConfig", lambda: ArenaConfig(pooled=False))
    manager = SessionManager(discover=False)
    for provider in [*cpu_providers(), SimulatedProvider()]:
        devices = provider.devices()
        for device in devices:
            allocators = device.allocators.items()
            device.allocators = {kind: Failing(raw, budget, live) for kind, raw in allocators}
        provider.devices = lambda devices=devices: devices
        manager.register(provider)
    return manager


def layers():
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Add", ["a", "bias"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Transpose", ["c"], ["d"]),
        node("MatMul", ["d", "x"], ["y"]),
    ]
    return model(nodes, [tensor("x")], [tensor("y"), tensor("b")], w=ramp(4, 4), bias=ramp(4))


@pytest.mark.parametrize(
    "providers", [[CPU], [SIMULATED], [simulated("MatMul")]], ids=["cpu", "device", "split"]
)
def test_every_allocation_of_a_load_and_a_run_can_fail(providers, monkeypatch):
    budget, live, x = [0], [], ramp(3, 4)
    manager = manager_that_fails(budget, live, monkeypatch)
    want = (x @ ramp(4, 4) + ramp(4)).T @ x

    def fail_in_turn(action, blocks):
        for allowed in itertools.count():
            budget[0] = allowed
            try:
                return allowed, action()
            except OutOfMemory as error:
                assert "the test refuses" in str(error)  # noqa: PT017
            assert blocks is None or len(live) == blocks, f"leak when allocation {allowed} fails"

    gc.disable()  # Memory must come back at once, and not at some later collection.
    try:
        failures, session = fail_in_turn(
            lambda: InferenceSession(layers(), providers=providers, manager=manager), 0
        )
        assert failures >= 2
        failures, results = fail_in_turn(lambda: session.run(None, {"x": x}), None)
        assert failures >= 2
        np.testing.assert_array_equal(results.pop(0), want)
        results.clear()
        session.close()
        assert live == []
    finally:
        gc.enable()


def test_python_running_out_of_memory_as_it_plans_is_an_error_of_ours(monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    manager = manager_with(Toy())
    monkeypatch.setattr("ortcore._api.session.building.Signature", refuse)
    with pytest.raises(OutOfMemory, match="not enough memory to prepare"):
        InferenceSession(weighted("Add", ramp(3)), providers=[TOY], manager=manager)
    manager.unregister(TOY)


def explode(*arguments):
    raise KeyError("boom")


class ExplodingProgram(ToyProgram):
    run = explode


class ExplodingStream(Stream):
    synchronize = explode


class ExplodingSeal(HostAllocator):
    seal = explode


@pytest.mark.parametrize(
    ("attributes", "doing"),
    [
        ({"open": explode}, "opening its device"),
        ({"decline": explode}, "choosing its nodes"),
        ({"compile": explode}, "compiling Add node"),
        ({"allocators": {MemoryKind.READ_ONLY: ExplodingSeal()}}, "seal"),
        ({"create_stream": explode}, "creating a stream"),
        ({"create_stream": ExplodingStream}, "waiting for its stream"),
        ({"program": ExplodingProgram}, "running Add node"),
    ],
)
def test_a_provider_that_raises_is_named_with_what_it_was_doing(attributes, doing):
    manager = manager_with(Toy(**attributes))

    with pytest.raises(OrtError, match=f"{TOY}.* raised KeyError .*{doing}.*boom"):
        InferenceSession(weighted("Add", ramp(3)), providers=[TOY], manager=manager).run(
            None, {"x": ramp(3)}
        )

    manager.unregister(TOY)  # Refused if anything were still held.


@pytest.mark.parametrize("step", ["upload", "download"])
def test_a_copy_that_raises_is_named_and_the_next_run_works(step):
    class Copying(ToyProgram):
        def run(self, inputs, context):
            return [context.upload(-context.download(inputs[0]))]

    manager = manager_with(device := Unmapped(program=Copying))
    with InferenceSession(unary("Neg"), providers=[device.name], manager=manager) as session:
        setattr(device, step, explode)
        with pytest.raises(EPFail, match=f"{device.name} raised KeyError while copying.*boom"):
            session.run(None, {"x": ramp(3)})
        delattr(device, step)
        assert session.run(None, {"x": ramp(3)})[0].tolist() == [-1, -2, -3]
    manager.unregister(device.name)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"open": lambda options: None}, r"in open\(\).*compile"),
        ({"claim": lambda graph, nodes: nodes}, "not Claims"),
        ({"claim": lambda graph, nodes: Claims([nodes, nodes])}, "twice"),
        ({"compile": lambda partition, context: None}, r"lacks the method run\(\)"),
        ({"compile": lambda part, context: context.weight(part.inputs[0])}, "not a constant"),
    ],
)
def test_a_provider_that_breaks_the_contract_is_named(attributes, message):
    with pytest.raises(EPFail, match=f"{TOY}.*{message}"):
        InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(Toy(**attributes)))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda context: [context.empty(ElementType.INT32, [2, 3])], r"int32\[2, 3\]"),
        (lambda context: [context.empty(ElementType.FLOAT, [3, 2])], r"float32\[3, 2\]"),
        (lambda context: [ramp(2, 3)], "a Python ndarray"),
        (lambda context: [None], "None"),
        (lambda context: [], r"\[\]"),
        (lambda context: None, "None"),
    ],
)
@pytest.mark.parametrize("feed", [ramp(2, 3), ramp(2, 3).tolist()], ids=["direct", "planned"])
def test_a_wrong_result_names_the_provider_and_the_node(result, message, feed):
    class Wrong(ToyProgram):
        def run(self, inputs, context):
            return result(context)

    manager = manager_with(Toy(program=Wrong))
    session = InferenceSession(unary("Neg", shape=[2, 3]), providers=[TOY], manager=manager)
    with pytest.raises(EPFail, match=f"{TOY} returned {message}.*Neg node"):
        session.run(None, {"x": feed})


def test_a_lost_device_is_remembered_and_still_closes():
    class Dying(ToyProgram):
        def run(self, inputs, context):
            self.log.append("ran")
            raise DeviceLost("it fell off the bus")

    toy = Toy(program=Dying)
    manager = manager_with(toy)
    session = InferenceSession(weighted("Add", ramp(3)), providers=[TOY], manager=manager)

    for _ in range(2):
        with pytest.raises(DeviceLost, match=r"lost while running Add node.*fell off the bus"):
            session.run(None, {"x": ramp(3)})
    with pytest.raises(Unavailable, match="fell off the bus"):
        InferenceSession(unary("Neg"), providers=[TOY], manager=manager)
    session.close()

    assert toy.log[1:] == ["ran", "program closed", "backend closed"]
    assert bytes_in_use(manager, TOY)["default"] == 0


def test_a_program_that_fails_to_close_stops_nothing_else_from_closing():
    class Stubborn(ToyProgram):
        close = explode

    toy = Toy(program=Stubborn)
    manager = manager_with(toy)
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager)
    with pytest.raises(EPFail, match="closing a program"):
        session.close()
    assert toy.log[-1] == "backend closed"
    manager.unregister(TOY)
