"""What a process needs on its path and in its environment to get the stand-in."""

from __future__ import annotations

import os
from collections.abc import MutableMapping

FOLDER = os.path.join(os.path.dirname(__file__), "stand-in")
"""Holds a package `onnxruntime` that installs the stand-in, and its distribution's metadata.

That is an egg-info file, since the build backend leaves any dist-info folder out of a wheel.
"""


def silence_telemetry(environment: MutableMapping[str, str]) -> None:
    """Switch off onnxruntime's telemetry, in case a quantiser or another library loads it."""
    environment["ORT_DISABLE_TELEMETRY"] = "1"
