"""A provider's backend, opened on one device for one session."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ortcore._discovery.options import options_as_text
from ortcore._discovery.validation import role_fault
from ortcore._memory.device import DeviceState
from ortcore.errors import EPFail
from ortcore_providers import (
    ArenaConfig,
    Backend,
    Claims,
    Declined,
    Graph,
    Node,
    Program,
    import_atomically,
)


class OpenBackend:
    """A backend with its arena and programs. Call `open`, then `close` even if that fails.

    Closing is safe to repeat, so that it can be restarted after Ctrl-C. A provider's own `close` is
    called at most once.
    """

    backend: Backend

    def __init__(self, device: DeviceState, options: Any) -> None:
        self.device = device
        self.name = device.provider.name
        self.options: Mapping[str, str] = options_as_text(options)
        self.arena = device.default.arena
        self.programs: dict[Program, None] = {}
        """The programs that have been compiled and not yet closed, in order."""
        self.on_host: dict[str, bool] = {}
        """The `on_host` of all its claims, merged."""
        self.checks_range = device.device.float16_range
        """Whether numbers beyond float16's range are kept from it."""
        self._is_open = self._owns_arena = False

    def open(self, options: Any, pooled: bool) -> None:
        with self.device.lock, self.device.calling("opening its device"):
            self.backend = self.device.device.open(options)
            self._is_open = True
        if fault := role_fault(self.backend, Backend):
            self._is_open = False
            raise EPFail(f"{self.name} broke the contract in open(): {fault}.")
        config = self.backend.arena
        if not pooled:
            config = dataclasses.replace(config or ArenaConfig(), pooled=False)
        if config is not None:
            self.arena, self._owns_arena = self.device.default.create_arena(config), True

    @property
    def architecture(self) -> str:
        """The hardware that its saved programs need."""
        return self.backend.architecture or self.device.device.name

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        """Ask the backend, except about saved programs, for which the core answers."""
        if all(node.op_type != "EPContext" for node in nodes):
            return self.backend.claim(graph, nodes)
        import_atomically("ortcore._planning.saved_programs")
        from ortcore._planning.saved_programs import claim

        return claim(self, graph, nodes)

    def save_program(self, program: Program) -> bytes | Declined:
        with self.device.lock, self.device.calling("saving a program"):
            content = self.backend.save_program(program)
        if not isinstance(content, bytes | Declined) or not content:
            raise EPFail(
                f"{self.name} returned {content!r:.80} from save_program(), where some bytes or a "
                "reason is expected."
            )
        return content

    def close_program(self, program: Program) -> None:
        with self.device.lock:
            if program in self.programs:
                del self.programs[program]
                if not self.device.left_in_parent:
                    program.close()

    def close(self) -> None:
        try:
            with self.device.lock:
                if self._is_open and not self.device.left_in_parent:
                    self._is_open = False
                    self.backend.close()
        finally:
            self.arena.shrink()
            if self._owns_arena:
                self.arena.keep_idle_blocks(False)  # Results may outlive the session.

    def __str__(self) -> str:
        """The provider's name, with the device's number unless it is the first."""
        number = self.device.identity.device_id
        return f"{self.name}:{number}" if number else self.name
