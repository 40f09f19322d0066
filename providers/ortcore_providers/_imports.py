"""Imports modules on first use, in a way that neither Ctrl-C nor `fork` can leave half done.

An interrupted import can leave Python's import lock held, or half of a module's registrations made.
A child that is forked during another thread's import finds that module locked for ever.
"""

from __future__ import annotations

import contextlib
import functools

# Fork handlers run last to first. `logging` takes a lock in its handler that an import may need,
# so that handler must be registered before ours.
import logging  # noqa: F401
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, TypeVar

from ortcore_providers._native import Lock, call_off_main_thread, uninterruptible

_Result = TypeVar("_Result")

_POLL_S = 0.002
# An import that has used no processor time for this long may be deadlocked with its caller.
_STALLED_S = 1.0

# The thread and the CPU clock of each import in progress.
_imports: dict[object, tuple[int, int]] = {}
# Held across a fork, so that no import starts between the wait and the fork itself.
_no_new_imports = Lock()


def import_atomically(name: str) -> ModuleType:
    """Import a module by its full name. Ctrl-C and `fork` wait until the import is complete.

    Use it for a module that is imported on first use. The module may be run on another thread.
    """
    if name not in sys.modules:
        call_importing(functools.partial(__import__, name))
    __import__(name)  # This waits if another thread is still importing it.
    return sys.modules[name]


def import_on_use(package: str, *modules: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package, which finds the names of its `__all__` in `modules`.

    Those are relative to the package. They are imported in order, until one has the name.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in namespace["__all__"]:
            for module in modules:
                if name in (found := vars(import_atomically(f"{package}.{module}"))):
                    return namespace.setdefault(name, found[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def call_importing(load: Callable[[], _Result]) -> _Result:
    """Call a short function that imports or looks for modules. Ctrl-C and `fork` wait for it.

    It runs on another thread. If it is blocked there, it is called again on this one.
    """
    if threading.get_ident() == threading.main_thread().ident and not sys.is_finalizing():
        helper = _Helper(load)
        helper.call()
        if helper.errors:
            raise helper.errors.pop()
        if helper.results:
            return helper.results.pop()
    return delaying_fork(load)


class _Helper(Generic[_Result]):
    """One call on a thread of its own."""

    def __init__(self, load: Callable[[], _Result]) -> None:
        self.results: list[_Result] = []
        self.errors: list[BaseException] = []
        self._load = load
        self._is_started = self._is_over = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    @uninterruptible
    def call(self) -> None:
        """Wait for the call, unless it stalls, as on an import lock that the caller holds."""
        if not self._is_started:
            call_off_main_thread(self._start)
        seen = None
        while not self._is_over and (progress := _progress_elsewhere()) != seen:
            seen = progress
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=_STALLED_S)

    def _start(self) -> None:
        self._is_started = True
        try:
            threading.Thread(target=self._run, name="ortcore-import", daemon=True).start()
        except RuntimeError:
            self._is_over = True  # The process is out of threads.

    def _run(self) -> None:
        try:
            self.results.append(delaying_fork(self._load))
        except BaseException as error:
            self.errors.append(error)
        self._is_over = True
        self._wake.put(None)


def delaying_fork(load: Callable[[], _Result]) -> _Result:
    """Call a function that imports modules. A `fork` on another thread waits for it."""
    token, thread = object(), threading.get_ident()
    try:
        with _no_new_imports:
            _imports[token] = thread, time.pthread_getcpuclockid(thread)
        return load()
    finally:
        _imports.pop(token, None)


def _progress_elsewhere() -> list[int]:
    """Return the processor time so far of each other thread that is importing."""
    times = []
    for thread, clock in _imports.copy().values():
        if thread != threading.get_ident():
            with contextlib.suppress(OSError):  # It has just ended.
                times.append(time.clock_gettime_ns(clock))
    return times


def _wait_for_imports() -> None:
    _no_new_imports.acquire()
    seen, deadline = None, 0.0
    while progress := _progress_elsewhere():
        if progress != seen:
            seen, deadline = progress, time.monotonic() + _STALLED_S
        elif time.monotonic() > deadline:
            return
        try:
            _no_new_imports.release()  # One import may be waiting to start another.
            time.sleep(_POLL_S)
        finally:
            _no_new_imports.acquire()


os.register_at_fork(after_in_child=_imports.clear)
os.register_at_fork(
    before=_wait_for_imports,
    after_in_parent=_no_new_imports.release,
    after_in_child=_no_new_imports.release,
)
