"""A device, opened for one session."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ortcore._discovery.options import options_as_text
from ortcore._discovery.validation import role_fault
from ortcore._memory.device import DeviceState
from ortcore.errors import EPFail
from ortcore_providers import ArenaConfig, Backend


class OpenBackend:
    def __init__(self, device: DeviceState, options: Any, pooled: bool) -> None:
        self.device = device
        self.name = device.provider.name
        self.options: Mapping[str, str] = options_as_text(options)
        with device.calling("opening its device"):
            self.backend = device.device.open(options)
        if fault := role_fault(self.backend, Backend):
            raise EPFail(f"{self.name} broke the contract in open(): {fault}.")
        config = self.backend.arena
        if not pooled:
            config = dataclasses.replace(config or ArenaConfig(), pooled=False)
        self._owns_arena = config is not None
        self.arena = device.default.arena if config is None else device.default.create_arena(config)

    def close(self) -> None:
        try:
            if not self.device.orphaned:
                self.backend.close()
        finally:
            self.arena.shrink()
            if self._owns_arena:
                self.arena.keep_idle_blocks(False)  # Results may outlive the session.

    def __str__(self) -> str:
        """The provider's name, with the device's number unless it is the first."""
        number = self.device.identity.device_id
        return f"{self.name}:{number}" if number else self.name
