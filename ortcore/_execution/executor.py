"""The one executor behind `run`, `run_with_ort_values` and `run_with_iobinding`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any

from ortcore._execution.context import Destination, RunSettings
from ortcore._execution.delivery import Delivery
from ortcore._execution.direct import DirectRun, Prepared
from ortcore._execution.steps import NOT_FED, execute
from ortcore._forking import Lock, watch_forks
from ortcore._memory.work import Work
from ortcore._planning.preparation import Preparation
from ortcore.errors import Fail
from ortcore_providers import Data

_CLOSE_POLL_S = 0.001


class Executor:
    """Runs a plan from any number of threads, until it is closed."""

    def __init__(self, preparation: Preparation, output_names: Sequence[str]) -> None:
        self._preparation: Preparation | None = preparation
        plan = preparation.plan
        self._positions = {name: index for index, name in enumerate(output_names)}
        backends = preparation.backends
        self._lanes = {each.device: (each.arena, each.backend.stream) for each in backends}
        exclusive = any(not each.backend.concurrent or each.backend.stream for each in backends)
        self._turn = Lock() if exclusive else contextlib.nullcontext()
        self._may_defer = all(each.backend.concurrent for each in backends)
        self._direct = None if exclusive else DirectRun.of(preparation)
        # What each input holds if it is not fed: its default, or else an empty optional.
        self._unfed = {
            value.name: NOT_FED if value in preparation.overridable else None
            for value in plan.graph.inputs
        }
        self._running: list[int] = []  # The threads. Appending and removing are atomic.
        watch_forks(self)

    @property
    def preparation(self) -> Preparation:
        if self._preparation is None:
            raise Fail("The session has been closed.")
        return self._preparation

    def run_plain(self, feed: object) -> list[Any] | None:
        """Run one host program on plain arrays, for all outputs, without the plan's overhead.

        Returns None, having done nothing, for any other model or feed. Results are arrays.
        """
        thread = get_ident()
        self._running.append(thread)
        try:
            direct = self._direct
            return None if direct is None else direct.run(feed)
        finally:
            self._running.remove(thread)

    def prepare(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Destination]
    ) -> Prepared | None:
        """Return what `run_prepared` takes, if the model and a checked binding allow."""
        direct = self._direct
        return None if direct is None else direct.prepare(inputs, outputs, self._positions)

    def run_prepared(self, prepared: Prepared) -> dict[str, Data] | None:
        """`run_plain` for a binding. Returns None, having done nothing, if it needs `run`."""
        thread = get_ident()
        self._running.append(thread)
        try:
            direct = self._direct
            return None if direct is None else direct.run_prepared(prepared)
        finally:
            self._running.remove(thread)

    def run(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Destination],
        settings: RunSettings,
        defer: bool = False,
    ) -> tuple[list[Data], Work]:
        """Return the outputs, in order. With `defer`, they are complete once the work finishes."""
        thread = get_ident()
        self._running.append(thread)
        try:
            preparation = self.preparation
            plan = preparation.plan
            settings.check_cancelled()
            given = [inputs.get(name, unfed) for name, unfed in self._unfed.items()]
            delivery = Delivery(given, outputs)
            destinations = {
                plan.outputs[self._positions[name]]: place
                for name, place in outputs.items()
                if place is not None and name not in delivery.over_inputs
            }
            with self._turn, Work(preparation.host, self._lanes) as work:
                results = execute(plan, given, work, settings, destinations, {})
                wanted = {name: results[self._positions[name]] for name in outputs}
                delivered = delivery.deliver(wanted, work)
                if defer and self._may_defer:
                    work.defer((given, results, delivered))
            return delivered, work
        finally:
            self._running.remove(thread)

    def close(self, wait: bool = True) -> None:
        """Refuse new runs, and release everything once those in progress have ended."""
        if get_ident() in self._running:
            raise Fail("A session cannot be closed from inside its own run.")
        preparation, self._preparation, self._direct = self._preparation, None, None
        try:
            while self._running:
                if not wait:
                    return
                time.sleep(_CLOSE_POLL_S)
        except KeyboardInterrupt:
            self._preparation = preparation
            raise
        self._lanes = {}
        if preparation is not None:
            preparation.close()

    def after_fork(self) -> None:
        self._running[:] = [thread for thread in self._running if thread == get_ident()]
