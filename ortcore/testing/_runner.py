"""Runs batches in worker processes, so that a crash or a hang fails only its own case."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ortcore.errors import Unavailable
from ortcore.testing._outcomes import LIKELY_CAUSE
from ortcore.testing._results import Description, Job, Report, Result, Status
from ortcore.testing._selection import matches, may_hold

EXIT_CASE = "contract/exit"

# Importing, finding a driver and making a batch are not cases, and may be slow.
_SETUP_TIMEOUT_S = 120.0
_DUMP_TIMEOUT_S = 2.0
_LOG_LINES = 14
_RETRIES = 3
_PASSES_ALONE = (
    "The case passes in a new process, so its command may not reproduce this. Likely cause: a "
    "plan, a weight or a program that is kept from an earlier model, under a key that leaves "
    "something out, or else a race."
)
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from ortcore.testing._worker import main; main(int(sys.argv[2]), int(sys.argv[3]))"
)


class _WorkerDied(Exception):
    """A worker crashed or hung. The message says how."""


class _Process:
    def __init__(self, job: Job) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._pending = b""
        self.cases = 0
        """How many cases it has started."""
        theirs, requests = os.pipe()
        self._events, their_events = os.pipe()
        self._requests = open(requests, "wb", buffering=0)  # noqa: SIM115
        path = json.dumps([str(entry) for entry in sys.path])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, path, str(theirs), str(their_events)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(theirs, their_events),
        )
        os.close(theirs)
        os.close(their_events)
        self.send(target=job.target, settings=dict(job.settings), patterns=list(job.patterns))

    def send(self, **request: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # The next `receive` tells how it died.
            self._requests.write(json.dumps(request).encode() + b"\n")

    def receive(self, timeout_s: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout_s
        while b"\n" not in self._pending:
            if not select.select([self._events], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise self._hang(timeout_s)
            if not (chunk := os.read(self._events, 1 << 16)):
                self.wait(timeout_s)
                raise _WorkerDied(self._with_log("Crash: the process exited, with status 0."))
            self._pending += chunk
        line, _, self._pending = self._pending.partition(b"\n")
        event: dict[str, Any] = json.loads(line)
        return event

    def wait(self, timeout_s: float) -> None:
        """Let the process end, and raise unless it does so cleanly."""
        self._requests.close()
        try:
            status = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise self._hang(timeout_s) from None
        if status > 0:
            raise _WorkerDied(self._with_log(f"Crash: the process exited, with status {status}."))
        if status < 0:
            cause = f"signal {-status} ({signal.strsignal(-status)})"
            raise _WorkerDied(self._with_log(f"Crash: the process was killed by {cause}."))

    def kill(self) -> None:
        self._process.kill()

    def discard(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()
        self._log.close()
        os.close(self._events)

    def _hang(self, timeout_s: float) -> _WorkerDied:
        self._process.send_signal(signal.SIGUSR1)  # It prints each thread's stack, and ends.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_DUMP_TIMEOUT_S)
        return _WorkerDied(self._with_log(f"Hang: there was no answer in {timeout_s:g} s."))

    def _with_log(self, headline: str) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - (1 << 16), 0))
        lines = self._log.read().decode(errors="replace").splitlines()
        core = os.path.dirname(os.path.dirname(__file__)) + os.sep
        ignored = ("Extension modules:", '  File "<string>"', f'  File "{core}')
        kept = [line for line in lines if line.strip() and not line.startswith(ignored)]
        return "\n".join([headline, *kept[-_LOG_LINES:]])


class Worker:
    """Runs batches in a process, which it replaces whenever that dies."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._process: _Process | None = None
        self._description: Description | None = None
        self._stopped = False
        self._retries = _RETRIES

    def describe(self) -> Description:
        """Start the process, or raise `Unavailable` if it cannot load the provider."""
        if self._process is None or self._description is None:
            self._process = _Process(self._job)
            try:
                event = self._process.receive(_SETUP_TIMEOUT_S)
            except _WorkerDied as death:
                event = {"refused": f"Cannot load {self._job.target}. {death}"}
            if "refused" in event:
                self.discard()
                raise Unavailable(event["refused"])
            self._description = Description(**event["ready"])
        return self._description

    def run(self, batch: str) -> Iterator[Result]:
        """Yield each case's result. The first few wrong results are tried in a new process too."""
        done: list[str] = []
        retried: Result | None = None
        for result in self._run(batch, done):
            if retried is not None:
                result, retried = _diagnosed(retried, result), None
            elif self._retries and _is_wrong(result) and self._process and self._process.cases > 1:
                self._retries -= 1
                self.discard()
                done.remove(result.name)
                retried = result
                continue
            yield result

    def _run(self, batch: str, done: list[str]) -> Iterator[Result]:
        while not self._stopped:
            expected = self.describe().expected_failures
            assert self._process is not None
            self._process.send(batch=batch, done=done)
            started: dict[str, Any] = {}
            start = time.monotonic()
            try:
                while self._process is not None:
                    timeout_s = self._job.timeout_s if started else _SETUP_TIMEOUT_S
                    event = self._process.receive(timeout_s)
                    if "finished" in event:
                        return
                    if "started" in event:
                        started, start = event, time.monotonic()
                        done.append(event["started"])
                        self._process.cases += 1
                        continue
                    started = {}
                    if not event["fit"]:
                        self.discard()
                    fields = event["result"] | {"status": Status(event["result"]["status"])}
                    yield _with_expectations(Result(**fields), expected)
            except _WorkerDied as death:
                self.discard()
                name, operator = started.get("started", batch), started.get("operator", "")
                result = Result(name, Status.FAILED, str(death), time.monotonic() - start, operator)
                yield _with_expectations(result, expected)
                if not started:
                    return

    def finish(self) -> Result | None:
        """End the process, and return a failure if it does not end cleanly."""
        try:
            if self._process is not None and not self._stopped:
                self._process.wait(max(self._job.timeout_s, _DUMP_TIMEOUT_S))
        except _WorkerDied as death:
            result = Result(EXIT_CASE, Status.FAILED, f"As the interpreter exited: {death}")
            return _with_expectations(result, self.describe().expected_failures)
        finally:
            self.discard()
        return None

    def stop(self) -> None:
        """Cut `run` short, from any thread."""
        self._stopped = True
        if (process := self._process) is not None:
            process.kill()

    def discard(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.discard()


def _is_wrong(result: Result) -> bool:
    return result.status is Status.FAILED and " is wrong in " in result.message


def _diagnosed(failure: Result, alone: Result) -> Result:
    if alone.status is not Status.PASSED:
        return failure
    found = failure.message.partition(LIKELY_CAUSE)[0]
    return dataclasses.replace(failure, message=f"{found} {_PASSES_ALONE}")


def _with_expectations(result: Result, expected: Any) -> Result:
    for pattern, reason in expected.items():
        if matches(result.name, pattern) and result.status is Status.FAILED and reason.strip():
            return dataclasses.replace(result, status=Status.EXPECTED, reason=reason)
        if matches(result.name, pattern) and result.status is Status.PASSED:
            message = f"It passed, but expected_failures lists it, as {pattern!r}: {reason}"
            return dataclasses.replace(result, status=Status.FAILED, message=message)
    return result


def check(
    job: Job,
    workers: int = 1,
    stops: Callable[[Result], bool] = lambda failure: False,
    progress: Callable[[Report, int, int], None] = lambda report, done, total: None,
) -> Report:
    """Run the chosen cases, until a failure for which `stops` is true.

    `progress` is told how many batches are done, and of how many.
    """
    start = time.monotonic()
    pool = [Worker(job) for _ in range(workers)]
    report = Report(job, pool[0].describe())
    order = [batch for batch in report.description.batches if may_hold(batch, job.patterns)]
    waiting = collections.deque(order)
    events: queue.SimpleQueue[Result | str | Exception | None] = queue.SimpleQueue()

    def work(worker: Worker) -> None:
        try:
            with contextlib.suppress(IndexError):
                while batch := waiting.popleft():
                    for result in worker.run(batch):
                        events.put(result)
                    events.put(batch)
            if failure := worker.finish():
                events.put(failure)
        except Exception as error:
            events.put(error)
        finally:
            worker.discard()
            events.put(None)

    threads = [threading.Thread(target=work, args=(w,)) for w in pool[: max(len(order), 1)]]
    for thread in threads:
        thread.start()
    running, done = len(threads), 0
    try:
        while running and report.complete:
            item = events.get()
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Result):
                report.results.append(item)
                report.complete = not (item.status is Status.FAILED and stops(item))
            running -= item is None
            done += isinstance(item, str)
            progress(report, done, len(order))
    except KeyboardInterrupt:
        report.complete = False
    finally:
        waiting.clear()
        for worker, thread in zip(pool, threads, strict=False):
            worker.stop()
            thread.join()
    report.results = _in_order(report.results, order)
    report.seconds = time.monotonic() - start
    return report


def _in_order(results: list[Result], batches: list[str]) -> list[Result]:
    """Sort by batch, and keep one result for the exit case, which each worker may fail."""
    ranks = {batch: rank for rank, batch in enumerate(batches)}

    def rank(result: Result) -> int:
        name = result.name
        while name and name not in ranks:
            name = name.rpartition("/")[0]
        return ranks.get(name, 0)

    return sorted({result.name: result for result in results}.values(), key=rank)
