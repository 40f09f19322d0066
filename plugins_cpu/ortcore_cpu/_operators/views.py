"""Operators that read a tensor's shape, or reshape it without a copy."""

from ortcore_cpu._table import native
from ortcore_cpu._types import ANY

native("Identity", view=True)
native("Shape", "Size", types=ANY)
native("Reshape", "Flatten", "Squeeze", "Unsqueeze", types=ANY, view=True)
