"""Operators that compute each element from those at the same place, with broadcasting."""

from ortcore_cpu._table import native
from ortcore_cpu._types import NUMBERS

native("Add", "Sub", "Mul", "Div", "PRelu", types=NUMBERS, widen=True)
