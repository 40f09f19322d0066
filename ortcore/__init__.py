"""An ONNX inference runtime in which every device is a plugin."""

import typing as _typing

from ortcore import _api, errors
from ortcore._api import *  # noqa: F403
from ortcore._compat.standing_in import install_as_onnxruntime

__version__ = "0.1.0"

__all__ = ["errors", "install_as_onnxruntime"]
__all__ += _api.__all__

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        """Serve the rest of onnxruntime's names, to `import ortcore as onnxruntime`."""
        if not name.startswith("_"):
            from ortcore._compat.modules import module

            if name in (names := vars(module("onnxruntime"))):
                return names[name]
        raise AttributeError(f"module 'ortcore' has no attribute {name!r}")
