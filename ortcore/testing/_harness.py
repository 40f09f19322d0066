"""The environment of one case: the provider's devices, with guards, in a private manager."""

from __future__ import annotations

import contextlib
import gc
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore._api.devices.manager import SessionManager
from ortcore._api.session.feeds import to_python
from ortcore._api.session.inference_session import InferenceSession
from ortcore._api.session.options import GraphOptimizationLevel, SessionOptions
from ortcore._discovery.registration import Registration
from ortcore._discovery.registry import CPU, REFERENCE
from ortcore._execution.context import Destination
from ortcore._memory.copies import clone, to_host
from ortcore._memory.device import DeviceState, Memory
from ortcore._memory.pending_work import PendingWork
from ortcore._planning.plan import ProgramStep
from ortcore.errors import FallbackWarning, NotImplemented
from ortcore.testing._blocks import RawBlock
from ortcore.testing._guards import Monitor
from ortcore.testing._outcomes import Skipped, Unclaimed
from ortcore.testing._provider_under_test import ProviderUnderTest
from ortcore_providers import Array, Backend, Buffer, Data, ElementType, MemoryKind, Tensor

_MAX_LISTED = 3


class Harness:
    """Creates the sessions and buffers of one case, and checks their memory when it closes."""

    def __init__(self, under_test: ProviderUnderTest, pooled: Collection[MemoryKind] = ()) -> None:
        self.under_test = under_test
        self.name = under_test.name
        self.device = under_test.device
        under_test.tracker.faults.clear()
        self.monitor = Monitor(under_test.tracker.faults, pooled)
        self.manager = SessionManager(discover=False)
        self._registrations = self.manager._registry.registrations
        for provider, devices in under_test.providers:
            entry = self._registrations[provider.name] = Registration(provider, None)
            entry.known_devices = [DeviceState(provider, device) for device in devices]
        self.states = [self.monitor.guard(each) for each in self._registrations[self.name].devices]
        self.state = next(each for each in self.states if each.device is under_test.device)
        self.host = self.manager._registry.host
        self.ran: set[str] = set()
        """The operators that the provider has run itself."""
        self.needs_restart = False
        """Whether the case may have left the device unusable, so the worker must restart."""
        self.cleanup = contextlib.ExitStack()
        self._sessions: weakref.WeakSet[InferenceSession] = weakref.WeakSet()

    def memory(self, kind: MemoryKind) -> Memory:
        if kind not in self.device.allocators:
            raise Skipped(f"the device has no {kind.value.replace('_', '-')} allocator")
        return self.state.memories[kind]

    def block(self, memory: Memory, nbytes: int) -> RawBlock:
        """Return an unguarded block, which is freed when the case ends."""
        block = RawBlock(memory, nbytes)
        self.cleanup.callback(block.free)
        return block

    def session(
        self,
        model: Any,
        *,
        alone: bool = True,
        optimize: bool = True,
        state: DeviceState | None = None,
    ) -> InferenceSession:
        """Load a model, or raise `Unclaimed` if the provider is `alone` and declines any of it."""
        options = SessionOptions()
        if not optimize:
            options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
        if alone:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings = {
            **self.under_test.settings,
            "device_id": (state or self.state).identity.device_id,
        }
        providers: list[Any] = [(self.name, settings)]
        if not alone and self.name == REFERENCE and CPU in self._registrations:
            providers.append(CPU)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FallbackWarning)
                session = InferenceSession(model, options, providers, manager=self.manager)
        except NotImplemented as error:
            _, found, rest = str(error).partition(" declined: ")
            raise Unclaimed((rest if found else str(error)).partition("\n")[0]) from None
        self._sessions.add(session)
        return session

    def all_steps(self, session: InferenceSession) -> list[ProgramStep]:
        return list(session._ortcore.executor.compiled.plan.program_steps())

    def steps(self, session: InferenceSession) -> list[ProgramStep]:
        """Return the session's partitions that are on the provider."""
        return [step for step in self.all_steps(session) if step.backend.name == self.name]

    def backend(self, session: InferenceSession) -> Backend:
        return session._ortcore.executor.compiled.backends[0].backend

    def place(self, array: Array, memory: Memory | None = None) -> Tensor:
        """Copy an array to the device."""
        with PendingWork(self.host) as work:
            return clone(Tensor.from_numpy(array), memory or self.state.default, work)

    def read(self, tensor: Tensor) -> Array:
        """Copy a tensor to a new array."""
        with PendingWork(self.host) as work:
            return np.array(to_host(tensor, work).numpy())

    def read_bytes(self, buffer: Buffer) -> Array:
        return self.read(Tensor(buffer, ElementType.UINT8, [buffer.nbytes]))

    def run_placed(
        self,
        session: InferenceSession,
        inputs: Mapping[str, Data],
        destinations: Sequence[Destination] | None = None,
    ) -> list[Any]:
        """Run as an `IOBinding` does. With no destinations, results are arrays."""
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, destinations or [None] * len(names), strict=True))
        results, _ = session._ortcore.execute(inputs, outputs, None)
        return results if destinations else [to_python(data) for data in results]

    def take_faults(self) -> list[str]:
        """Return the first fault of each kind, since one bug shows in buffer after buffer."""
        firsts: dict[str, str] = {}
        for fault in self.monitor.faults:
            firsts.setdefault(fault.partition(" ")[0], fault)
        self.monitor.faults.clear()
        return list(firsts.values())

    def close(self, report_leaks: bool = True) -> list[str]:
        """Release everything, and return the faults that the guards found."""
        self.monitor.before_allocating = None
        try:
            with self.cleanup:
                for session in list(self._sessions):
                    self.cleanup.callback(session.close)
        finally:
            if self.monitor.leaks():
                gc.collect()
            self.monitor.check_live()
            self.monitor.drain()
            self.manager._registry.retire()
            self.under_test.tracker.forget_freed()
        faults = self.take_faults()
        if report_leaks and (leaks := self.monitor.leaks()):
            faults.append(
                f"Leak: after every session had closed, the provider still held {len(leaks)} "
                f"buffers, among them {'; '.join(sorted(set(leaks))[:_MAX_LISTED])}."
            )
        return faults
