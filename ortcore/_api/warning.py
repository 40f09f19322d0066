"""Warnings that point at the caller's own line."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable

from ortcore._spelling import closest
from ortcore.errors import FallbackWarning

_KEYWORDS = ("sess_options", "providers", "provider_options", "manager", "enable_fallback")
_IGNORED_KEYWORDS = ("disabled_optimizers", "read_config_from_model")


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """Warn every time: Python would otherwise hide a repeat for a second session."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ortcore._"):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module)


def warn_of_keywords(names: Iterable[str]) -> None:
    """Warn of unknown keywords. They are not errors, since onnxruntime accepts any."""
    for name in names:
        if name not in _IGNORED_KEYWORDS:
            near = closest(name, _KEYWORDS, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            warn(f"InferenceSession has no argument {name!r}, so it is ignored.{hint}", UserWarning)
