"""Creating sessions in the real onnxruntime, and translating its errors.

Only its native module is used. The Python package around that is hidden under `ortcore exec`, and
it would also fall back on the CPU, with a banner, wherever a provider fails.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from ortcore_providers import (
    Fail,
    InvalidArgument,
    OrtError,
    OutOfMemory,
    Unavailable,
    import_atomically,
)

CPU = "CPUExecutionProvider"
SILENT = 4
"""The log severity "fatal". An error comes back as an exception, and need not be printed too."""

_Result = TypeVar("_Result")

_STATUS = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: "
# A source file and line, and the C++ signature that may follow them.
_SOURCE = r"\S+\.(?:cc|h|cpp):\d+ (?:(?:\w+ ){0,2}\S*::.*?\)>?(?: const)? (?:\[with .*?\] )?)?"


def native() -> ModuleType:
    """Return onnxruntime's native module, or raise `Unavailable` with what to install."""
    import_atomically("ortcore._compat.real_package")
    from ortcore._compat.real_package import native_module

    module = native_module()
    if not hasattr(module.InferenceSession, "get_provider_graph_assignment_info"):
        raise Unavailable(
            f"The installed onnxruntime is {module.get_version_string()}, but 1.24 or later is "
            "needed. Run `pip install --upgrade 'ortcore[onnxruntime]'`."
        )
    return module


def is_loaded() -> bool:
    """Whether asking onnxruntime a question would load nothing new."""
    return bool(import_atomically("ortcore._compat.real_package").is_loaded())


def plugin_devices() -> list[Any]:
    """Return onnxruntime's `OrtEpDevice`s that come from a plugin library."""
    return [each for each in native().get_ep_devices() if "library_path" in each.ep_metadata]


def call(doing: str, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call into onnxruntime, and turn what it raises into an `OrtError`.

    The error keeps none of `function`'s frames. They may hold a native session, which would crash
    if it were destroyed after its library had been unloaded.
    """
    try:
        return function(*arguments)
    except OrtError as error:
        kind, message = type(error), str(error)
    except Exception as error:
        text = " ".join(re.sub(f"{_STATUS}|{_SOURCE}", "", str(error)).split())
        kind, message = _kind(error), f"onnxruntime cannot {doing}: {text}"
    raise kind(message)


def _kind(error: Exception) -> type[OrtError]:
    if isinstance(error, MemoryError) or "Failed to allocate memory" in str(error):
        return OutOfMemory
    return InvalidArgument if isinstance(error, native().InvalidArgument) else Fail


def check_library(path: str) -> None:
    if not os.path.isfile(path):
        raise Fail(f"Cannot load the library {path!r}: there is no such file.")


class Target(NamedTuple):
    """One of onnxruntime's providers, with all that a session on it needs."""

    provider: str = CPU
    options: Mapping[str, str] = {}
    ep_device: Any = None
    """The `OrtEpDevice`, if the provider is a plugin."""
    operator_libraries: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"onnxruntime's {self.provider}"

    def settings(self, threads: int = 1, optimize: bool = True) -> Any:
        """Return new native `SessionOptions`."""
        settings = native().SessionOptions()
        settings.log_severity_level = SILENT
        settings.intra_op_num_threads = threads
        if not optimize:
            settings.graph_optimization_level = native().GraphOptimizationLevel.ORT_DISABLE_ALL
        for path in self.operator_libraries:
            check_library(path)
            call(f"load the library {path!r}", settings.register_custom_ops_library, path)
        if self.ep_device is not None:
            settings.add_provider_for_devices([self.ep_device], dict(self.options))
        return settings

    def load(self, model: str | bytes, settings: Any) -> Any:
        """Return a native session that has checked a model and inferred its types, and no more."""
        return native().InferenceSession(settings, model, isinstance(model, str), False)

    def start(self, model: str | bytes, settings: Any) -> Any:
        """Return a native session that is ready to run."""
        session = self.load(model, settings)
        if self.ep_device is None:
            session.initialize_session([self.provider], [dict(self.options)], set())
        else:
            session.initialize_session([], [], set())
        if self.ep_device is None and self.provider not in session.get_providers():
            raise Unavailable(
                f"onnxruntime could not start its {self.provider}, usually for lack of a driver or "
                "a vendor's library. Its log, on stderr, names the cause."
            )
        return session
