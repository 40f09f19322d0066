"""Settings and queries that concern the whole process, and not one session."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ortcore._api.devices.manager import SessionManager
from ortcore.errors import InvalidArgument
from ortcore_providers import DeviceType

NO_REFERENCE_VARIABLE = "ORTCORE_DISABLE_REFERENCE_FALLBACK"


@dataclass(eq=False, repr=False)
class ProcessSettings:
    """What onnxruntime's module-level functions set."""

    threads: int = 0
    """The thread count of sessions that have `use_per_session_threads` off."""
    seed: int | None = None
    """The seed for the random nodes of later sessions."""


process = ProcessSettings()


def get_device() -> str:
    """Return "GPU" if any provider has a GPU that is not emulated, and otherwise "CPU"."""
    real = [state.identity.type for state in SessionManager.default()._registry.real_devices()]
    return "GPU" if DeviceType.GPU in real else "CPU"


def variable_is_set(name: str) -> bool:
    if (text := os.environ.get(name) or "0") not in ("0", "1"):
        raise InvalidArgument(f"The environment variable {name} is {text!r}, but must be 0 or 1.")
    return text == "1"
