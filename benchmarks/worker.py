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
class WarmUp:
    outputs: list[Sequence[Any]]


@dataclass(frozen=True)
class Turn:
    seconds: float  # The median time of a call.
    waiting: float  # How many threads, on average, were ready to run but had no processor.


class Contender:
    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection = connection
        self._pid = pid
        self.warm_up: WarmUp = connection.recv()
        self._freeze()

    def take_turn(self, seconds: float) -> Turn:
        """Run for about this long."""
        os.kill(self._pid, signal.SIGCONT)
        self._connection.send(seconds)
        turn: Turn = self._connection.recv()
        self._freeze()
        return turn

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
    run = RUNTIMES[runtime]()(model, threads)
    for feed in feeds:  # A runtime may plan its memory on seeing a shape again.
        run(feed)
    connection.send(WarmUp([run(feed) for feed in feeds]))
    while True:
        connection.send(_take_turn(run, feeds, connection.recv()))


def _take_turn(run: Run, feeds: list[Feed], seconds: float) -> Turn:
    run(feeds[0])  # Wakes the threads, and takes the caches back from the rival.
    passes: list[float] = []
    waited = _seconds_waited()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not passes:
        for feed in feeds:
            run(feed)
        passes.append(time.perf_counter() - start)
    return Turn(statistics.median(passes) / len(feeds), (_seconds_waited() - waited) / sum(passes))


def _seconds_waited() -> float:
    files = Path("/proc/self/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[1]) for file in files) / 1e9
