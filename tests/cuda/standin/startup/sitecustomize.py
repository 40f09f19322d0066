"""Puts the stand-ins into every Python process that has this folder on its path."""

import atexit
import ctypes
import os
import sys

from ortcore_cuda import _compiler
from tests.cuda import standin

for name in standin.SOURCES:
    ctypes.CDLL(os.path.join(os.environ["STANDIN_FOLDER"], name), ctypes.RTLD_GLOBAL)
_compiler.cached_image = standin.image


@atexit.register
def fail_on_violations():
    if violations := standin.take_violations():
        print(f"CUDA's rules were broken:\n{violations}", file=sys.stderr, flush=True)
        os._exit(70)
