"""Warnings that point at the caller's own line."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from ortcore.errors import FallbackWarning


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """Warn every time: Python would otherwise hide a repeat for a second session."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ortcore._"):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module)
