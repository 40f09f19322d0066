"""python -m tests.cuda.standin ARGUMENTS runs `python ARGUMENTS` with the stand-ins."""

import os
import sys

from tests.cuda import standin

if reason := standin.missing():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], standin.environment())
