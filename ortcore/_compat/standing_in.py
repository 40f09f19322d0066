"""Installs the stand-in, so that `import onnxruntime` gives ortcore."""

from __future__ import annotations

import os
import sys

from ortcore._compat.environment import FOLDER, silence_telemetry
from ortcore.errors import Fail


def install_as_onnxruntime() -> None:
    """Make `import onnxruntime` give ortcore, here and in `multiprocessing`'s child processes.

    The real package need not be installed. If it has been imported already, this raises `Fail`.
    """
    from ortcore._compat import importer, modules

    stand_in = modules.module("onnxruntime")
    if (present := sys.modules.get("onnxruntime")) not in (None, stand_in):
        raise Fail(
            f"The real onnxruntime has already been imported ({present!r}), and whatever imported "
            "it would go on using it. Call install_as_onnxruntime() before any import that leads "
            "to it, or start the program with `ortcore exec`."
        )
    silence_telemetry(os.environ)
    if importer.IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, importer.IMPORTER)
    if FOLDER not in sys.path:
        sys.path.insert(1, FOLDER)  # A spawned child is given this list before it imports anything.
    sys.modules["onnxruntime"] = stand_in
