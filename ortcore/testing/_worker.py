"""The process that runs cases, and the only one that touches the provider.

Requests and events are lines of JSON, on pipes of their own so that a provider may print.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import json
import os
import resource
import signal
import sys
import time
import traceback
from typing import Any, TextIO

import numpy as np

from ortcore.errors import OrtError
from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks import batches
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, Unclaimed
from ortcore.testing._provider_under_test import ProviderUnderTest
from ortcore.testing._results import Description, Result, Status
from ortcore.testing._selection import is_chosen
from ortcore_providers import MemoryKind

_CORE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAMES_SHOWN = 4
_LEAK_REPEATS = 3


def run_case(under_test: ProviderUnderTest, case: Case) -> tuple[Result, bool]:
    """Return the result, and whether the process can run another case.

    A case that leaves raw blocks behind is repeated, to tell a leak from a cache that fills once.
    """
    held = under_test.tracker.private_nbytes()
    for _ in range(_LEAK_REPEATS):
        result, fit = _run_once(under_test, case)
        if result.status is not Status.PASSED or not fit:
            return result, fit
        if under_test.tracker.private_nbytes() > held:
            gc.collect()
        before, held = held, under_test.tracker.private_nbytes()
        if held <= before:
            return result, fit
    last = under_test.tracker.private()[-1]
    message = (
        f"Leak: each time that the case runs, {held - before} more bytes stay allocated after its "
        f"sessions have closed, such as {last.nbytes} that {last.origin} took from an allocator. "
        "Free such a block on every path, errors included, or use RunContext.empty."
    )
    return dataclasses.replace(result, status=Status.FAILED, message=message), fit


def _run_once(under_test: ProviderUnderTest, case: Case) -> tuple[Result, bool]:
    start = time.monotonic()
    # No kernel sees the buffers that copies are staged in, and `copies` checks their guards.
    staging = [MemoryKind.HOST_ACCESSIBLE] if case.operator else []
    harness = Harness(under_test, list(MemoryKind) if case.pooled else staging)
    status, messages = Status.PASSED, []
    try:
        with np.errstate(all="ignore"):
            case.run(harness)
    except Skipped as skip:
        status = Status.DECLINED if isinstance(skip, Unclaimed) else Status.SKIPPED
        messages = [str(skip)]
    except Exception as error:
        status, messages = Status.FAILED, [_describe(error)]
    try:
        faults = harness.close(report_leaks=status is not Status.FAILED)
    except Exception as error:
        faults = [f"Closing failed: {_describe(error)}"]
    if faults and (status is Status.FAILED or not harness.needs_restart):
        messages = [*faults, *messages] if status is Status.FAILED else faults
        status = Status.FAILED
    seconds = time.monotonic() - start
    native = case.operator in harness.ran
    result = Result(case.name, status, "\n".join(messages), seconds, case.operator, native)
    return result, not harness.needs_restart


def _describe(error: BaseException) -> str:
    if isinstance(error, Failure):
        return str(error)
    where = [f"{note}: " for note in reversed(getattr(error, "__notes__", ()))]
    text = f"{''.join(where)}{type(error).__name__}: {error}"
    while error.__cause__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if not frame.filename.startswith(_CORE)] or frames
    return f"{text}\n{''.join(traceback.format_list(shown[-_FRAMES_SHOWN:]))}".rstrip()


class _Server:
    def __init__(self, events: TextIO) -> None:
        self._events = events

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._events, flush=True)

    def serve(self, requests: TextIO) -> None:
        job = json.loads(requests.readline())
        try:
            under_test = ProviderUnderTest(job["target"], job["settings"])
        except OrtError as error:
            self.send(refused=str(error))
            return
        suite = {batch.name: batch for batch in batches()}
        device = under_test.device
        description = Description(
            under_test.name,
            device.name or f"{device.identity.type.name} {device.identity.device_id}",
            list(suite),
            {str(k): str(v) for k, v in dict(under_test.provider.expected_failures).items()},
        )
        self.send(ready=dataclasses.asdict(description))
        gc.freeze()  # A search for a leak collects garbage, and need not visit every module.
        for line in requests:
            request = json.loads(line)
            self._run(under_test, suite[request["batch"]], job["patterns"], set(request["done"]))

    def _run(
        self, under_test: ProviderUnderTest, batch: Batch, patterns: list[str], done: set[str]
    ) -> None:
        for case in batch.cases():
            if case.name not in done and is_chosen(case.name, patterns):
                self.send(started=case.name, operator=case.operator)
                result, fit = run_case(under_test, case)
                self.send(result=dataclasses.asdict(result), fit=fit)
                if not fit:
                    os._exit(0)
        self.send(finished=batch.name)


def main(requests: int, events: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    for descriptor in (requests, events):
        os.set_inheritable(descriptor, False)
    sys.path.append(os.getcwd())
    os.environ.pop("ORTCORE_CACHE_DIR", None)  # Weights packed by an older build would hide bugs.
    with open(requests) as reader, open(events, "w") as writer:
        _Server(writer).serve(reader)
