"""The one executor behind `run`, `run_with_ort_values` and `run_with_iobinding`."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from threading import active_count, get_ident
from typing import TYPE_CHECKING, Any

from ortcore import _execution
from ortcore._execution.context import NOT_FED, Destination, RunSettings
from ortcore._execution.delivery import OutputDelivery, bound_in_place
from ortcore._execution.direct import DirectRun
from ortcore._execution.prepared import PreparedBinding
from ortcore._forking import watch_forks
from ortcore._lifetimes import WeakValues
from ortcore._memory.copies import tensors_in
from ortcore._memory.device import owner_of
from ortcore._memory.failed_outputs import check_readable, failures, has_failed, note_written
from ortcore._memory.pending_work import PendingWork
from ortcore._planning.aliases import find_aliases
from ortcore._planning.compiled_session import CompiledSession
from ortcore.errors import Fail, InvalidArgument, OrtError
from ortcore_providers import Data, Tensor
from ortcore_providers._for_core import Lock

if TYPE_CHECKING:
    from ortcore._execution.trace import Trace

_CLOSE_POLL_S = 0.001

_executors: WeakValues[int, Executor] = WeakValues()


class Executor:
    """Runs a plan from any number of threads, until it is closed."""

    def __init__(
        self, compiled: CompiledSession, output_names: Sequence[str], trace: Trace | None = None
    ) -> None:
        self._preparation: CompiledSession | None = compiled
        plan = compiled.plan
        self._positions = {name: index for index, name in enumerate(output_names)}
        self._aliases = find_aliases(plan, output_names)
        backends = compiled.backends
        self._resources = {each.device: (each.arena, each.backend.stream) for each in backends}
        exclusive = any(not each.backend.concurrent or each.backend.stream for each in backends)
        self._exclusive = Lock() if exclusive else contextlib.nullcontext()
        self._may_defer = all(each.backend.concurrent for each in backends)
        self._range_checked = [each.device for each in backends if each.checks_range]
        self.trace = trace
        self._untraced = None if exclusive else DirectRun.of(compiled)
        self._direct = None if trace else self._untraced
        self._closing = Lock()
        self.successor: Executor | None = None
        """The executor that replaces this one. It takes the runs that race with `close`."""
        # What each input holds if it is not fed: its default, or else an empty optional.
        self._unfed = {
            value.name: NOT_FED if value in compiled.overridable else None
            for value in plan.graph.inputs
        }
        # The threads in a run. Appending and removing are atomic, even under Ctrl-C.
        self._running: list[int] = []
        watch_forks(self)
        _executors[id(self)] = self

    @property
    def compiled(self) -> CompiledSession:
        if (compiled := self._preparation) is not None:
            return compiled
        if self.successor is None:
            raise Fail("The session has been closed.")
        return self.successor.compiled

    def check_open(self) -> None:
        """Raise `Fail` if the session has been closed."""
        _ = self.compiled

    def run_plain(self, feed: object, names: Any = None) -> list[Any] | None:
        """Run one host program on plain arrays, without the plan's overhead.

        `names` is None for all outputs, or a list of distinct ones. Returns None, having done
        nothing, for any other model, feed or names. Results are arrays.
        """
        if names is not None:
            try:
                wanted = [*map(self._positions.__getitem__, names)] if type(names) is list else []
            except (KeyError, TypeError):
                return None
            if not wanted or len({*wanted}) < len(wanted):
                return None
            arrays = self.run_plain(feed)
            return arrays and [*map(arrays.__getitem__, wanted)]
        thread = get_ident()
        try:
            self._running.append(thread)
            direct = self._direct
            return None if direct is None else direct.run(feed)
        finally:
            self._running.remove(thread)

    def prepare(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Destination]
    ) -> PreparedBinding | None:
        """Return what `run_prepared` takes, if the model and a checked binding allow."""
        direct = self._direct
        if direct is None:
            return None
        in_place = bound_in_place(self._aliases, inputs, outputs)
        return direct.prepare(inputs, outputs, self._positions, in_place)

    def run_prepared(
        self, prepared: PreparedBinding, settings: RunSettings | None
    ) -> dict[str, Data] | None:
        """Like `run_plain`, for a binding. Return None, having done nothing, if it needs `run`."""
        thread = get_ident()
        try:
            self._running.append(thread)
            direct = self._direct
            return None if direct is None else direct.run_prepared(prepared, settings)
        finally:
            self._running.remove(thread)

    def run(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Destination],
        settings: RunSettings,
        defer: bool = False,
        owners: object = None,
    ) -> tuple[list[Data], PendingWork]:
        """Return the outputs, in order. With `defer`, they are complete once the work finishes.

        Deferred work holds `owners`, which keep borrowed inputs and outputs alive.
        """
        thread = get_ident()
        try:
            self._running.append(thread)
            compiled = self._preparation
            if compiled is None and self.successor is not None:
                return self.successor.run(inputs, outputs, settings, defer, owners)
            compiled = compiled or self.compiled
            plan = compiled.plan
            settings.check_cancelled()
            trace = self.trace if self.trace is not None and self.trace.is_open else None
            if trace is not None:
                settings = dataclasses.replace(settings, profiler=settings.profiler or trace)
                start_ns = time.monotonic_ns()
            if self._range_checked:
                settings = dataclasses.replace(settings, range_checked=self._range_checked)
            for name, data in inputs.items():
                for tensor in tensors_in(data):
                    check_readable(tensor, name)
            given = [inputs.get(name, unfed) for name, unfed in self._unfed.items()]
            in_place = bound_in_place(self._aliases, inputs, outputs)
            delivery = OutputDelivery(given, outputs, in_place)
            destinations = {
                plan.outputs[self._positions[name]]: place
                for name, place in outputs.items()
                if place is not None and name not in delivery.over_inputs
            }
            with self._exclusive, PendingWork(compiled.host, self._resources) as work:
                work.trace = trace
                results = _execution.Run(work, settings, destinations).execute(plan, given, {})
                wanted = {name: results[self._positions[name]] for name in outputs}
                delivered = delivery.deliver(wanted, work)
                if failures:
                    _note_rewritten(delivered, work)
                if defer and self._may_defer:
                    work.defer((given, results, delivered, owners), tensors_in(delivered))
            if trace is not None:
                trace.record_run(start_ns, time.monotonic_ns())
            return delivered, work
        except OrtError as error:
            _blame_missing_handle(error, inputs, outputs)
            raise
        finally:
            self._running.remove(thread)

    def is_running(self) -> bool:
        return bool(self._running)

    def end_trace(self) -> str:
        """Write the profile, if one is being taken, and return its path."""
        path = "" if self.trace is None else self.trace.end()
        with self._closing:
            self._direct = self._untraced
        return path

    def close(self) -> None:
        """Refuse new runs, and release everything once those in progress have ended."""
        if get_ident() in self._running:
            raise Fail("A session cannot be closed from inside its own run.")
        with self._closing:
            before = self._preparation, self._direct
            self._preparation = self._direct = None
            try:
                while self._running:
                    time.sleep(_CLOSE_POLL_S)
            except BaseException:
                self._preparation, self._direct = before
                raise
            compiled, self._untraced, self._resources = before[0], None, {}
            del before
            if compiled is not None:
                compiled.close()
            if self.trace is not None:
                self.trace.timings.clear()  # It holds the graph.
            self.end_trace()

    def after_fork(self) -> None:
        self._running[:] = [thread for thread in self._running if thread == get_ident()]


def _blame_missing_handle(
    error: OrtError, inputs: Mapping[str, Data], outputs: Mapping[str, Destination]
) -> None:
    """Raise a clearer error if a provider stumbled on the None that is a pointer's handle."""
    if error.__cause__ is None or "None" not in str(error.__cause__):
        return
    bound = [(name, place) for name, place in outputs.items() if isinstance(place, Tensor)]
    for name, data in [*inputs.items(), *bound]:
        for buffer in [tensor.buffer for tensor in tensors_in(data) if tensor.nbytes]:
            if buffer.handle is None and (device := owner_of(buffer)) and not device.is_host:
                raise InvalidArgument(
                    f"{name!r} is bound to a pointer that ortcore did not allocate, so its buffer "
                    f"has no handle, and {device.provider.name} seems to need one. Bind an "
                    "OrtValue instead, or have the provider implement Allocator.handle_for. "
                    f"The failure was: {error}"
                ) from error


def _note_rewritten(outputs: list[Data], work: PendingWork) -> None:
    """Clear the failure marks on `outputs`, once this run is known to have succeeded."""
    if tensors := [tensor for tensor in tensors_in(outputs) if has_failed(tensor)]:
        work.synchronize()
        note_written(tensors)


@atexit.register
def _close_at_exit() -> None:
    """Close the sessions, unless daemon threads are alive, which may still be running them."""
    is_alone = active_count() == 1
    with contextlib.ExitStack() as later:
        for _, executor in _executors.items():
            if is_alone and not executor.is_running():
                later.callback(executor.close)
            elif executor.trace is not None:
                later.callback(executor.trace.end)
