"""Values, views, capsules and bindings in any order, against NumPy arrays that model the bytes."""

import gc
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ortcore import InferenceSession, OrtValue, RunOptions, SessionManager
from tests.support.memories import HOST_ACCESSIBLE, same, simulated_info, value_in
from tests.support.models import model, node, tensor
from tests.support.providers import simulated

pytestmark = pytest.mark.slow

REVERSE = np.eye(4, dtype=np.float32)[::-1]
NODES = [node("MatMul", ["x", "w"], ["t"]), node("Neg", ["t"], ["y"])]
MODEL = model(NODES, [tensor("x", ["n", 4])], [tensor("y")], w=REVERSE)

picks, which = st.integers(0, 99), st.sampled_from([0, 1])
places = st.sampled_from(["host", "device", "shared"])


@dataclass
class Held:
    thing: Any
    expected: np.ndarray
    """One array for all the things that share a buffer."""
    on_host: bool


class Memory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.manager = SessionManager()
        self.sessions = [
            InferenceSession(MODEL, providers=providers, manager=self.manager)
            for providers in (None, [simulated(latency_ms=1)])
        ]
        self.infos = {
            "host": self.sessions[0].get_output_memory_infos()[0],
            "device": simulated_info(manager=self.manager),
            "shared": simulated_info(HOST_ACCESSIBLE, self.manager),
        }
        self.bindings = [session.io_binding() for session in self.sessions]
        self.inputs, self.outputs = [None, None], [None, None]
        self.values, self.views, self.capsules = [], [], []
        self.stamp = 0

    def fresh(self, shape):
        self.stamp += 100
        return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + self.stamp

    def pick(self, index):
        return self.values[index % len(self.values)]

    @initialize()
    def start_bound(self):
        self.allocate("shared", 2)
        for session in (0, 1):
            self.bind_input(session, 0)
            self.bind_output_to_memory(session, "shared")

    @rule(place=places | st.just("numpy"), rows=st.sampled_from([0, 2, 2, 2, 40]))
    def allocate(self, place, rows):
        content = self.fresh((rows, 4))
        if place == "numpy":
            value = OrtValue.ortvalue_from_numpy(content.copy())
        else:
            value = value_in(self.infos[place], content)
        self.values.append(Held(value, content, place != "device"))

    @precondition(lambda self: self.values)
    @rule(index=picks)
    def view(self, index):
        held = self.pick(index)
        expected = held.expected if held.on_host else held.expected.copy()
        self.views.append(Held(held.thing.numpy(), expected, True))

    @precondition(lambda self: self.values)
    @rule(index=picks, version=st.sampled_from([None, (1, 0)]))
    def export(self, index, version):
        held = self.pick(index)
        capsule = held.thing.__dlpack__(max_version=version, dl_device=(1, 0))
        expected = held.expected if held.on_host else held.expected.copy()
        self.capsules.append(Held(capsule, expected, True))

    @precondition(lambda self: self.capsules)
    @rule()
    def consume(self):
        held = self.capsules.pop(0)
        self.values.append(Held(OrtValue.from_dlpack(held.thing), held.expected, True))

    @precondition(lambda self: self.values)
    @rule(index=picks)
    def update(self, index):
        held = self.pick(index)
        held.expected[...] = self.fresh(held.expected.shape)
        held.thing.update_inplace(held.expected.copy())

    @precondition(lambda self: self.values)
    @rule(session=which, index=picks)
    def bind_input(self, session, index):
        self.bindings[session].bind_ortvalue_input("x", self.pick(index).thing)
        self.inputs[session] = self.pick(index).expected

    @precondition(lambda self: self.values)
    @rule(session=which, index=picks)
    def bind_output_to_value(self, session, index):
        self.bindings[session].bind_ortvalue_output("y", self.pick(index).thing)
        self.outputs[session] = self.pick(index).expected

    @rule(session=which, place=places)
    def bind_output_to_memory(self, session, place):
        self.bindings[session].bind_output("y", memory_info=self.infos[place])
        self.outputs[session] = place

    @rule(session=which, times=st.sampled_from([1, 3]), wait=st.booleans())
    def run(self, session, times, wait):
        options = None if wait else RunOptions()
        if options:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        x, y = self.inputs[session], self.outputs[session]
        if not isinstance(y, str) and y.shape != x.shape:
            self.bind_output_to_memory(session, y := "device")
        for _ in range(times):
            self.sessions[session].run_with_iobinding(self.bindings[session], options)
            if isinstance(y, str):
                (value,) = self.bindings[session].get_outputs()
                assert (value.device_name() == "cpu") == (y == "host")
                self.values.append(Held(value, -x[:, ::-1], y != "device"))
            else:
                y[...] = -x[:, ::-1]
        if not isinstance(y, str):
            self.bindings[session].synchronize_outputs()  # Views of it cannot wait for themselves.

    @rule(kind=st.sampled_from(["values", "views", "capsules"]), index=picks)
    def drop(self, kind, index):
        if things := getattr(self, kind):
            del things[index % len(things)]

    @rule()
    def collect(self):
        gc.collect(1)

    @invariant()
    def nothing_is_stale(self):
        # Newest first, since reading any value on a device waits for all the work there.
        for held in reversed(self.values):
            same(held.thing.numpy(), held.expected)
        for held in self.views:
            same(held.thing, held.expected)

    def teardown(self):
        for session in self.sessions:
            session.close()
        self.values = self.views = self.capsules = self.bindings = None
        for device in self.manager.get_ep_devices(include_emulated=True):
            for kind, stats in device.allocator_stats().items():
                assert (stats.bytes_in_use, stats.bytes_reserved) == (0, 0), (device, kind)


TestMemory = Memory.TestCase
TestMemory.settings = settings(max_examples=40, stateful_step_count=40)
