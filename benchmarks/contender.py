"""One runtime with one model, in a process of its own that is frozen between its turns."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.runtimes import RUNTIMES, Run
from benchmarks.workloads import Feed


@dataclass(frozen=True)
class FirstPass:
    load_seconds: float
    memory_bytes: int  # How far the resident set rose during the pass.
    outputs: list[Sequence[Any]]


class Contender:
    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection = connection
        self._pid = pid
        self.first_pass: FirstPass = connection.recv()
        self._freeze()

    def take_turn(self, seconds: float) -> float:
        """Run for about this long, and return the median time of a call."""
        os.kill(self._pid, signal.SIGCONT)
        self._connection.send(seconds)
        median: float = self._connection.recv()
        self._freeze()
        return median

    def _freeze(self) -> None:
        """Keep the runtime's spinning threads from taking processors from its rival."""
        os.kill(self._pid, signal.SIGSTOP)


@contextlib.contextmanager
def contender(runtime: str, model: str, feeds: list[Feed], threads: int) -> Iterator[Contender]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, runtime, model, feeds, threads))
    process.start()
    theirs.close()
    try:
        assert process.pid is not None
        yield Contender(ours, process.pid)
    finally:
        process.kill()
        process.join()


def _serve(
    connection: Connection, runtime: str, model: str, feeds: list[Feed], threads: int
) -> None:
    load = RUNTIMES[runtime]()
    start = time.perf_counter()
    run = load(model, threads)
    load_seconds = time.perf_counter() - start

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident set.
    before = _peak_resident_bytes()
    outputs = [run(feed) for feed in feeds]
    connection.send(FirstPass(load_seconds, _peak_resident_bytes() - before, outputs))
    while True:
        connection.send(_median_call_seconds(run, feeds, connection.recv()))


def _median_call_seconds(run: Run, feeds: list[Feed], seconds: float) -> float:
    run(feeds[0])  # Wakes the threads, and takes the caches back from the rival.
    passes: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not passes:
        for feed in feeds:
            run(feed)
        passes.append(time.perf_counter() - start)
    return statistics.median(passes) / len(feeds)


def _peak_resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
