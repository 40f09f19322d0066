"""Importing OpenVINO, and reading its errors."""

import re
import sys
from typing import Any

from ortcore_providers import Unavailable

_TELEMETRY = "openvino_telemetry"


def import_openvino() -> Any:
    """Return the `openvino` module, without the event that importing it would send.

    OpenVINO uses a stub if it cannot import its telemetry package, so that package is hidden during
    the import. Its opt-out file and variable would affect other processes too.
    """
    imported = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise Unavailable(f"OpenVINO cannot be imported ({error}): pip install openvino") from error
    finally:
        sys.modules.pop(_TELEMETRY, None)
        if imported is not None:
            sys.modules[_TELEMETRY] = imported
    return openvino


def short_message(error: Exception) -> str:
    """Return an error's message on one line, without the trail through OpenVINO's sources."""
    return " ".join(re.sub(r"(Exception from|Check '.*' failed at) \S+", "", str(error)).split())
