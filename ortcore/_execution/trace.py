"""A session's profile, written in Chrome's trace format with onnxruntime's event names."""

from __future__ import annotations

import contextlib
import copy
import datetime
import itertools
import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ortcore._forking import watch_forks
from ortcore._planning.plan import Plan
from ortcore.errors import Fail, InvalidArgument
from ortcore_providers import Node
from ortcore_providers._for_core import Lock

FORMAT_VERSION = 1
MAX_EVENTS = 1_000_000  # About 200 MB of JSON, which is near the most that viewers open.

_Event = tuple[str, str, int, int, int, Mapping[str, Any]]

_serials = itertools.count()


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
        written = [value.name for node in nodes for value in node.writes]
        names = [node.name or node.op_type for node in nodes]
        provider = next(filter(None, map(self._providers.get, written)), "")
        title = f"{names[-1] if names else name}_kernel_time"
        self.span("Node", title, start_ns, end_ns, op_name=name, provider=provider, nodes=names)

    def span(self, category: str, name: str, start_ns: int, end_ns: int, **details: Any) -> None:
        """Record one event, such as a copy."""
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
