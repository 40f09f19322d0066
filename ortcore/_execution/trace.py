"""A session's profile, written in Chrome's trace format with onnxruntime's event names."""

from __future__ import annotations

import contextlib
import copy
import datetime
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortcore._forking import watch_forks
from ortcore._planning.plan import Plan, describe
from ortcore.errors import Fail, InvalidArgument
from ortcore_providers import Graph, Node, StepDescription, Value
from ortcore_providers._for_core import Lock

FORMAT_VERSION = 1
MAX_EVENTS = 1_000_000  # Up to 500 MB of JSON, which is near the most that viewers open.
_MAX_TIMINGS = 100_000  # A provider that compiles for each shape makes new steps without end.

_Event = tuple[str, str, int, int, int, Mapping[str, Any]]
_Shapes = Sequence[Sequence[int] | None]

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Timing:
    """The sum of one step's events, with the shapes in the latest."""

    calls: int = 0
    nanoseconds: int = 0
    input_shapes: _Shapes = ()
    output_shapes: _Shapes = ()
    details: Mapping[str, Any] | None = None
    """The latest event's arguments, which later ones share for as long as the shapes stay."""


@dataclass(eq=False, repr=False)
class Timings:
    """What `explain` shows of the profiled runs. It outlasts the profile's file."""

    runs: int = 0
    of: dict[Hashable, Timing] = field(default_factory=dict)
    """By `StepDescription`, by a partition's graph, or by a kernel's name and then its nodes."""

    def add(self, key: Hashable, nanoseconds: int) -> Timing:
        timing = self.of.get(key) or Timing()
        if len(self.of) < _MAX_TIMINGS:
            timing = self.of.setdefault(key, timing)
        timing.calls += 1
        timing.nanoseconds += nanoseconds
        return timing

    def clear(self) -> None:
        self.runs, self.of = 0, {}


class Trace:
    """Collects events from any thread. It is also the `Profiler` that programs are given."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self._prefix = os.path.join(os.getcwd(), os.fsdecode(prefix))
        if not os.path.isdir(folder := os.path.dirname(self._prefix)):
            raise InvalidArgument(f"profile_file_prefix is in {folder!r}, which is not a folder.")
        self.started_at_ns = time.time_ns()
        self.origin_ns = time.monotonic_ns()
        self.is_open = True
        self._events: list[_Event] = []
        self._dropped = 0
        self.timings = Timings()
        self._path: str | None = None
        self._providers: dict[str, str] = {}
        self._lock = Lock()
        watch_forks(self)

    def learn_providers(self, plan: Plan) -> None:
        """Record the provider of each node.

        Providers may report copies of the nodes, so a node is identified by the values that it
        writes.
        """
        for step in plan.program_steps():
            written = [value.name for node in step.partition.walk() for value in node.writes]
            self._providers.update(dict.fromkeys(written, step.backend.name))

    def for_plan(self, plan: Plan) -> Trace:
        """Return a view that records here, for a plan that runs some nodes on other providers."""
        view = copy.copy(self)
        view._providers = {}
        view.learn_providers(plan)
        return view

    def record(self, name: str, nodes: Sequence[Node], start_ns: int, end_ns: int) -> None:
        self.timings.add((name, *nodes), end_ns - start_ns)
        self._add_kernel(self._about(name, nodes), start_ns, end_ns)

    def record_step(
        self,
        step: StepDescription,
        start_ns: int,
        end_ns: int,
        input_shapes: _Shapes,
        output_shapes: _Shapes,
    ) -> None:
        timing = self.timings.add(step, end_ns - start_ns)
        shapes, details = (input_shapes, output_shapes), timing.details
        if details is None or shapes != (timing.input_shapes, timing.output_shapes):
            details = self._about(step.name, step.nodes) | _tensors(step, *shapes)
            timing.input_shapes, timing.output_shapes, timing.details = *shapes, details
        self._add_kernel(details, start_ns, end_ns)

    def record_program(self, backend: str, partition: Graph, start_ns: int, end_ns: int) -> None:
        self.timings.add(partition, end_ns - start_ns)
        self.span("Program", backend, start_ns, end_ns, partition=describe(partition))

    def record_run(self, start_ns: int, end_ns: int) -> None:
        self.timings.runs += 1
        self.span("Session", "model_run", start_ns, end_ns)

    def span(self, category: str, name: str, start_ns: int, end_ns: int, **details: Any) -> None:
        """Record one event, such as a copy."""
        self._add(category, name, start_ns, end_ns, details)

    def _about(self, name: str, nodes: Sequence[Node]) -> dict[str, Any]:
        written = [value.name for node in nodes for value in node.writes]
        provider = next(filter(None, map(self._providers.get, written)), "")
        names = [node.name or node.op_type for node in nodes]
        return {"op_name": name, "provider": provider, "nodes": names}

    def _add_kernel(self, details: Mapping[str, Any], start_ns: int, end_ns: int) -> None:
        last = (details["nodes"] or [details["op_name"]])[-1]
        self._add("Node", f"{last}_kernel_time", start_ns, end_ns, details)

    def _add(
        self, category: str, name: str, start_ns: int, end_ns: int, details: Mapping[str, Any]
    ) -> None:
        if len(self._events) >= MAX_EVENTS:
            self._dropped += 1
        elif self.is_open:
            thread = threading.get_native_id()
            self._events.append((category, name, thread, start_ns, end_ns, details))

    def end(self) -> str:
        """Write the file and return its path, or "" if it is already written or would be empty."""
        with self._lock:
            if not self.is_open or not self._events:
                self.is_open = False
                return ""
            if self._path is not None:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)  # Ctrl-C left it half written.
            moment = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
            path = self._path = f"{self._prefix}_{moment}_{os.getpid()}-{next(_serials)}.json"
            try:
                self._write(path)
            except OSError as error:
                self._path = None
                raise Fail(f"Cannot write the profile {path!r}: {error.strerror}.") from None
            self.is_open, self._events = False, []
            return path

    def after_fork(self) -> None:
        # The events so far are the parent's to write.
        self._events, self._dropped, self._path = [], 0, None
        self.timings.clear()

    def _write(self, path: str) -> None:
        # Scripts expect a bare list, so the version travels in a metadata event.
        about = {"name": "ortcore", "version": FORMAT_VERSION, "dropped_events": self._dropped}
        header = ("Session", "process_name", 0, self.origin_ns, self.origin_ns, about)
        with open(path, "x", encoding="utf-8") as file:
            file.write("[\n" + self._as_json("M", header))
            for event in list(self._events):
                file.write(",\n" + self._as_json("X", event))
            file.write("\n]\n")

    def _as_json(self, phase: str, event: _Event) -> str:
        category, name, thread, start_ns, end_ns, details = event
        where = {"cat": category, "name": name, "ph": phase, "pid": os.getpid(), "tid": thread}
        when = {"ts": (start_ns - self.origin_ns) / 1000, "dur": (end_ns - start_ns) / 1000}
        return json.dumps({**where, **when, "args": details})


def _tensors(
    step: StepDescription, input_shapes: _Shapes, output_shapes: _Shapes
) -> dict[str, Any]:
    """Return onnxruntime's account of a step's tensors, in which the sizes in bytes are strings."""
    inputs = list(zip(step.inputs, input_shapes, strict=True))
    outputs = list(zip(step.outputs, output_shapes, strict=True))
    nbytes = _nbytes(inputs)
    weights = _nbytes(
        each for index, each in enumerate(inputs) if each[0].constant or index in step.weights
    )
    return {
        "input_type_shape": _type_shapes(inputs),
        "output_type_shape": _type_shapes(outputs),
        "activation_size": str(nbytes - weights),
        "parameter_size": str(weights),
        "output_size": str(_nbytes(outputs)),
    }


def _type_shapes(operands: Iterable[tuple[Value, Sequence[int] | None]]) -> list[Any]:
    return [
        {value.element_type.name.lower(): list(map(int, shape))}
        for value, shape in operands
        if value.element_type is not None and shape is not None
    ]


def _nbytes(operands: Iterable[tuple[Value, Sequence[int] | None]]) -> int:
    return sum(
        (math.prod(shape) * value.element_type.bits + 7) // 8
        for value, shape in operands
        if value.element_type is not None and shape is not None
    )
