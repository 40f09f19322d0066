"""The memory use of a session's devices, for the commands that report it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ortcore import InferenceSession
from ortcore._reports.text import format_bytes, short_name

HEADINGS = ("Device", "Allocator", "In use", "Peak", "Reserved")
NUMERIC = HEADINGS[2:]


def allocator_use(session: InferenceSession) -> list[dict[str, Any]]:
    """Return the statistics of each allocator that has been used."""
    compiled = session._ortcore.executor.compiled
    devices = [*(backend.device for backend in compiled.backends), compiled.host]
    return [
        {
            "provider": device.provider.name,
            "device_id": device.identity.device_id,
            "allocator": kind.value,
            **dataclasses.asdict(stats),
        }
        for device in dict.fromkeys(devices)
        for kind, memory in device.memories.items()
        if (stats := memory.stats()).allocations
    ]


def rows(uses: Iterable[Mapping[str, Any]]) -> list[list[str]]:
    return [
        [
            f"{short_name(use['provider'])}:{use['device_id']}",
            use["allocator"],
            *(format_bytes(use[key]) for key in ("bytes_in_use", "peak_bytes", "bytes_reserved")),
        ]
        for use in uses
    ]
