"""onnxruntime's functions and exceptions that scripts use, but that ortcore has little use for."""

from __future__ import annotations

import platform

from ortcore._api.devices import environment
from ortcore._api.devices.manager import SessionManager, get_available_providers
from ortcore._api.session.options import as_thread_count
from ortcore._compat.unsupported import TOP_LEVEL, placeholders
from ortcore._discovery.distributions import OURS, version
from ortcore.errors import DeviceLost, InvalidType, OrtError

VERSION = "1.32.0"
"""The release whose API is matched. Clients compare against it, so it is not ortcore's own."""


def disable_telemetry_events() -> None:
    """Do nothing, since ortcore has no telemetry."""


def enable_telemetry_events() -> None:
    """Do nothing, since ortcore has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: object = None
) -> None:
    """Do nothing, since each provider finds its own libraries."""


def has_collective_ops() -> bool:
    """Return False, since ortcore has no collective operators."""
    return False


def get_all_providers() -> list[str]:
    """Return the installed providers, with or without a device."""
    return [entry.provider.name for entry in SessionManager.default()._registry.listed()]


def get_version_string() -> str:
    """Return the version of onnxruntime whose API is matched."""
    return VERSION


def get_build_info() -> str:
    """Return ortcore's own name and version."""
    return f"ortcore {version(OURS)}"


def print_debug_info() -> None:
    """Print the versions of ortcore and Python, the platform and the available providers."""
    print(f"{get_build_info()}, Python {platform.python_version()}, {platform.platform()}")
    print(f"Providers with a device: {', '.join(get_available_providers())}")


def set_seed(seed: int) -> None:
    """Seed the random nodes of later sessions. A node's own `seed` attribute takes precedence."""
    if not hasattr(seed, "__index__"):
        raise InvalidType(f"The seed is {seed!r}, but must be an integer.")
    environment.process.seed = int(seed)


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Set the threads of later sessions that have `use_per_session_threads` off."""
    environment.process.threads = as_thread_count(intra_op_num_threads)


NAMES: dict[str, object] = {
    **placeholders(TOP_LEVEL),
    **{
        function.__name__: function
        for function in (
            *(disable_telemetry_events, enable_telemetry_events, preload_dlls, has_collective_ops),
            *(get_all_providers, get_version_string, get_build_info, print_debug_info),
            *(set_seed, set_global_thread_pool_sizes),
        )
    },
}

ERRORS: dict[str, type[OrtError]] = {
    "DeviceReset": DeviceLost,
    **{
        name: type(name, (OrtError,), {"__doc__": "Never raised. It exists for `except` clauses."})
        for name in (
            *("EngineError", "ModelLoaded", "ModelRequiresCompilation"),
            *("NoModel", "NotFound", "RuntimeException"),
        )
    },
}
