"""Choosing among equivalent kernels by timing them, and remembering the choices."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortcore_cuda._driver import cu, invoke
from ortcore_cuda._options import CudaOptions
from ortcore_cuda._stream import Command, CudaGraph, CudaStream, event
from ortcore_providers import DeviceLost, Fail, InvalidArgument

_REPEATS = 5


def fastest(
    candidates: Sequence[Callable[[], Command]], stream: CudaStream, limit_ms: float = 0
) -> int:
    """Return the position of the quickest candidate. One that fails is skipped.

    A candidate is a function that allocates what its command needs. After `limit_ms`, if that is
    not 0, no further one is tried.
    """
    deadline = time.monotonic() + (limit_ms / 1000 or math.inf)
    timings = {}
    for index, candidate in enumerate(candidates):
        try:
            timings[index] = _time(candidate(), stream)
        except DeviceLost:
            raise
        except Fail:
            if not timings and index == len(candidates) - 1:
                raise
        if timings and time.monotonic() >= deadline:
            break
    return min(timings, key=timings.__getitem__)


def _time(command: Command, stream: CudaStream) -> float:
    command(stream.handle)  # The first launch loads the kernel.
    # Launched one by one from Python, small kernels would all seem as slow as the launches.
    graph = CudaGraph(stream.gpu, [command] * _REPEATS)
    with graph, event(timed=True) as start, event(timed=True) as end:
        graph.launch(stream.handle)
        invoke(cu.cuEventRecord, start, stream.handle)
        graph.launch(stream.handle)
        invoke(cu.cuEventRecord, end, stream.handle)
        invoke(cu.cuEventSynchronize, end)
        return float(invoke(cu.cuEventElapsedTime, start, end))


class Tuner:
    """One session's tunable operators. A choice is a position in a library's list of kernels."""

    def __init__(self, options: CudaOptions, validators: Mapping[str, str]) -> None:
        """`validators` name everything that those lists depend on."""
        self.enabled = options.tunable_op_enable
        self._tuning = options.tunable_op_tuning_enable
        self._limit_ms = options.tunable_op_max_tuning_duration_ms
        self._validators = {"FORMAT_VERSION": "1", **validators}
        self._choices: dict[tuple[str, str], int] = {}

    def choose(
        self,
        operator: str,
        problem: str,
        candidates: Sequence[Callable[[], Command]],
        stream: CudaStream,
    ) -> int:
        if not self.enabled:
            return 0
        if (choice := self._choices.get((operator, problem), len(candidates))) < len(candidates):
            return choice
        if not self._tuning:
            return 0
        choice = self._choices[operator, problem] = fastest(candidates, stream, self._limit_ms)
        return choice

    def export(self) -> dict[str, Any]:
        results: dict[str, dict[str, int]] = {}
        for (operator, problem), choice in sorted(self._choices.items()):
            results.setdefault(operator, {})[problem] = choice
        return {"validators": dict(self._validators), "results": results}

    def adopt(self, given: Mapping[str, Any]) -> None:
        validators, results = given.get("validators"), given.get("results")
        if validators != self._validators:
            raise InvalidArgument(
                f"They were made with {validators!r:.300}, but this is {self._validators}."
            )
        if not isinstance(results, Mapping) or not all(map(_is_table, results.values())):
            raise InvalidArgument("'results' must be {operator: {problem: a kernel's number}}.")
        for operator, table in results.items():
            self._choices.update({(str(operator), name): table[name] for name in table})


def _is_table(table: object) -> bool:
    return isinstance(table, Mapping) and all(
        isinstance(name, str) and type(choice) is int and choice >= 0
        for name, choice in table.items()
    )
