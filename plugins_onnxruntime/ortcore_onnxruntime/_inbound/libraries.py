"""The plugin libraries that are registered with onnxruntime.

onnxruntime has one list of them for the whole process, where ortcore has one for each
`SessionManager`. So each is counted, and unloaded with its last registration.
"""

from __future__ import annotations

import os
from typing import Any

from ortcore_onnxruntime._inbound.runtime import Target, call, check_library, native
from ortcore_providers import Fail
from ortcore_providers._for_core import Lock


class _Library:
    def __init__(self, path: str, ep_devices: list[Any]) -> None:
        self.path = path
        self.ep_devices = ep_devices
        self.registrations = 0


_lock = Lock()
_libraries: dict[str, _Library] = {}

open_targets: dict[object, Target] = {}
"""What each open backend runs on. onnxruntime would unload a library from under it."""


def load(name: str, path: str) -> list[Any]:
    """Register a library under `name`, and return its native `OrtEpDevice`s."""
    runtime = native()
    with _lock:
        if name not in _libraries:
            check_library(path)
            # pybind11 returns the same object for a device for as long as that object is alive.
            before = runtime.get_ep_devices()
            register = runtime.register_execution_provider_library
            call(f"load the library {path!r}", register, name, path)
            added = [each for each in runtime.get_ep_devices() if each not in before]
            _libraries[name] = _Library(path, added)
        library = _libraries[name]
        if os.path.realpath(library.path) != os.path.realpath(path):
            raise Fail(
                f"Cannot register {path!r} as {name!r}: this process uses that name for "
                f"{library.path!r}. Choose another name."
            )
        library.registrations += 1
        return library.ep_devices


def load_for_good(path: str) -> list[Any]:
    """Load a library that has no name, and that nobody will unregister."""
    with _lock:
        names = [name for name, library in _libraries.items() if library.path == path]
        return load(names[0] if names else path, path)


def unload(name: str) -> None:
    with _lock:
        library = _libraries[name]
        if library.registrations > 1:
            library.registrations -= 1
            return
        if any(target.ep_device in library.ep_devices for target in list(open_targets.values())):
            raise Fail(f"Cannot unregister the library {name!r}: a session still uses it.")
        call(f"unload {library.path!r}", native().unregister_execution_provider_library, name)
        del _libraries[name]
        library.ep_devices.clear()


def offers(provider: str) -> bool:
    """Whether a library that ortcore has loaded has a provider of this name."""
    with _lock:
        ep_devices = [each for library in _libraries.values() for each in library.ep_devices]
        return any(each.ep_name == provider for each in ep_devices)
