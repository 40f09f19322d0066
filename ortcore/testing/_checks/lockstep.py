"""Makes two runs race, by having their threads take each line of the provider's code together.

If both write to something shared on one line and read it on a later one, one of them must then see
the other's value. Left to chance, two short runs would hardly ever overlap there.
"""

from __future__ import annotations

import collections
import functools
import sys
import sysconfig
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType
from typing import Any

from ortcore._api.session.inference_session import InferenceSession
from ortcore.testing._harness import Harness
from ortcore.testing._verification import Run, suspecting, verify_outputs

_WAIT_S = 0.01
_MISSES_A_RACE = 4
_MISSES_A_LINE = 2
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
        harness.cleanup.callback(threading.settrace, threading.gettrace())
        threading.settrace(self._enter)

    def race(self, sessions: Sequence[InferenceSession], runs: Sequence[Run]) -> None:
        """Do two runs at once, and check both."""
        start = threading.Barrier(2)

        def work(session: InferenceSession, run: Run) -> list[Any]:
            start.wait()
            return session.run(None, run.feed)

        self._reached, self._patience = {}, _MISSES_A_RACE
        try:
            with ThreadPoolExecutor(2) as pool:
                results = list(pool.map(work, sessions, runs))
        finally:
            self._patience = 0
        with suspecting(_SHARED):
            for session, result, run in zip(sessions, results, runs, strict=True):
                verify_outputs(self._harness, session, result, run)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__", "")
        ours = self._patience > 0 and _is_providers(module, frame.f_code.co_filename, self._package)
        return self._meet if ours else None

    def _meet(self, frame: FrameType, event: str, argument: Any) -> Any:
        line = frame.f_code, frame.f_lineno
        if event == "line" and self._patience > 0:
            mine = threading.Event()
            if (first := self._reached.setdefault(line, mine)) is not mine:
                first.set()
            elif self._misses[line] < _MISSES_A_LINE:
                if mine.wait(_WAIT_S):
                    self._misses[line] = min(self._misses[line] - 1, 0)
                else:
                    self._misses[line] += 1
                    self._patience -= 1
        return self._meet


@functools.cache
def _is_providers(module: str, filename: str, package: str) -> bool:
    top = module.partition(".")[0]
    if top in ("ortcore", "ortcore_providers") or top in sys.stdlib_module_names:
        return False
    return top == package or not filename.startswith((*_LIBRARIES, "<"))
