"""Makes two runs race, by having their threads take each line of the provider's code together.

If both write to something shared on one line and read it on a later one, one of them must then see
the other's value. Left to chance, two short runs would hardly ever overlap there.

Two first runs in step would each build their own plan. So a first run is instead held at the lines
that later runs skip, while another run finds what it has published so far.
"""

from __future__ import annotations

import collections
import functools
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import CodeType, FrameType
from typing import Any

from ortcore._api.session.inference_session import InferenceSession
from ortcore.testing._harness import Harness
from ortcore.testing._verification import Run, suspecting, verify_outputs

_WAIT_S = 0.01
_MISSES_A_RACE = 4
_MISSES_A_LINE = 2
_INTERRUPTIONS = 8
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SHARED = (
    "a race on something that the two runs share, such as a scratch buffer, a plan or a kernel's "
    "arguments. Take workspace from RunContext.empty, or hold a lock"
)

_Line = tuple[CodeType, int]


class Lockstep:
    """Create it before the sessions, so that the threads of their streams are in step too."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._package = type(harness.under_test.provider).__module__.partition(".")[0]
        # Threads never meet on a line that is inside a lock, so such lines are soon given up.
        self._misses: collections.Counter[_Line] = harness.under_test.cache.setdefault(
            Lockstep, collections.Counter()
        )
        self._reached: dict[_Line, threading.Event] = {}
        self._patience = 0
        self._at_line: Callable[[_Line], None] = self._meet
        harness.cleanup.callback(threading.settrace, threading.gettrace())
        threading.settrace(self._enter)

    def race(self, sessions: Sequence[InferenceSession], runs: Sequence[Run]) -> None:
        """Do two runs at once, and check both."""
        start = threading.Barrier(2)

        def work(session: InferenceSession, run: Run) -> list[Any]:
            start.wait()
            return session.run(None, run.feed)

        self._reached, self._patience, self._at_line = {}, _MISSES_A_RACE, self._meet
        try:
            with ThreadPoolExecutor(2) as pool:
                results = list(pool.map(work, sessions, runs))
        finally:
            self._patience = 0
        with suspecting(_SHARED):
            for session, result, run in zip(sessions, results, runs, strict=True):
                verify_outputs(self._harness, session, result, run)

    def interrupt(self, session: InferenceSession, first: Run, other: Run) -> None:
        """Do `first`, and `other` at each line of it that the last race did not reach."""
        seen, idle = set(self._reached), threading.Lock()
        others: list[Future[list[Any]]] = []

        def run_other() -> list[Any]:
            try:
                return session.run(None, other.feed)
            finally:
                idle.release()

        def at_line(line: _Line) -> None:
            if line not in seen and idle.acquire(blocking=False):
                seen.add(line)
                self._patience -= 1
                others.append(pool.submit(run_other))
                wait(others[-1:], _WAIT_S)  # It may be waiting for a lock that this run holds.

        self._patience, self._at_line = _INTERRUPTIONS, at_line
        with ThreadPoolExecutor(2) as pool:
            try:
                results = pool.submit(session.run, None, first.feed).result()
            finally:
                self._patience = 0
        with suspecting(_SHARED):
            verify_outputs(self._harness, session, results, first)
            for future in others:
                verify_outputs(self._harness, session, future.result(), other)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__", "")
        ours = self._patience > 0 and _is_providers(module, frame.f_code.co_filename, self._package)
        return self._trace if ours else None

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self._patience > 0:
            self._at_line((frame.f_code, frame.f_lineno))
        return self._trace

    def _meet(self, line: _Line) -> None:
        mine = threading.Event()
        if (first := self._reached.setdefault(line, mine)) is not mine:
            first.set()
        elif self._misses[line] < _MISSES_A_LINE:
            if mine.wait(_WAIT_S):
                self._misses[line] = min(self._misses[line] - 1, 0)
            else:
                self._misses[line] += 1
                self._patience -= 1


@functools.cache
def _is_providers(module: str, filename: str, package: str) -> bool:
    top = module.partition(".")[0]
    if top in ("ortcore", "ortcore_providers") or top in sys.stdlib_module_names:
        return False
    return top == package or not filename.startswith((*_LIBRARIES, "<"))
