"""Provider-neutral simplification: fold constants, and drop dead and duplicate nodes."""

from ortcore._simplify.simplifier import simplify

__all__ = ["simplify"]
