"""Found in place of onnxruntime by a process that has this folder early on its path."""

import sys

try:
    import ortcore
except ModuleNotFoundError as error:
    raise ImportError(
        f"ortcore stands in for onnxruntime in this process, but {sys.executable} cannot import "
        f"it ({error}). Install ortcore there, or start that process with PYTHONPATH unset."
    ) from None

del sys.modules[__name__]
ortcore.install_as_onnxruntime()
