"""Makes two runs race, by having their threads take each line of the provider's code together.

If both write to something shared on one line and read it on a later one, one of them must then see
the other's value. Left to chance, two short runs would hardly ever overlap there.

Two first runs in step would each build their own plan. So a first run is instead held at the lines
that later runs skip, while another run finds what it has published so far.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import CodeType, FrameType
from typing import Any

from ortcore._api.session.inference_session import InferenceSession
from ortcore.testing._harness import Harness
from ortcore.testing._verification import Run, suspecting, verify_outputs

_WAIT_S = 0.01
_MISSES_A_RACE = 4
_MISSES_A_LINE = 2
_HOLDS, _HOLD_S = 3, 0.05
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
        self._at_line: Callable[[_Line], object] | None = None
        harness.cleanup.callback(threading.settrace, threading.gettrace())
        threading.settrace(self._enter)

    def race(self, sessions: Sequence[InferenceSession], runs: Sequence[Run]) -> None:
        """Do two runs at once, and check both."""
        start = threading.Barrier(2)

        def work(session: InferenceSession, run: Run) -> list[Any]:
            start.wait()
            return session.run(None, run.feed)

        self._reached, self._patience = {}, _MISSES_A_RACE
        with self._tracing(self._meet) as pool:
            results = list(pool.map(work, sessions, runs))
        self._verify(sessions, results, runs)

    def interrupt(self, load: Callable[[], InferenceSession], first: Run, other: Run) -> None:
        """Hold the first run of new sessions at lines that a second run skips, and do `other`."""
        with load() as session:
            cold, warm = (self._lines_of(session, first) for _ in range(2))
        lines = [line for line in cold if line not in warm]
        for line in lines[:: -(len(lines) // _HOLDS + 1)]:
            with load() as session:
                self._hold(session, line, first, other)

    def _lines_of(self, session: InferenceSession, run: Run) -> dict[_Line, None]:
        lines: dict[_Line, None] = {}
        with self._tracing(lines.setdefault) as pool:
            pool.submit(session.run, None, run.feed).result()
        return lines

    def _hold(self, session: InferenceSession, place: _Line, first: Run, other: Run) -> None:
        def at_line(line: _Line) -> None:
            if line == place and once.acquire(blocking=False):
                others.append(pool.submit(session.run, None, other.feed))
                wait(others, _HOLD_S)  # It may be waiting for a lock that this run holds.

        once = threading.Lock()
        others: list[Future[list[Any]]] = []
        with self._tracing(at_line) as pool:
            results = [pool.submit(session.run, None, first.feed).result()]
        results += [future.result() for future in others]
        self._verify([session] * len(results), results, [first] + [other] * len(others))

    def _verify(
        self, sessions: Sequence[InferenceSession], results: Sequence[Any], runs: Sequence[Run]
    ) -> None:
        with suspecting(_SHARED):
            for session, result, run in zip(sessions, results, runs, strict=True):
                verify_outputs(self._harness, session, result, run)

    @contextlib.contextmanager
    def _tracing(self, at_line: Callable[[_Line], object]) -> Iterator[ThreadPoolExecutor]:
        """Yield two threads. They and the streams call `at_line` at each line of the provider."""
        self._at_line = at_line
        try:
            with ThreadPoolExecutor(2) as pool:
                yield pool
        finally:
            self._at_line = None

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__", "")
        ours = self._at_line and _is_providers(module, frame.f_code.co_filename, self._package)
        return self._trace if ours else None

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and (at_line := self._at_line):
            at_line((frame.f_code, frame.f_lineno))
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
                if self._patience <= 0:
                    self._at_line = None


@functools.cache
def _is_providers(module: str, filename: str, package: str) -> bool:
    top = module.partition(".")[0]
    if top in ("ortcore", "ortcore_providers") or top in sys.stdlib_module_names:
        return False
    return top == package or not filename.startswith((*_LIBRARIES, "<"))
