"""Where a native provider's build finds ortcore's C++ headers."""

import os

from ortcore_providers import _native


def get_include() -> str:
    """Return the folder to add to the include path, for `#include <ortcore/python.h>`."""
    return os.path.join(os.path.dirname(_native.__file__), "include")
