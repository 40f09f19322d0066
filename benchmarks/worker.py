"""Runs one runtime on one model, in a process that is stopped while the others are timed."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.runtimes import RUNTIMES, Load, Run
from benchmarks.workloads import Feed

SAMPLE_SECONDS = 0.2
MAX_WAITING = 0.1  # A sample in which more threads than this waited for a processor is disturbed.


@dataclass(frozen=True)
class WarmUp:
    outputs: list[Sequence[Any]]


@dataclass(frozen=True)
class Sample:
    seconds: float  # The median time of a call.
    waiting: float  # How many threads, on average, were ready to run but had no processor.


class Worker:
    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection = connection
        self._pid = pid
        self.warm_up: WarmUp = connection.recv()
        self._freeze()

    def measure(self, seconds: float) -> Sample:
        """Time the model for about `seconds`."""
        os.kill(self._pid, signal.SIGCONT)
        self._connection.send(seconds)
        sample: Sample = self._connection.recv()
        self._freeze()
        return sample

    def peak_nbytes(self) -> int:
        """Return the most memory that the process has had resident."""
        status = Path(f"/proc/{self._pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def _freeze(self) -> None:
        """Keep the runtime's spinning threads from taking processors from the other runtimes."""
        os.kill(self._pid, signal.SIGSTOP)


@contextlib.contextmanager
def start_worker(
    runtime: str | Callable[[], Load], model: str, feeds: list[Feed], threads: int
) -> Iterator[Worker]:
    """`runtime` is a name in `RUNTIMES`, or a function like those."""
    loader = RUNTIMES[runtime] if isinstance(runtime, str) else runtime
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, loader, model, feeds, threads))
    process.start()
    theirs.close()
    try:
        assert process.pid is not None
        yield Worker(ours, process.pid)
    finally:
        process.kill()
        process.join()


def quiet_rounds(rounds: list[dict[str, Sample]]) -> list[dict[str, Sample]]:
    """Return the rounds in which no worker was disturbed."""
    return [each for each in rounds if max(s.waiting for s in each.values()) <= MAX_WAITING]


def measure_alternately(workers: Mapping[str, Worker], rounds: int) -> list[dict[str, Sample]]:
    """Take one sample from each worker in every round, reversing their order each time."""
    return [
        {name: workers[name].measure(SAMPLE_SECONDS) for name in sorted(workers, reverse=odd)}
        for odd in (number % 2 == 1 for number in range(rounds))
    ]


def _serve(
    connection: Connection, loader: Callable[[], Load], model: str, feeds: list[Feed], threads: int
) -> None:
    run = loader()(model, threads)
    for feed in feeds:  # A runtime may plan its memory on seeing a shape again.
        run(feed)
    connection.send(WarmUp([run(feed) for feed in feeds]))
    while True:
        connection.send(_measure(run, feeds, connection.recv()))


def _measure(run: Run, feeds: list[Feed], seconds: float) -> Sample:
    run(feeds[0])  # Wakes the threads, and refills the caches.
    passes: list[float] = []
    waited = _seconds_waited()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not passes:
        for feed in feeds:
            run(feed)
        passes.append(time.perf_counter() - start)
    return Sample(
        statistics.median(passes) / len(feeds), (_seconds_waited() - waited) / sum(passes)
    )


def _seconds_waited() -> float:
    files = Path("/proc/self/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[1]) for file in files) / 1e9
